"""Means and variances as integers that add up exactly across sites."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_POINT = 48  # binary places kept of a mean
_CHUNK = 1 << 18  # numbers worked on at once, to stay in the processor's cache

_SAMPLE = 5000  # values that are plenty for a median
_FEW = 5

JUMP = 30.0  # an empty stretch of this ratio parts the slips and codes from a long tail


class Bulk(NamedTuple):
    """Where a column's values lie, but for a few that are `jump` times further out than all others."""

    median: float
    reach: float = math.inf
    jump: float = 1.0

    @classmethod
    def of(cls, values: NDArray[np.float64], least_jump: float = JUMP) -> Bulk:
        if not len(known := values[np.isfinite(values)]):
            return cls(0.0)
        sample = np.sort(known[:: 1 + len(known) // _SAMPLE])
        median = float(sample[(len(sample) - 1) // 2])
        if len(sizes := np.abs(known[known != median] - median)) >= 2 * _FEW:
            first = max(len(sizes) // 2, min(19 * len(sizes) // 20, len(sizes) - _FEW - 1))
            top = np.sort(np.partition(sizes, first)[first:])
            for place in np.flatnonzero(top[1:] > least_jump * top[:-1])[:1]:
                return cls(median, float(top[place]), float(top[place + 1] / top[place]))
        return cls(median)


class Moments(NamedTuple):
    """The number of values, their sum times 2^48, and the sum of their squares times 2^96."""

    n: int
    total: int
    squares: int

    @classmethod
    def of_integers(cls, n: int, total: int, squares: int) -> Moments:
        return cls(n, total << _POINT, squares << 2 * _POINT)

    @classmethod
    def of_normal(cls, n: int, mean: float, variance: float) -> Moments:
        """Of `n` values with this mean and variance."""
        centre = round(math.ldexp(mean, _POINT))
        return cls(n, n * centre, n * (round(math.ldexp(variance, 2 * _POINT)) + centre**2))

    @classmethod
    def of(cls, values: NDArray[Any]) -> Moments:
        """Over all of `values` but NaN. Deviations are summed about the mean, so an offset costs nothing."""
        values = np.asarray(values, dtype=np.float64).ravel()
        if (absent := np.isnan(values)).any():
            values = values[~absent]
        if not len(values):
            return cls(0, 0, 0)
        shifted = values - values[0]  # a constant then has a variance of exactly zero
        offset = float(shifted.mean())
        shifted -= offset
        mean = round(math.ldexp(values[0], _POINT)) + round(math.ldexp(offset, _POINT))
        deviations = round(math.ldexp(float(shifted @ shifted), 2 * _POINT))
        return cls(len(values), len(values) * mean, deviations + len(values) * mean**2)

    @property
    def possible(self) -> bool:
        """Whether any real values give these sums."""
        if self.n <= 0:
            return self == (0, 0, 0)
        return self.total**2 <= self.n * self.squares

    @property
    def mean(self) -> float:
        return float(Fraction(self.total, self.n << _POINT)) if self.n else 0.0

    @property
    def std(self) -> float:
        if not self.n:
            return 0.0
        return math.sqrt(Fraction(self.n * self.squares - self.total**2, self.n**2 << 2 * _POINT))


def added(parts: Iterable[Moments]) -> Moments:
    return Moments(*map(sum, zip(Moments(0, 0, 0), *parts, strict=True)))


def _byte_sums(pixels: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Each channel's sum and sum of squares [2, C], for bytes [n, C, ...]."""
    wide = pixels.reshape(len(pixels), pixels.shape[1], -1).astype(np.uint16)
    total = wide.sum(axis=(0, 2), dtype=np.uint64)
    wide *= wide
    return np.stack([total, wide.sum(axis=(0, 2), dtype=np.uint64)])


def channel_moments(x: NDArray[Any]) -> list[Moments]:
    """One for each index along the second axis of [n, C, ...]."""
    per_row = math.prod(x.shape[2:])
    step = max(1, _CHUNK // (per_row * (x.shape[1] if x.dtype == np.uint8 else 1)))
    chunks = [x[start : start + step] for start in range(0, len(x), step)]
    if x.dtype == np.uint8:
        sums = sum(map(_byte_sums, chunks), np.zeros((2, x.shape[1]), np.uint64))
        return [Moments.of_integers(len(x) * per_row, *pair) for pair in sums.T.tolist()]
    return [added(Moments.of(chunk[:, c]) for chunk in chunks) for c in range(x.shape[1])]
