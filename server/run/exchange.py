"""Asking sites over a Grid, with a deadline, a quorum, and no trust in any reply."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from flwr.app import Error

from unskew.base.text import listed
from unskew.errors import BadMessage
from unskew.job import Job
from unskew.protos import bundle
from unskew.protos.messages import APP_RAISED
from unskew.protos.payload import Payload
from unskew.protos.requests import UNBRIEFED, Ping, Reply, Request
from unskew.secagg.roster import OTHER_SECRETS
from unskew.server.run import strands
from unskew.server.run.accounts import Accounts
from unskew.server.transport.pace import Stragglers
from unskew.server.transport.presence import Presence

log = logging.getLogger(__name__)

T = TypeVar("T")
MOST_REPEATS = 3  # of one round, for one site
RETURN_SECONDS = 30.0  # how long an absent site is given to come back, where the run can do without it
START_SECONDS = 600.0  # reading its data may take a site far longer than a round
QUIET_SECONDS = 2.0  # a shorter wait is not worth a look at who is absent
LONG_SECONDS = 20.0  # a longer one is worth naming who is still at work

DirectCalls = Mapping[str, Callable[[str, Payload], Payload]]  # by site; a failure is a BadMessage


class Again(Exception):
    """Repeat what was being done, once the sites that have lost what they were told are briefed again."""

    def __init__(self, forgetful: Collection[str] = ()) -> None:
        self.forgetful = forgetful


@dataclass(eq=False)
class _Call:
    """One kind of request, to some sites."""

    exchange: GridExchange
    kind: str
    payloads: Mapping[str, Payload]
    spare: int  # replies that it can do without
    is_frequent: bool


_Answer = tuple[str, Payload | Error]  # with its site
_BySite = Mapping[str, Sequence[_Call]]


def _carry(calls: Sequence[_Call]) -> Iterator[tuple[_Call, _Answer]]:
    """The last one's exchange does it for all, and counts it."""
    return calls[-1].exchange.carry(calls)


def _message(site: str, calls: Sequence[_Call]) -> bundle.Part:
    parts = [(call.kind, call.payloads[site]) for call in calls]
    return (bundle.KIND, bundle.packed(parts)) if len(parts) > 1 else parts[0]


@dataclass
class _Asking:
    calls: Sequence[_Call]
    waiting: dict[str, str]  # site to message id
    needed: int
    began: float = field(default_factory=time.monotonic)
    answered: int = 0
    ready: dict[str, Payload | Error] = field(default_factory=dict)
    absent_since: dict[str, float] = field(default_factory=dict)


class GridExchange:
    def __init__(
        self,
        job: Job,
        presence: Presence,
        accounts: Accounts,
        direct_calls: DirectCalls | None = None,
    ) -> None:
        self.presence, self.accounts, self._grid, self._direct_calls = (
            presence,
            accounts,
            presence.grid,
            direct_calls,
        )
        self.deadline, self.patience = job.federation.deadline, min(RETURN_SECONDS, job.federation.deadline)
        self.least = 3  # replies to wait for whatever the quorum: the census's need, and then the method's
        self.news: dict[str, int] = {}  # for the sites to show; sent with the progress, and not accounted
        self.trial: str | None = None  # the network that its requests are about, while `auto` tries several
        self._most_reply = 0
        self._quorum, self._tolerate = job.federation.quorum, job.method.tolerate
        self._sites: list[str] = []
        self._pace = Stragglers()
        self._refused: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._regroupings = 0
        self._optional = self._insistent = False

    def needed(self, asked: int) -> int:
        return max(1, min(asked, max(self._quorum or asked - self._tolerate, self.least)))

    def begin(self, sites: Collection[str]) -> None:
        """Fix who may be asked in this round."""
        self._sites = sorted(sites)
        # A site that was rejected before this point may yet send an update, so it must not lower f.
        self._refused = set()

    def end(self) -> None:
        # A site that used up its repeats gets no more until it has had a good round.
        self._repeats = Counter({s: n for s, n in self._repeats.items() if s in self.accounts.rejected_now})
        self.accounts.rejected_now, self.accounts.late_now, self._regroupings = {}, set(), 0
        self._pace.end_round()

    @contextmanager
    def optional(self) -> Iterator[None]:
        """For requests that need no quorum: a site is given up at the deadline, or once it stays away."""
        before, self._optional = self._optional, True
        try:
            yield
        finally:
            self._optional = before

    @contextmanager
    def unhurried(self) -> Iterator[None]:
        """As `optional`, for what no round waits on, so that a short deadline gains nothing."""
        before = self.deadline, self.patience
        self.deadline, self.patience = max(self.deadline, START_SECONDS), RETURN_SECONDS
        try:
            with self.optional():
                yield
        finally:
            self.deadline, self.patience = before

    @contextmanager
    def insisting(self) -> Iterator[None]:
        """For requests that wait for every site that is asked, whatever the quorum."""
        before, self._insistent = self._insistent, True
        try:
            yield
        finally:
            self._insistent = before

    def sites(self) -> list[str]:
        return self._sites

    @property
    def rejected_now(self) -> int:
        return len(self._refused)

    def reject(self, site: str, reason: str) -> None:
        self._refused.add(site)
        self.accounts.reject(site, reason)
        if reason == OTHER_SECRETS:  # which the site cannot see for itself
            self.presence.mark_late(site, Ping(other_secrets=True))

    def each(
        self, requests: Mapping[str, Request[Reply]], read: Callable[[str, Reply], T], *, few: bool = False
    ) -> Iterator[tuple[str, T]]:
        if not requests:
            return iter(())
        first, payloads = next(iter(requests.values())), {s: self._payload(r) for s, r in requests.items()}
        call = _Call(self, first.kind, payloads, self._spare(len(requests), few), first.is_frequent)
        has_own_terms = self._optional or self._insistent  # which must not bind the other strands
        answers = _carry([call]) if has_own_terms else strands.shared([call], _carry)
        return self._read(answers, lambda site, reply: read(site, requests[site].read_reply(reply)))

    def together(self, *works: Callable[[], object]) -> None:
        strands.together(works, _carry)

    def sit_out(self) -> None:
        """Within `together`: let the others make one exchange."""
        list(strands.shared([], _carry))

    def limit_replies(self, n_bytes: int) -> None:
        """From now on, to each of its own requests."""
        self._most_reply = n_bytes

    def _payload(self, request: Request[Any]) -> Payload:
        payload = request.payload()
        if self.trial:
            payload.values[bundle.TRIAL] = self.trial
        self.accounts.bytes_down += payload.nbytes
        if "progress" in payload.values:
            payload.values |= self.news
        return payload

    def _spare(self, asked: int, few: bool) -> int:
        """How many of so many sites it can do without."""
        if self._optional or self._insistent:
            return asked * self._optional
        counted = len(self._sites) if few else asked
        return counted - self.needed(counted)

    def _read(
        self, answers: Iterator[tuple[_Call, _Answer]], read: Callable[[str, Payload], T]
    ) -> Iterator[tuple[str, T]]:
        forgetful = []
        for _, (site, reply) in answers:
            if self._is_forgetful(site, reply):
                forgetful.append(site)
                continue
            try:
                answer = read(site, self._opened(reply))
            except BadMessage as error:
                self.reject(site, str(error))
                continue
            del reply
            yield site, answer
        if forgetful:
            raise Again(forgetful)

    def _is_forgetful(self, site: str, reply: Payload | Error) -> bool:
        if not isinstance(reply, Error) or reply.code != UNBRIEFED:
            return False
        self._repeats[site] += 1
        return self._repeats[site] <= MOST_REPEATS

    def _opened(self, reply: Payload | Error) -> Payload:
        if isinstance(reply, Error):
            raise BadMessage(reply.reason or "it failed")
        self.accounts.bytes_up += reply.nbytes
        return reply

    def carry(self, calls: Sequence[_Call]) -> Iterator[tuple[_Call, _Answer]]:
        """One exchange. A site that has several of the calls gets them in one message."""
        self.accounts.exchanges += 1
        sites = sorted({site for call in calls for site in call.payloads})
        own = {site: [call for call in calls if site in call.payloads] for site in sites}
        if self._direct_calls and all(call.is_frequent for call in calls):
            return self._ask_directly(self._direct_calls, own)
        return self._ask_by_message(calls, own)

    def _ask_directly(self, sites: DirectCalls, own: _BySite) -> Iterator[tuple[_Call, _Answer]]:
        """The same payloads, accounts and checks. Wrapping a small gradient costs as much as computing it."""
        for site, call in ((site, call) for site, calls in own.items() for call in calls):
            self.presence.check_stop()
            try:
                yield call, (site, sites[site](call.kind, call.payloads[site]))
            except BadMessage as error:
                yield call, (site, Error(APP_RAISED, str(error)))

    def _ask_by_message(self, calls: Sequence[_Call], own: _BySite) -> Iterator[tuple[_Call, _Answer]]:
        if most := sum(call.exchange._most_reply for call in calls):
            self._grid.limit_replies(most)
        ids = {site: self._grid.post(site, *_message(site, own[site])) for site in own}
        asking = _Asking(calls, ids, len(ids) - min(call.spare for call in calls))
        try:
            for site in (site for site in own if self._has_replied(asking, site)):
                parts = [asking.ready.pop(site)]
                parts = bundle.replies(parts[0], len(own[site])) if len(own[site]) > 1 else parts
                yield from ((call, (site, parts.pop(0))) for call in own[site])
        finally:
            self._grid.withdraw(asking.waiting.values())

    def _has_replied(self, asking: _Asking, site: str) -> bool:
        self.presence.check_stop()
        while site in asking.waiting:
            self._pull(asking, [site])
            if site not in asking.waiting:
                break
            now = time.monotonic()
            if self._grid.is_waking:
                asking.began, asking.absent_since = now, {}
            elif (waited := now - asking.began) >= self._allowed(asking):
                self._at_deadline(asking)
            elif waited > QUIET_SECONDS:
                self._mind_the_absent(asking)
            if site in asking.waiting:
                self.presence.pause()
        return site in asking.ready

    def _allowed(self, asking: _Asking) -> float:
        starting = not (self._sites or self._optional)
        if starting and self.presence.connected().issuperset(asking.waiting):
            return max(self.deadline, START_SECONDS)
        return self.deadline

    def _pull(self, asking: _Asking, sites: Sequence[str]) -> None:
        for site in sites:
            seconds = self._grid.seconds_taken(asking.waiting[site])
            if (message := self._grid.collect(asking.waiting[site])) is not None:
                self._pace.note(site, time.monotonic() - asking.began if seconds is None else seconds)
                del asking.waiting[site]
                asking.ready[site] = message
                asking.answered += 1

    def _drop_barred(self, asking: _Asking) -> None:
        for site in asking.waiting.keys() & self.presence.barred():
            self._grid.withdraw([asking.waiting.pop(site)])
            asking.needed = min(asking.needed, asking.answered + len(asking.waiting))

    def _mind_the_absent(self, asking: _Asking) -> None:
        self._pull(asking, sorted(asking.waiting.keys() - self.presence.connected()))
        self._drop_barred(asking)
        absent, now = asking.waiting.keys() - self.presence.connected(), time.monotonic()
        asking.absent_since = {site: asking.absent_since.get(site, now) for site in absent}
        if absent:
            self.presence.say("Waiting for sites that are not connected", absent)
        elif now - asking.began > LONG_SECONDS and (busy := self._busy(asking)):
            self.presence.say("Waiting for sites that are still at work", busy)
        gone = [site for site, since in asking.absent_since.items() if now - since > self.patience]
        if gone and self._optional:
            self._give_up(asking, gone, "They have not come back")

    def _busy(self, asking: _Asking) -> list[str]:
        return [site for site, id_ in asking.waiting.items() if self._grid.seconds_taken(id_) is None]

    def _at_deadline(self, asking: _Asking) -> None:
        self._pull(asking, list(asking.waiting))
        self._drop_barred(asking)
        if asking.answered >= asking.needed:
            self._give_up(asking, list(asking.waiting), "The deadline has passed")
        elif not self._insistent and self._others_will_do(asking.waiting.keys()):
            self._regroupings += 1
            self._give_up(asking, list(asking.waiting), "The deadline has passed, and others make a quorum")
            raise Again
        else:
            state = f"Below quorum at the deadline: {asking.answered} of the {asking.needed} replies needed"
            self.presence.say(state, asking.waiting)

    def _others_will_do(self, silent: Collection[str]) -> bool:
        """Whether to start the round again with other sites. Not for ever, since all may just be slow."""
        present = self.presence.present()
        if not self._sites or (self._regroupings >= MOST_REPEATS and present.issuperset(silent)):
            return False
        return len(present.difference(silent)) >= self.needed(len(self._sites))

    def _give_up(self, asking: _Asking, sites: Sequence[str], why: str) -> None:
        if sites:
            log.warning("%s; going on without %s.", why, listed(sites))
        for site in sites:
            self._grid.withdraw([asking.waiting.pop(site)])
            self.presence.mark_late(site)
            for call in (call for call in asking.calls if site in call.payloads):
                call.exchange.accounts.late_now.add(site)

    def ask_all(self, sites: Collection[str], request: Request[Reply]) -> dict[str, Reply]:
        """The replies of those that answer one request."""
        return dict(self.each(dict.fromkeys(sites, request), lambda site, reply: reply))
