"""The run that has the hub: gathering its sites, noticing when it cannot go on, and saying how it stands."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from unskew.base.forecast import Forecast
from unskew.base.text import listed
from unskew.errors import RunError
from unskew.job import Job
from unskew.protos.standing_pb2 import Stance
from unskew.server.run.exchange import QUIET_SECONDS
from unskew.server.standing.queue import Queue, QueuedJob, now
from unskew.server.transport.grpc_grid import HubGrid
from unskew.server.transport.hub import Hub
from unskew.server.transport.presence import Presence
from unskew.tasks.measures import KEYS

MOST_POINTS = 100  # of the curve that `status` gives


class Cancelled(RunError):
    def __init__(self) -> None:
        super().__init__("an operator cancelled the job")


def scores_in(figures: Mapping[str, Any]) -> dict[str, float]:
    return {key: figures[key] for key in KEYS if figures.get(key) is not None}


def invited(record: QueuedJob, hub: Hub) -> set[str]:
    """A site that is here counts, though the server's list may not have it yet."""
    everyone = record.sites or record.only or {*hub.kit.sites(), *hub.board.present()}
    return set(everyone) - hub.kit.revoked()


class ActiveRun:
    """`describe` may be called from any thread."""

    def __init__(
        self, hub: Hub, queue: Queue, id_: str, key: str, job: Job, stop: Callable[[], None]
    ) -> None:
        self.id, self.key, self.job = id_, key, job
        self.grid: HubGrid | None = None
        self.sites: tuple[str, ...] = queue[id_].sites  # empty while that is open
        self._hub, self._queue, self._stop = hub, queue, stop
        self._line: Mapping[str, Any] = {}
        self._scores: dict[str, float] = {}
        self._forecast = Forecast()
        self._curve: list[dict[str, float]] = []

    @property
    def has_started(self) -> bool:
        return self._queue[self.id].running == self.key

    def gather(self, grid: HubGrid, announce: Callable[[], None]) -> None:
        """Wait until the run's sites are settled, and each has agreed to it with just these others."""
        self.grid, presence = grid, Presence(grid, self.check, self.barred)
        quiet = time.monotonic() + QUIET_SECONDS
        while not self.has_started:
            if (record := self._queue[self.id]).operator in self._hub.kit.revoked() and not record.started:
                self._queue.end(self.id, "cancelled", f"{record.operator}, who submitted it, was revoked.")
            self.check()
            if (sites := self._lineup(grid)) != self.sites:
                self.sites = sites
                announce()
            if not (missing := self._awaited(grid)) and sites:
                started = record.started or now()
                if not self._queue.update(self.id, sites=sites, running=self.key, started=started):
                    raise Cancelled
            else:
                if time.monotonic() > quiet:
                    presence.say(f"Job {self.key} waits", missing)
                presence.pause()
        grid.only = self.sites

    def _lineup(self, grid: HubGrid) -> tuple[str, ...]:
        """All who are invited; or with `federation.sites`, those who are willing, once they are enough."""
        record, stances = self._queue[self.id], self._hub.board.stances(self.key)
        joined, refusals = set(grid.names().values()), self._refusals()
        asked = invited(record, self._hub) | (set() if record.sites or record.only else joined)
        least = None if record.sites else self.job.federation.sites
        if not asked:
            raise RunError("No site is left: all are revoked.")
        if refusals.keys() & asked and len(asked - refusals.keys()) < (least or len(asked)):
            raise _refused({site: why for site, why in refusals.items() if site in asked})
        if least is None:
            return tuple(sorted(asked))
        if (asked & self._hub.board.present()) - stances.keys():  # they are about to answer
            return ()
        willing = {s for s, said in stances.items() if said.verdict in (Stance.AGREES, Stance.HELD_UP)}
        willing = asked & (willing | (joined - stances.keys()))
        able = willing if len(willing) >= least else asked - refusals.keys()
        return tuple(sorted(able)) if len(able) >= least else ()

    def _awaited(self, grid: HubGrid | None) -> dict[str, str]:
        """The sites for which the run waits, and why."""
        stances, present = self._hub.board.stances(self.key), self._hub.board.present()
        joined, why = set(grid.names().values()) if grid else set(), {}
        for site in set(self.sites or invited(self._queue[self.id], self._hub)) - self.barred():
            said = stances.get(site)
            if said is not None and said.verdict != Stance.AGREES:
                why[site] = said.reason
            elif site not in joined:
                why[site] = "it is about to join" if site in present else "it is not connected"
            elif not self.has_started and site in present and (not said or tuple(said.sites) != self.sites):
                why[site] = "it is about to join"
            elif grid and (owed := grid.pace_of(site)[1]) > QUIET_SECONDS:
                why[site] = f"it has been at work on a request for {owed:,.0f} s"
        return why

    def _refusals(self) -> dict[str, str]:
        stances = self._hub.board.stances(self.key)
        return {site: said.reason for site, said in stances.items() if said.verdict == Stance.REFUSES}

    def barred(self) -> frozenset[str]:
        """The sites that nobody waits for."""
        return self._hub.kit.revoked().union(self._refusals())

    def check(self) -> None:
        """Raises if the run is to end: the server stops, the job is cancelled, or needed sites withdrew."""
        self._stop()
        if self._queue[self.id].ending is not None:
            raise Cancelled
        if self.has_started and (gone := {s: w for s, w in self._refusals().items() if s in self.sites}):
            terms = self.job.federation
            needed = terms.quorum or terms.sites or len(self.sites) - self.job.method.tolerate
            if len(self.sites) - len(gone) < needed:
                raise _refused(gone)

    def hear(self, line: Mapping[str, Any]) -> None:
        """A round's line of the metrics. Each of the model `auto`'s trials starts from nothing."""
        if line.get("trial") != self._line.get("trial"):
            self._forecast, self._scores, self._curve = Forecast(), {}, []
        self._forecast.hear(line["progress"])
        self._line, self._scores = line, scores_in(line) or self._scores
        if scores := scores_in(line):
            self._curve = _thinned([*self._curve, {"round": line["round"], **scores}])

    def slowest(self) -> str | None:
        grid = self.grid
        taken = {site: sum(grid.pace_of(site)) for site in self.sites} if grid else {}
        if len(taken) < 2 or not any(taken.values()):
            return None
        return max(taken, key=taken.__getitem__)

    def describe(self) -> dict[str, Any]:
        stances = self._hub.board.stances(self.key).items()
        held = any(site in self.sites and said.verdict < Stance.AGREES for site, said in stances)
        progress = self._line.get("progress", 0.0)
        left = self._forecast.seconds_left(progress)
        is_over = self.grid is not None and self.grid.is_closed  # the sites have been let go
        return {
            "state": "running" if self.has_started and not held else "waiting",
            "run": self.key,
            "waits_for": {} if is_over else dict(sorted(self._awaited(self.grid).items())),
            "finishing": self.has_started and (is_over or (progress >= 1 and not self._line.get("trial"))),
            "trial": self._line.get("trial"),
            "round": self._line.get("round"),
            "progress": progress,
            "seconds_left": None if left is None else math.ceil(left),
            "scores": self._scores,
            "curve": self._curve,
            "slowest": self.slowest(),
        }


def _thinned(curve: list[dict[str, float]]) -> list[dict[str, float]]:
    """A full one loses the inner point whose neighbours are closest, so that the rest stay evenly spread."""
    if len(curve) > MOST_POINTS:
        del curve[min(range(1, len(curve) - 1), key=lambda i: curve[i + 1]["round"] - curve[i - 1]["round"])]
    return curve


def _refused(refusals: Mapping[str, str]) -> RunError:
    by_reason: dict[str, list[str]] = {}
    for site, reason in sorted(refusals.items()):
        by_reason.setdefault(reason.rstrip("."), []).append(site)
    causes = (f"{listed(sites)} will not take part: {why}" for why, sites in list(by_reason.items())[:5])
    return RunError("; ".join(causes) + ".")
