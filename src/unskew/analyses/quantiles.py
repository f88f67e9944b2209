"""Quantiles, found by asking how many rows lie at or below round numbers. The counts carry noise.

A search ends once a handful of people are left between its bounds, so a quantile is exact only to that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from unskew.analyses.study import CohortRows, Floats

NOISE = 1.5  # people
PROBES = 4
MOST_ROUNDS = 30
_FARTHEST = 1e12

Ranks = Callable[[Floats], Floats]  # noisy counts at these probes [searches, PROBES]; NaN asks nothing


def ranks(rows: CohortRows, series: Sequence[Floats], probes: Floats) -> Floats:
    """A site's share: for each sorted series, its values at or below each of its row of `probes`."""
    counts = np.array([np.searchsorted(own, at, "right") for own, at in zip(series, probes, strict=True)])
    asked = ~np.isnan(probes)
    return rows.noised(counts.reshape(probes.shape) * asked, NOISE * asked)


@dataclass
class Search:
    """For the value with this `rank` among `size`, starting near `centre`. It lies in (low, high]."""

    rank: float
    size: float
    centre: float
    scale: float
    handful: float = 8.0
    low: float = -math.inf
    high: float = math.inf
    below: float = 0.0  # the rank of `low`
    found: float | None = None

    def probes(self) -> list[float]:
        """Ascending. The last is just under `high`, to tell whether the rank falls among ties there."""
        low, high, width = self.low, self.high, self.high - self.low
        if self.found is not None:
            return [math.nan] * PROBES
        if math.isfinite(width):
            shares = (0.25, 0.5, 0.75) if self.size - self.below > 4 * self.handful else (0.5,)
            inner = [roundest(low + (at - 0.12) * width, low + (at + 0.12) * width) for at in shares]
            inner = inner if self.size - self.below > self.handful else []
        else:
            start = low if math.isfinite(low) else high if math.isfinite(high) else self.centre
            reach = max(self.scale, abs(start - self.centre))
            steps = (1, 4, 32) if start == low else (-32, -4, -1) if start == high else (-0.7, 0, 0.7)
            inner = [roundest(start + (step - 0.2) * reach, start + (step + 0.2) * reach) for step in steps]
        under = math.nextafter(high, -math.inf) if math.isfinite(high) else math.nan
        return [*inner, *[math.nan] * (PROBES - 1 - len(inner)), under]

    def narrow(self, probes: Floats, counts: Floats) -> None:
        if abs(probes[0] - self.centre) > _FARTHEST * self.scale:  # noise has put the rank beyond all values
            self.found = self.centre
        if self.found is not None:
            return
        for probe, count in zip(probes[:-1].tolist(), counts[:-1].tolist(), strict=True):
            if not math.isnan(probe) and count >= self.rank:
                self.high, self.size = probe, count
                return
            if not math.isnan(probe):
                self.low, self.below = probe, count
        if not math.isnan(probes[-1]) and counts[-1] < self.rank:
            self.found = self.high
        elif np.isnan(probes[:-1]).all():
            self.settle()

    def settle(self) -> None:
        """On a round number near where the rank would be, if the values between the bounds were even."""
        if not math.isfinite(width := self.high - self.low):
            self.found = next(filter(math.isfinite, (self.low, self.high)), self.centre)
            return
        if self.size - self.below < 0.03 * self.rank:  # any value will do, and whole years should stay whole
            self.found = roundest(self.low, self.high)
            return
        share = min(max((self.rank - self.below) / max(self.size - self.below, 1e-9), 0), 1)
        near = self.low + share * width
        self.found = roundest(max(near - width / 3, self.low), min(near + width / 3, self.high))


def search(searches: Sequence[Search], ask: Ranks) -> list[float]:
    for _ in range(MOST_ROUNDS):
        if all(own.found is not None for own in searches):
            break
        probes = np.array([own.probes() for own in searches])
        for own, at, counts in zip(searches, probes, ask(probes), strict=True):
            own.narrow(at, counts)
    for own in searches:
        if own.found is None:
            own.settle()
    return [own.found or 0.0 for own in searches]


def roundest(low: float, high: float) -> float:
    """The number from `low` to `high` with the fewest digits."""
    if low <= 0 <= high:
        return 0.0
    middle, first = (low + high) / 2, -math.floor(math.log10(max(abs(low), abs(high))))
    rounded = (round(middle, digits) for digits in range(first, first + 17))
    return next((number for number in rounded if low <= number <= high), middle)
