"""An analysis gets only its own sums, and none from which an earlier one's could be subtracted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unskew.analyses.disclosure.overlap import Covered, admit
from unskew.analyses.statistic import Statistic
from unskew.client.guards.guard import Guard
from unskew.errors import BadMessage
from unskew.protos.requests import Kind, Request
from unskew.queries.branches import Branches
from unskew.secagg.handshake import Peers
from unskew.sums.share import Bounded, Share

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData

_OF_ANY_JOB = {Kind.HELLO, Kind.CLEARED, Branches.kind, Kind.SUM, Kind.TOTALS, Kind.PING}


@dataclass
class NoDifferences(Guard):
    site: SiteData

    def admit(self, request: Request[Any]) -> None:
        is_analysis = isinstance(request, Statistic) or request.kind in (Kind.HOLDINGS, Kind.CONCLUDE)
        if request.kind not in _OF_ANY_JOB and is_analysis != bool(self.site.job.analysis):
            raise BadMessage(f"the server asked for {request.kind}, which is no part of the job")

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        if isinstance(request, Statistic) and tuple(sorted(peers.names)) != self.site.cohort.seat.roster:
            raise BadMessage("a sum of an analysis needs every site of its census")
        if isinstance(request, Covered):
            selection = request.selection.model_dump_json().encode()
            if self.site.store.setdefault("selection", selection) != selection:
                raise BadMessage("the server has changed whom the analysis covers")
            admit(request, self.site.cohort)
        return share
