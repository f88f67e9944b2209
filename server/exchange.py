"""Asking sites over a Grid, with a deadline, a quorum, and no trust in any reply."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from flwr.app import Message

from unskew.errors import BadMessage
from unskew.job import Job
from unskew.kits.kit import Kit
from unskew.privacy.coordinator import Coordinator
from unskew.protos.messages import request
from unskew.protos.payload import Payload
from unskew.server.ledger import Ledger
from unskew.server.presence import Presence
from unskew.strategies.exchange import UNBRIEFED, Kind
from unskew.text import listed

log = logging.getLogger(__name__)

T = TypeVar("T")
MOST_REPEATS = 3  # of one round, for one site


class Forgot(Exception):
    """A site has lost what it was told. Brief it again, and repeat what was being done."""

    def __init__(self, site: str) -> None:
        self.site = site


@dataclass
class _Asking:
    waiting: dict[str, str]  # site to message id
    needed: int
    end: float
    answered: int = 0
    ready: dict[str, Message] = field(default_factory=dict)


class GridExchange:
    """The `Exchange` of real runs and of simulations alike."""

    def __init__(self, job: Job, kit: Kit, run_id: str, presence: Presence, ledger: Ledger) -> None:
        self.presence, self.ledger, self._grid = presence, ledger, presence.grid
        self.deadline, self._quorum, self._tolerate = (
            job.federation.deadline,
            job.federation.quorum,
            job.method.tolerate,
        )
        self.sums = Coordinator(kit, run_id, job.hash, self._ask_sum, self.reject)
        self._sites: list[str] = []
        self._repeats: Counter[str] = Counter()

    def needed(self, asked: int) -> int:
        return max(1, min(asked, self._quorum or asked - self._tolerate))

    def begin(self, members: Collection[str], least: int) -> None:
        """Fix who may be asked in this round, waiting for a quorum of at least `least`.

        Where all are needed nothing is left to choose, so the same sites answer however the links behave.
        """
        needed = min(len(members), max(self.needed(len(members)), least))
        if needed < len(members):
            self._sites = self.presence.wait_for(lambda: needed, lambda: members, at_most=float("inf"))
        elif len(self._sites) != len(members) or self._sites[0] not in members:
            self._sites = sorted(members)

    def end(self) -> None:
        self.ledger.rejected_now, self.ledger.late_now = set(), set()
        self._repeats.clear()

    def sites(self) -> list[str]:
        return self._sites

    @property
    def rejected_now(self) -> int:
        return len(self.ledger.rejected_now)

    def reject(self, site: str, reason: str) -> None:
        self.ledger.reject(site, reason)

    def ask(
        self,
        kind: Kind,
        requests: Mapping[str, Payload],
        read: Callable[[str, Payload], T],
        *,
        few: bool = False,
        optional: bool = False,
    ) -> Iterator[tuple[str, T]]:
        """With `optional`, the deadline ends the wait however few have answered."""
        sites = sorted(requests)
        needed = (
            len(sites) - (len(self._sites) - self.needed(len(self._sites)))
            if few
            else self.needed(len(sites))
        )
        ids = self._grid.push_messages(
            request(requests[site].to_records(), self._grid.node(site), kind) for site in sites
        )
        asking = _Asking(
            dict(zip(sites, ids, strict=True)), 0 if optional else needed, time.monotonic() + self.deadline
        )
        try:
            for site in sites:
                self.ledger.bytes_down += requests[site].nbytes
                if (message := self._reply(asking, site)) is None:
                    continue
                try:
                    answer = read(site, self._opened(site, message))
                except BadMessage as error:
                    self.reject(site, str(error))
                    continue
                del message
                yield site, answer
        finally:
            self._grid.withdraw(asking.waiting.values())

    def _opened(self, site: str, message: Message) -> Payload:
        if not message.has_error():
            payload = Payload.from_records(message.content)
            self.ledger.bytes_up += payload.nbytes
            return payload
        if message.error.code == UNBRIEFED and self._repeats[site] < MOST_REPEATS:
            self._repeats[site] += 1
            raise Forgot(site)
        raise BadMessage(message.error.reason or "it failed")

    def _reply(self, asking: _Asking, site: str) -> Message | None:
        self.presence.check_stop()
        while site in asking.waiting:
            self._pull(asking, [site])
            if site not in asking.waiting:
                break
            if (left := asking.end - time.monotonic()) <= 0:
                self._at_deadline(asking)
            elif left < self.deadline - 10 and (absent := asking.waiting.keys() - self.presence.present()):
                self._drop_barred(asking)
                self.presence.say("Waiting for sites that are not connected", absent)
            if site in asking.waiting:
                self.presence.pause(left if left > 0 else 1.0)
        return asking.ready.pop(site, None)

    def _pull(self, asking: _Asking, sites: Sequence[str]) -> None:
        for site in sites:
            for message in self._grid.pull_messages([asking.waiting[site]]):
                del asking.waiting[site]
                asking.ready[site] = message
                asking.answered += 1

    def _drop_barred(self, asking: _Asking) -> None:
        for site in asking.waiting.keys() & self.presence.barred():
            self._grid.withdraw([asking.waiting.pop(site)])
            asking.needed = min(asking.needed, asking.answered + len(asking.waiting))

    def _at_deadline(self, asking: _Asking) -> None:
        self._pull(asking, list(asking.waiting))
        self._drop_barred(asking)
        if asking.answered < asking.needed:
            state = f"Below quorum at the deadline: {asking.answered} of the {asking.needed} replies needed"
            self.presence.say(state, asking.waiting)
        elif asking.waiting:
            log.warning("The deadline has passed; going on without %s.", listed(asking.waiting))
            self._grid.withdraw(asking.waiting.values())
            for site in asking.waiting:
                self.presence.mark_late(site)
            self.ledger.late_now |= asking.waiting.keys()
            asking.waiting.clear()

    def _ask_sum(self, step: str, requests: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        def read(site: str, reply: Payload) -> bytes:
            if "body" not in reply.blobs:
                raise BadMessage("it sent no part of the sum")
            return reply.blobs["body"]

        payloads = {site: Payload({"step": step}, blobs={"body": body}) for site, body in requests.items()}
        return self.ask(Kind.SUM, payloads, read)

    def private_sum(
        self, purpose: str, sites: Sequence[str], length: int
    ) -> tuple[np.ndarray, Sequence[str]]:
        return self.sums.masked_sum(purpose, sites, length)

    def private_mean(
        self, purpose: str, weights: Mapping[str, float], length: int
    ) -> tuple[np.ndarray, Sequence[str]]:
        return self.sums.masked_mean(purpose, weights, length)

    def prepare(self, kind: Kind, sites: Collection[str], payload: Payload) -> list[str]:
        """Send all the same request, whose answer stays at the site for a private sum. Returns who is ready."""
        return [site for site, _ in self.ask(kind, dict.fromkeys(sites, payload), lambda site, reply: None)]
