"""Under `privacy.epsilon`, nothing about the rows leaves but bounded sums with noise, each charged."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unskew.client.guards.guard import Guard
from unskew.client.policy import Policy
from unskew.dp.releases import receipt_in
from unskew.errors import BadMessage, DataError, InputError
from unskew.job import Job
from unskew.protos.payload import Body
from unskew.protos.requests import Brief, Claims, Description, Hello, Kind, PartReply, Receipt, Request
from unskew.secagg.handshake import Peers
from unskew.sums.query import Query
from unskew.sums.share import Bounded, Share

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData

# Beside the queries that have a charge, the requests that are answered, and what is left of each reply.
ANSWERED: dict[str, Callable[[Any], Body]] = {
    Kind.PING: lambda reply: Body(),
    Kind.HELLO: lambda reply: Description(),
    Kind.SUM: lambda reply: reply,  # keys, signatures, and the census's shares
    Kind.TOTALS: lambda reply: Description(schema=reply.schema_),  # which follows from the noisy totals
    Kind.BRIEF: lambda reply: Claims(),
    Kind.FINISH: lambda reply: Receipt(),
}


def redact(error: InputError) -> None:
    if isinstance(error, DataError):
        error.public = "its data does not fit the job (the site's log has the details)"


@dataclass
class DifferentialPrivacy(Guard):
    site: SiteData

    def admit(self, request: Request[Any]) -> None:
        if not (request.has_charge() if isinstance(request, Query) else request.kind in ANSWERED):
            raise _no_charge(request)
        if isinstance(request, Brief) and self.site.store.get("fixed", request.fixed) != request.fixed:
            raise BadMessage("the server has changed the frozen weights")

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share:
        if isinstance(share, Share) and share.public:
            return share
        sum_, releases = (
            share if isinstance(share, Bounded) else self._bounded(request, share),
            self.site.releases,
        )
        if sum_.names is not None:
            return Share.of(releases.names(sum_.charge, sum_.names, sum_.draw, sum_.most))
        terms = sum_.request(peers.identity), peers.sharers, sum_.draw
        if sum_.charge == "step":
            return Share(releases.step(self.site.briefing.plan.private_budget, *terms))
        return Share(releases.share(sum_.charge, *terms))

    def _bounded(self, request: Request[Any], share: Share) -> Bounded:
        if not (isinstance(request, Query) and request.states_bound()):
            raise _no_charge(request)
        if self.site.releases.guarantee.unit == "group" and not request.per_unit:
            raise BadMessage(f"the bound of {request.kind} is for a row, and privacy.unit is a group")
        values = share.values / request.bound(self.site.context)
        return Bounded(request.charge(), lambda _: values, lambda peers: request.terms() + peers)

    def reply(self, request: Request[Any], reply: Body) -> Body:
        if not isinstance(request, Query):
            return ANSWERED[request.kind](reply)
        assert isinstance(reply, PartReply)
        charged = self.site.releases.count(request.charge())
        return PartReply(contribution=reply.contribution, spent=reply.spent, charged=charged)

    def fault(self, error: InputError) -> None:
        redact(error)


@dataclass
class Charged(Guard):
    """The site's ledger, over all jobs. A run's first release pays for all of it."""

    policy: Policy
    job: Job
    store: Mapping[str, bytes]

    def admit(self, request: Request[Any]) -> None:
        if isinstance(request, Hello):
            self.policy.check_budget(self.job, receipt_in(self.store))

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        if not (isinstance(share, Share) and share.public) and (receipt := receipt_in(self.store)):
            self.policy.pay(self.job, receipt)
        return share


def _no_charge(request: Request[Any]) -> BadMessage:
    return BadMessage(f"{request.kind} states no bound and has no charge, so privacy.epsilon rules it out")
