"""The runs that are offered to the standing sites, and what each site says to them. Safe across threads."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from unskew.base.text import printable
from unskew.protos import standing_pb2 as pb
from unskew.server.transport.link import Call

log = logging.getLogger(__name__)

MOST_PASSED_ON = 1 << 20  # bytes of exposures, and of consents, that an offer carries; shared among the sites

Said = TypeVar("Said", pb.Exposure, pb.Consent)


class Board:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._calls: dict[str, Call] = {}
        self._stances: dict[str, dict[str, pb.Stance]] = {}  # by site, then by key
        self._posted: Sequence[pb.Offer] = ()
        self._open: str | None = None
        self._shown: dict[str, pb.Offer] = {}

    def post(self, offers: Sequence[pb.Offer]) -> None:
        """These take the place of all earlier offers."""
        with self._lock:
            self._posted = offers
            self._publish()

    def mark_open(self, key: str | None) -> None:
        with self._lock:
            self._open = key
            self._publish()

    def present(self) -> set[str]:
        with self._lock:
            return {name for name, call in self._calls.items() if not call.over}

    def stances(self, key: str) -> dict[str, pb.Stance]:
        """Of the sites that are present, and have judged this offer."""
        with self._lock:
            return {site: said[key] for site, said in self._stances.items() if key in said}

    def hear(self, site: str, stances: pb.Stances) -> None:
        with self._lock:
            if (call := self._calls.get(site)) is None or call.instance != stances.instance:
                return
            before, said = self._stances[site], {s.key: s for s in stances.each if s.key in self._shown}
            for key, stance in said.items():
                stance.reason = printable(stance.reason, 400)
                if stance.reason and (key not in before or before[key].reason != stance.reason):
                    log.info("Job %s, %s: %s.", key, site, stance.reason)
            self._stances[site] = said
            self._publish()

    def notices(self, call: Call) -> Iterator[pb.Notice]:
        """Seat the site, and keep it up to date until its call is over."""
        with self._lock:
            call.succeed(self._calls.get(call.name), "stands by")
            self._calls[call.name], self._stances[call.name] = call, {}
        sent: dict[str, pb.Offer] | None = None
        while not call.over:
            if (shown := self._shown) is sent:
                call.wake.wait()
                call.wake.clear()
                continue
            yield from (pb.Notice(offer=o) for key, o in shown.items() if (sent or {}).get(key) != o)
            yield pb.Notice(agenda=pb.Agenda(keys=list(shown)))
            sent = shown
        if call.goodbye is not None:
            yield pb.Notice(goodbye=call.goodbye)

    def leave(self, call: Call) -> None:
        with self._lock:
            if self._calls.get(call.name) is call:
                del self._calls[call.name], self._stances[call.name]
                if call.goodbye is None:
                    log.info("%s no longer stands by", call.name)
                self._publish()

    def _publish(self) -> None:
        shown = {offer.key: self._completed(offer) for offer in self._posted}
        if list(shown.items()) != list(self._shown.items()):
            self._shown = shown
            for call in self._calls.values():
                call.wake.set()

    def _completed(self, posted: pb.Offer) -> pb.Offer:
        offer, stances = pb.Offer(), self.stances(posted.key).values()
        offer.CopyFrom(posted)
        offer.open = posted.key == self._open
        offer.exposures.extend(_merged([stance.exposures for stance in stances if stance.exposures]))
        offer.consents.extend(_merged([stance.consents for stance in stances if stance.consents]))
        return offer


def _merged(by_site: Sequence[Iterable[Said]]) -> list[Said]:
    """Each once. No site can crowd out the others, or make an offer too large to send."""
    found: dict[bytes, Said] = {}
    for items in by_site:
        room = MOST_PASSED_ON // len(by_site)
        for item in items:
            if (raw := item.SerializeToString()) not in found and (room := room - len(raw) - 8) >= 0:
                found[raw] = item
    return [found[raw] for raw in sorted(found)]
