"""Who is there to be asked, and waiting for those who are not."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection

from unskew.base.text import listed, natural_key
from unskew.protos.requests import Kind, Ping
from unskew.server.transport.grid import SiteGrid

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

    def connected(self) -> set[str]:
        return set(self.grid.names().values())

    def present(self) -> set[str]:
        """Connected, and not still busy with a request whose deadline has passed."""
        for site, ping in list(self._pings.items()):
            if self.grid.collect(ping) is not None:
                log.info("%s answers again.", site)
                del self._pings[site]
        return self.connected() - self._pings.keys()

    def mark_late(self, site: str, ping: Ping | None = None) -> None:
        """So that a site that hangs costs one deadline in all, it is asked again once it answers a ping."""
        if site not in self._pings:
            self._pings[site] = self.grid.post(site, Kind.PING, (ping or Ping()).payload())

    def wait_for_any(self, count: int | None, expected: Callable[[], Collection[str]]) -> list[str]:
        """Wait until `count` sites are present, by default as many as are `expected()`. Returns who is."""
        while True:
            present, wanted = self.present(), set(expected()) - set(self.barred())
            if len(present) >= (needed := count or max(1, len(wanted))):
                return sorted(present)
            self.say(f"Waiting: {len(present)} of the {needed} sites needed are here", wanted - present)
            self.pause()

    def wait_for_return(self, sites: Collection[str], seconds: float) -> None:
        end = time.monotonic() + seconds
        while (missing := set(sites) - self.present() - set(self.barred())) and (
            time.monotonic() < end or self.grid.is_waking
        ):
            self.say("Waiting for the run's sites to come back", missing)
            self.pause()

    def pause(self) -> None:
        self.check_stop()
        self.grid.wait(POLL)

    def say(self, state: str, missing: Collection[str]) -> None:
        """Once, again when it changes, and then every minute."""
        text = f"{state}; missing: {listed(sorted(missing, key=natural_key))}." if missing else f"{state}."
        if text != self._said[0] or time.monotonic() > self._said[1] + REMINDER:
            log.info("%s", text)
            self._said = text, time.monotonic()
