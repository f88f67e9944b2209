"""The one way by which a server asks for a sum: rosters, masks, drop-outs and retries."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from unskew.dp.noise import opened
from unskew.errors import BadMessage
from unskew.job import Job
from unskew.kits.kit import Kit
from unskew.protos.requests import PartReply, SumStep
from unskew.secagg.coordinator import Coordinator, SumFailed
from unskew.secagg.handshake import CONTRIBUTE, OPEN
from unskew.secagg.sealed import sealed_plan
from unskew.server.run.accounts import Accounts
from unskew.server.run.exchange import Again, DirectCalls, GridExchange
from unskew.server.run.first_roster import FirstRosters
from unskew.server.transport.presence import Presence
from unskew.strategies.rounds.norms import ask_with_norms
from unskew.sums.federation import BudgetSpent, Roster, Tailor
from unskew.sums.layouts import Layout, Maskable, contribution_in
from unskew.sums.query import Context, Query, RoundQuery, Total

T = TypeVar("T")

GRACE, MOST_GRACE = 9, 3600.0  # further deadlines, and seconds, for a site that is silent in a charged step


@dataclass
class _Sum:
    query: Query[Any]
    over: Roster
    tailor: Tailor | None
    charged: list[int] = field(default_factory=list)  # as each site that answered has counted

    def check(self, sites: Sequence[str]) -> None:
        if why := self.over.objection(sites) or (None if sites else "no site took part"):
            raise SumFailed(self.query.purpose, why, tuple(self.over.sites))


class GridFederation(GridExchange):
    """The `Federation` of real runs and of simulations alike. Whoever has the census gives it `context`."""

    context: Context

    def __init__(
        self,
        job: Job,
        kit: Kit,
        run_id: str,
        presence: Presence,
        accounts: Accounts,
        direct_calls: DirectCalls | None = None,
    ) -> None:
        super().__init__(job, presence, accounts, direct_calls)
        self.first_rosters = FirstRosters()
        self._is_private = job.guarantee is not None
        self.sums = Coordinator(kit, run_id, job.hash, self._step_of_sum, self.reject)
        self.remind: Callable[[Collection[str]], object] = lambda sites: None  # of what they have lost
        self._waits_for_all = job.waits_for_all
        self._is_calm = True  # whether the last sum of a round was had from all who were asked

    def with_retries(self, work: Callable[[], T]) -> T:
        """Do something that asks sites, and do it over if some must be briefed again or replaced."""
        forgetful: Collection[str] = ()
        while True:
            try:
                if forgetful:
                    self.remind(forgetful)
                return work()
            except Again as again:
                forgetful = again.forgetful

    @property
    def expects_all(self) -> bool:
        return self._waits_for_all and self._is_calm

    def fewest(self) -> int:
        if not self.context.training.plan.secure:
            return 1
        return max(2, self.sums.agree_keys(set(self._sites) - self._refused - self.accounts.late_now))

    def sum(self, query: Query[T], over: Roster, tailor: Tailor | None = None) -> T:
        """A round is begun again if sites must be reminded or replaced, and any other sum is asked again."""
        if query.in_round or not query.is_noised(self.context):
            return self._sum(query, over, tailor)
        purpose = self.context.stage + query.purpose
        return self._once(
            purpose, over.sites, lambda sites: self._sum(query, replace(over, sites=sites), tailor)
        )

    def apart(self, query: Query[T], sites: Collection[str]) -> list[T]:
        """What an unmasked query reads in each site's own share, for a rule that withstands liars."""
        layout = query.wire_layout(self.context)

        def read(site: str, part: PartReply) -> T:
            layout.add(own := layout.zeros(), part)
            try:
                return query.read(Total(layout.values(own), (site,)), self.context)
            except SumFailed:
                raise BadMessage(f"no rows could have its {query.name()}") from None

        return [found for _, found in self.each(dict.fromkeys(sites, query), read)]

    def encrypted_sum(self, purpose: str, sites: Collection[str]) -> bytes:
        """A stage of the census, as a total that only sites can open."""
        add_up = partial(self.sums.encrypted_sum, purpose)
        sealed = self._once(purpose, sites, add_up) if self._is_private else add_up(sites)
        for site in sealed_plan(sealed).roster:  # it may have failed in one attempt, and come back
            self.accounts.rejected_now.pop(site, None)
        return sealed

    def _once(self, purpose: str, sites: Collection[str], add_up: Callable[[Collection[str]], T]) -> T:
        with self.insisting():
            return self.first_rosters.add_up(purpose, sites, add_up)

    def _sum(self, query: Query[T], over: Roster, tailor: Tailor | None) -> T:
        context, asked = self.context, _Sum(query, over, tailor)
        asked.check(list(over.sites))
        gather = partial(self._masked if query.is_masked(context) else self._clear, asked)
        layout = query.wire_layout(context)
        with self._forbearing() if query.in_round and query.has_charge() else nullcontext():
            running, sites = gather(layout) if query.in_round else self.with_retries(partial(gather, layout))
        total = Total(layout.values(running), sites, charged=max(asked.charged, default=0))
        if query.is_noised(context) and (guarantee := context.job.guarantee):
            values, noise = opened(total.values, query.charge(), guarantee, len(sites))
            total = total._replace(values=values * (bound := query.bound(context)), noise=noise * bound)
        return query.read(total, context)

    @contextmanager
    def _forbearing(self) -> Iterator[None]:
        """The sites that have answered have paid for this roster, and would pay again for another."""
        deadline = self.deadline
        self.deadline += min(GRACE * deadline, MOST_GRACE)
        try:
            yield
        finally:
            self.deadline = deadline

    def _masked(self, asked: _Sum, layout: Layout) -> tuple[Any, tuple[str, ...]]:
        def contribute(rosters: Mapping[str, bytes]) -> Iterator[tuple[str, bytes | None]]:
            return self._parts(asked, rosters, contribution_in)

        assert isinstance(layout, Maskable)
        query, over = asked.query, asked.over
        padded = not (query.one_roster or (over.dispensable and self.expects_all))
        self._is_calm &= not query.in_round
        words, sites = self.sums.masked_sum(
            self.context.stage + query.purpose,
            over.sites,
            layout.form,
            contribute,
            patient=query.in_round,
            padded=padded,
        )
        if query.in_round:
            self._is_calm = len(sites) == len(over.sites) and not self._refused
        return words, sites

    def _clear(self, asked: _Sum, layout: Layout) -> tuple[Any, tuple[str, ...]]:
        def added(part: PartReply) -> bool:
            layout.add(running, part)
            return True

        sites = sorted(asked.over.sites)
        while True:  # sites that were waiting for BatchNorm's sums when another fell out go again
            running = layout.zeros()
            answers = dict(self._parts(asked, dict.fromkeys(sites), added))
            if not (sites := [site for site, is_in in answers.items() if not is_in]):
                asked.check(list(answers))
                return running, tuple(answers)

    def _parts(
        self, asked: _Sum, rosters: Mapping[str, bytes | None], take: Callable[[PartReply], T]
    ) -> Iterator[tuple[str, T | None]]:
        def read(site: str, part: PartReply) -> T:
            if part.spent:
                raise BudgetSpent(query.purpose, f"the privacy budget of {site} has no room for it")
            asked.charged.append(part.charged or 0)
            return take(part)

        asked.check(sites := list(rosters))
        self.first_rosters.check(sites)
        query, own = asked.query, asked.tailor(sites) if asked.tailor else {}
        queries = {s: query.model_copy(update={**own.get(s, {}), "roster": r}) for s, r in rosters.items()}
        if not isinstance(first := queries[sites[0]], RoundQuery):
            return self.each(queries, read)
        return ask_with_norms(self, queries, read, few=True, masked=bool(first.roster), slices=first.slices)

    def _step_of_sum(self, step: str, requests: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        if step == CONTRIBUTE:
            self.first_rosters.check(requests)
        steps = {site: SumStep(step=step, body=body) for site, body in requests.items()}
        with self.insisting() if self._is_private and step == OPEN else nullcontext():  # it has paid for this
            yield from self.each(steps, lambda site, reply: reply.body)
