"""Who is there to be asked, and waiting for those who are not."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection

from unskew.protos.messages import request
from unskew.protos.payload import Payload
from unskew.server.grid import SiteGrid
from unskew.strategies.exchange import Kind
from unskew.text import listed, natural_key

log = logging.getLogger(__name__)

POLL = 0.2  # seconds between looks at the signal flag
REMINDER = 60.0


class Presence:
    def __init__(
        self, grid: SiteGrid, check_stop: Callable[[], None], barred: Callable[[], Collection[str]]
    ) -> None:
        """`barred()` names the sites whose certificates are revoked; nobody waits for them."""
        self.grid, self.check_stop, self.barred = grid, check_stop, barred
        self._pings: dict[str, str] = {}
        self._said: tuple[str, float] = ("", 0.0)

    def present(self) -> set[str]:
        """Connected, and not still busy with a request whose deadline has passed."""
        for site, ping in list(self._pings.items()):
            if list(self.grid.pull_messages([ping])):
                log.info("%s answers again.", site)
                del self._pings[site]
        return set(self.grid.names().values()) - self._pings.keys()

    def mark_late(self, site: str) -> None:
        """A site that hangs costs one deadline, not one in every round: it is asked again once it answers a ping."""
        if site not in self._pings:
            (self._pings[site],) = self.grid.push_messages(
                [request(Payload().to_records(), self.grid.node(site), Kind.PING)]
            )

    def wait_for(
        self,
        count: Callable[[], int],
        among: Callable[[], Collection[str]],
        *,
        anyone: bool = False,
        at_most: float = float("inf"),
    ) -> list[str]:
        """Wait until `count()` of the sites `among()` are present, or of `anyone`. Returns those who are."""
        end = time.monotonic() + at_most
        while True:
            present, expected = self.present(), set(among()) - set(self.barred())
            here = present if anyone else present & expected
            if len(here) >= (count() if anyone else min(count(), len(expected))) or time.monotonic() > end:
                return sorted(here)
            self.say(f"Waiting: {len(here)} of the {count()} sites needed are here", expected - present)
            self.pause()

    def pause(self, seconds: float = POLL) -> None:
        self.check_stop()
        self.grid.wait(min(seconds, POLL))

    def say(self, state: str, missing: Collection[str]) -> None:
        """Once, again when it changes, and then every minute."""
        text = f"{state}; missing: {listed(sorted(missing, key=natural_key))}." if missing else f"{state}."
        if text != self._said[0] or time.monotonic() > self._said[1] + REMINDER:
            log.info("%s", text)
            self._said = text, time.monotonic()
