"""The census's sums over values [units, columns], NaN for a gap. A unit adds a vector no longer than 1."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Range = tuple[float, float]

_POWERS = 2.0 ** np.arange(-14, 41)
_EDGES = np.concatenate([-_POWERS[::-1], _POWERS])
BINS = len(_EDGES) - 1  # the middle one holds 0, and the outer ones all that is beyond
_PEAK, _NEIGHBOUR, _FAR = 3.3, 2.0, 4.5  # deviations of the noise by which a bin counts as filled


def magnitudes(values: Floats) -> Floats:
    """[columns, BINS]: how many values lie between each two powers of two."""
    present = ~np.isnan(values)
    weights = 1 / np.sqrt(np.maximum(present.sum(1), 1))
    counts = np.zeros((values.shape[1], BINS))
    for own, column, filled in zip(counts, values.T, present.T, strict=True):
        bins = (np.searchsorted(_EDGES, column[filled], "right") - 1).clip(0, BINS - 1)
        own[:] = np.bincount(bins, weights[filled], BINS)
    return counts


def range_of(counts: Floats, noise: float) -> Range | None:
    """From one column's noisy `magnitudes`; None if no bin stands out."""
    if counts[peak := int(counts.argmax())] < _PEAK * noise:
        return None
    filled = [peak, *np.flatnonzero(counts > _FAR * noise).tolist()]
    low, high = min(filled), max(filled)
    while low > 0 and counts[low - 1] > _NEIGHBOUR * noise:
        low -= 1
    while high < BINS - 1 and counts[high + 1] > _NEIGHBOUR * noise:
        high += 1
    if low == high == BINS // 2:  # nearly always 0, as a rare flag is
        return 0.0, 1.0
    return (0.0 if low == BINS // 2 else float(_EDGES[low])), float(_EDGES[high + 1])


def moments(values: Floats, ranges: list[Range]) -> Floats:
    """[columns, 3]: the gaps, and the sums of t and 2t² - 1, where t is a value cut and scaled to [-1, 1]."""
    sums = np.zeros((len(ranges), 3))
    for own, column, (low, high) in zip(sums, values.T, ranges, strict=True):
        t = ((column[~np.isnan(column)] - low) * (2 / (high - low)) - 1).clip(-1, 1)
        own[:] = len(column) - len(t), t.sum(), (2 * t * t - 1).sum()
    return sums / _lengths(len(ranges))


def _lengths(columns: int) -> Floats:
    return np.sqrt([columns, 2 * columns, 2 * columns])


class Estimate(NamedTuple):
    mean: float
    std: float
    gaps: float  # their share; 0 if it cannot be told from the noise


def estimates(noisy: Floats, ranges: list[Range], units: float, noise: float) -> list[Estimate]:
    """From noisy `moments`. No variance is taken to be below its noise, which would blow the column up."""
    found, lengths = [], _lengths(len(ranges))
    for (gaps, total, squares), (low, high) in zip(noisy * lengths, ranges, strict=True):
        gaps = min(gaps, units) if gaps > 2.5 * noise * lengths[0] else 0.0
        count, half = max(units - gaps, 1.0), (high - low) / 2
        mean = min(max(total / count, -1.0), 1.0)
        blur = noise * lengths[1] / count * math.hypot(0.5, 2 * mean)
        variance = min(max((squares / count + 1) / 2 - mean**2, blur), 1.0)
        found.append(Estimate(low + half * (mean + 1), half * math.sqrt(variance), gaps / units))
    return found
