"""The run that has the hub: gathering its sites, noticing when it cannot go on, and saying how it stands."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from unskew.base.forecast import Forecast
from unskew.errors import RunError, Stopped
from unskew.protos.status import RunStatus
from unskew.server.run.exchange import QUIET_SECONDS
from unskew.server.standing.agenda import Agenda
from unskew.server.standing.lineup import Lineup
from unskew.server.standing.queue import Queue, now
from unskew.server.transport.grpc_grid import HubGrid
from unskew.server.transport.hub import Hub
from unskew.server.transport.presence import POLL, Presence
from unskew.tasks.measures import KEYS

log = logging.getLogger(__name__)

MOST_POINTS = 100  # of the curve that `status` gives


class Cancelled(RunError):
    def __init__(self) -> None:
        super().__init__("an operator cancelled the job")


def scores_in(figures: Mapping[str, Any]) -> dict[str, float]:
    return {key: figures[key] for key in KEYS if figures.get(key) is not None}


class StepAside(Stopped):
    """The run gives up the hub for now. It is saved, and its sites keep what they have of it."""

    def __init__(self) -> None:
        super().__init__("")


class ActiveRun:
    """`describe` may be called from any thread."""

    def __init__(
        self, hub: Hub, queue: Queue, agenda: Agenda, lineup: Lineup, stop: Callable[[], None]
    ) -> None:
        self.id, self.key, self.job, self.barred = lineup.id, lineup.key, lineup.job, lineup.barred
        self.grid: HubGrid | None = None
        self._hub, self._queue, self._agenda, self._lineup, self._stop = hub, queue, agenda, lineup, stop
        self._next_look = 0.0
        self._line: Mapping[str, Any] = {}
        self._scores: dict[str, float] = {}
        self._forecast = Forecast()
        self._curve: list[dict[str, float]] = []

    @property
    def sites(self) -> tuple[str, ...]:
        return self._lineup.sites

    def gather(self, grid: HubGrid) -> None:
        """Wait until the run's sites are settled, and each has agreed to it with just these others."""
        lineup, presence = self._lineup, Presence(grid, self.check, self.barred)
        self.grid = lineup.grid = grid
        quiet = time.monotonic() + QUIET_SECONDS
        while not lineup.has_started:
            if (record := self._queue[self.id]).operator in self._hub.kit.revoked() and not record.started:
                self._queue.cancel(self.id, f"{record.operator}, who submitted it, was revoked.")
            self.check()
            self._agenda.settle(lineup)
            if not (missing := lineup.awaited()) and (sites := lineup.sites):
                standing = tuple(sorted(self._hub.board.present().intersection(sites)))
                started = record.started or now()
                summed = record.summed or (len(sites) >= 3 and self.job.shows_differences)
                terms = {"sites": sites, "standing": standing, "summed": summed}
                self._queue.update(self.id, running=self.key, started=started, **terms)
            else:
                if time.monotonic() > quiet:
                    presence.say(f"Job {self.key} waits", missing)
                presence.pause()
        grid.only = self.sites

    def release(self) -> None:
        self._lineup.grid = None
        if self.grid is not None:
            self.grid.close("paused")

    def check(self) -> None:
        """Raises if the run is to end, or to make way: see `StepAside`."""
        self._stop()
        if self._queue[self.id].ending is not None:
            raise Cancelled
        if time.monotonic() < self._next_look:
            return
        lineup, self._next_look = self._lineup, time.monotonic() + POLL
        self._agenda.settle(lineup)
        if lineup.is_whole_again():
            raise StepAside
        if lineup.awaits_approval() or not lineup.has_started:
            self._make_way()

    def _make_way(self) -> None:
        if (
            not (self._lineup.is_ready() or self._lineup.has_visitors())
            and self._agenda.next_job() != self.id
        ):
            log.info("Job %s waits, and lets the others go by.", self.key)
            raise StepAside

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

    def describe(self) -> RunStatus:
        lineup = self._lineup
        progress = self._line.get("progress", 0.0)
        left = self._forecast.seconds_left(progress)
        is_over = self.grid is not None and self.grid.is_closed  # the sites have been let go
        return {
            "state": "running" if lineup.has_started and not lineup.is_held_up() else "waiting",
            "run": self.key,
            "waits_for": {} if is_over else lineup.awaited(),
            "finishing": lineup.has_started and (is_over or (progress >= 1 and not self._line.get("trial"))),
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
