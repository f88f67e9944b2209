"""A site joins the census of a job with expressions only on proof that no branch holds a few people."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unskew.client.guards.guard import Guard
from unskew.errors import BadMessage
from unskew.protos.requests import Cleared, Request
from unskew.queries.branches import secret_for, thresholds

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData


@dataclass
class PopulousBranches(Guard):
    """Nothing else can be asked before the census."""

    site: SiteData

    def admit(self, request: Request[Any]) -> None:
        if isinstance(request, Cleared):
            true = thresholds(self.site.job).true_tickets(secret_for(self.site, request.sites))
            if request.tickets != true.tolist():
                raise BadMessage("the server has no proof that each branch holds nobody or five people")
            self.site.store["cleared"] = "\n".join(request.sites).encode()

    def roster(self, purpose: str, sites: tuple[str, ...]) -> None:
        cleared = self.site.store.get("cleared", b"").decode().split("\n")
        if purpose.startswith("census/") and not set(sites) <= set(cleared):
            raise BadMessage("the server has not counted the branches of the job's expressions")
