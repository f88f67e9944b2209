"""Asking sites over a Grid, with a deadline, a quorum, and no trust in any reply."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from flwr.app import Error

from unskew.base.text import listed
from unskew.errors import BadMessage
from unskew.job import Job
from unskew.protos.payload import Payload
from unskew.protos.requests import UNBRIEFED, Ping, Reply, Request
from unskew.secagg.roster import OTHER_SECRETS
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


@dataclass
class _Asking:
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
        first, payloads = next(iter(requests.values())), {s: r.payload() for s, r in requests.items()}
        self.accounts.exchanges += 1
        self.accounts.bytes_down += sum(payload.nbytes for payload in payloads.values())

        def checked(site: str, reply: Payload) -> T:
            self.accounts.bytes_up += reply.nbytes
            return read(site, requests[site].read_reply(reply))

        if self._direct_calls and first.is_frequent:
            return self._ask_directly(self._direct_calls, first.kind, payloads, checked)
        return self._ask_by_message(first.kind, payloads, checked, few)

    def _ask_directly(
        self,
        calls: DirectCalls,
        kind: str,
        requests: Mapping[str, Payload],
        read: Callable[[str, Payload], T],
    ) -> Iterator[tuple[str, T]]:
        """The same payloads, accounts and checks. Wrapping a small gradient costs as much as computing it."""
        for site in sorted(requests):
            self.presence.check_stop()
            try:
                answer = read(site, calls[site](kind, requests[site]))
            except BadMessage as error:
                self.reject(site, str(error))
                continue
            yield site, answer

    def _ask_by_message(
        self, kind: str, requests: Mapping[str, Payload], read: Callable[[str, Payload], T], few: bool
    ) -> Iterator[tuple[str, T]]:
        sites, forgetful = sorted(requests), []
        asking = self._send(kind, {site: requests[site] for site in sites}, few)
        try:
            for site in sites:
                if (message := self._reply(asking, site)) is None:
                    continue
                if self._is_forgetful(site, message):
                    forgetful.append(site)
                    continue
                try:
                    answer = read(site, self._opened(message))
                except BadMessage as error:
                    self.reject(site, str(error))
                    continue
                del message
                yield site, answer
        finally:
            self._grid.withdraw(asking.waiting.values())
        if forgetful:
            raise Again(forgetful)

    def _send(self, kind: str, requests: Mapping[str, Payload], few: bool) -> _Asking:
        spare = len(self._sites) - self.needed(len(self._sites))
        needed = len(requests) - spare if few else self.needed(len(requests))
        needed = len(requests) if self._insistent else needed
        ids = {site: self._grid.post(site, kind, self._with_news(own)) for site, own in requests.items()}
        return _Asking(ids, 0 if self._optional else needed)

    def _with_news(self, payload: Payload) -> Payload:
        wanted = self.news and "progress" in payload.values
        return replace(payload, values=payload.values | self.news) if wanted else payload

    def _is_forgetful(self, site: str, message: Payload | Error) -> bool:
        if not isinstance(message, Error) or message.code != UNBRIEFED:
            return False
        self._repeats[site] += 1
        return self._repeats[site] <= MOST_REPEATS

    def _opened(self, message: Payload | Error) -> Payload:
        if isinstance(message, Error):
            raise BadMessage(message.reason or "it failed")
        return message

    def _reply(self, asking: _Asking, site: str) -> Payload | Error | None:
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
        return asking.ready.pop(site, None)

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
            self.accounts.late_now.add(site)

    def ask_all(self, sites: Collection[str], request: Request[Reply]) -> dict[str, Reply]:
        """The replies of those that answer one request."""
        return dict(self.each(dict.fromkeys(sites, request), lambda site, reply: reply))
