"""How long a run has left, at the pace that it has kept."""

from __future__ import annotations

import time


class Forecast:
    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None  # a resumed run starts part of the way

    def hear(self, progress: float) -> None:
        self._first = self._first or (time.monotonic(), progress)

    def seconds_left(self, progress: float) -> float | None:
        """None until the run has moved on from where it was first heard."""
        if self._first is None or progress <= self._first[1]:
            return None
        since, start = self._first
        return (time.monotonic() - since) * (1 - progress) / (progress - start)
