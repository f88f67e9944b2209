"""A site sends only what its operator was shown, and what its policy allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unskew.analyses.validation.scheme import MOST_FOLDS
from unskew.client.guards.guard import Guard
from unskew.client.policy import Policy
from unskew.errors import BadMessage
from unskew.job import Job
from unskew.job.guard import check_guardable
from unskew.job.prospect import Prospect
from unskew.protos.payload import Body
from unskew.protos.requests import Hello, Receipt, Request
from unskew.secagg.handshake import Peers
from unskew.sums.query import Query
from unskew.sums.share import Bounded, Share


@dataclass
class Explained(Guard):
    """Refuses a query that `explain` does not list for the job."""

    prospect: Callable[[], Prospect]

    def admit(self, request: Request[Any]) -> None:
        if isinstance(request, Query) and not request.is_asked(self.prospect()):
            raise BadMessage(f"the server asked for {request.kind}, which is no part of the job")


@dataclass
class WithinPolicy(Guard):
    """The rules that bear on single requests. The job, the data and the plan are checked as they come."""

    policy: Policy
    job: Job

    def admit(self, request: Request[Any]) -> None:
        if isinstance(request, Hello):
            check_guardable(self.job)
        if isinstance(request, Hello) and request.sites is not None:
            self.policy.check_sites(request.sites)
            if self.job.leaves_sites_out:  # now, and not after the run's own training
                self.policy.check_sites(request.sites - math.ceil(request.sites / MOST_FOLDS))
            if self.job.guarantee:
                self.policy.check_census(self.job, request.sites)

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        if self.policy.rules.masked and request.kind.startswith("train.") and not peers.names:
            raise self.policy.refusal("masked", "the server asked for this site's own update")
        return share

    def reply(self, request: Request[Any], reply: Body) -> Body:
        return Receipt() if isinstance(reply, Receipt) and not self.policy.share_score else reply
