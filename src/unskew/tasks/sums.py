"""Tallies: real numbers as counts that add up exactly across sites, and what histograms of them show."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]
Table = dict[str, list[float | None]]  # columns by name

WORDS = 4  # for one number
MAX_LOSS = 1000.0  # of one row; a row with a non-finite output counts as this
LEAST_GROUP = 10  # rows behind a point of a chart

_LARGEST = 1e12
_FRACTION = 2.0**30


def words(values: Tensor) -> Tensor:
    """[..., WORDS] int64, none negative: the whole part and the fraction, of gains and then of debts."""
    sides = torch.stack([values, -values], -1).double().nan_to_num(0.0).clamp(0, _LARGEST)
    return torch.stack([sides.floor(), (sides.frac() * _FRACTION).round()], -1).flatten(-2).long()


def summed(*columns: Tensor) -> Tensor:
    """The sum of each column [n], in words."""
    return words(torch.stack([column.double() for column in columns], 1)).sum(0).flatten()


def summed_by(bins: Tensor, count: int, *columns: Tensor) -> Tensor:
    """The same for each of `count` bins."""
    values = words(torch.stack([column.double() for column in columns], 1))
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, bins, values).flatten()


def numbers(total: NDArray[Any]) -> Floats:
    """Undo `words`, for a flat sum of them."""
    return np.asarray(total.reshape(-1, WORDS) @ np.array([1, 1 / _FRACTION, -1, -1 / _FRACTION]))


def sections(tally: NDArray[Any], *lengths: int) -> list[Floats]:
    """A lying site can put anything into a sum. Floats, floored at zero, keep the arithmetic defined."""
    return np.split(np.asarray(tally, dtype=np.float64).clip(min=0), np.cumsum(lengths))[:-1]


def ratio(top: float, bottom: float) -> float | None:
    return float(top / bottom) if bottom > 0 else None


@dataclass(frozen=True)
class AsinhBins:
    """Even in asinh(value / fine): narrow near zero, and of constant relative width out to `wide`."""

    count: int
    fine: float
    wide: float

    def of(self, values: Tensor) -> Tensor:
        position = (values.clamp(-self.wide, self.wide) / self.fine).asinh() / self._reach
        return ((position + 1) * self.count / 2).long().clamp(0, self.count - 1)

    @property
    def edges(self) -> Floats:
        return self._at(np.arange(self.count + 1, dtype=np.float64))

    @property
    def centres(self) -> Floats:
        return self._at(np.arange(self.count) + 0.5)

    @property
    def _reach(self) -> float:
        return math.asinh(self.wide / self.fine)

    def _at(self, places: NDArray[Any]) -> Floats:
        return np.asarray(self.fine * np.sinh((2 * places / self.count - 1) * self._reach))


def grouped(rows: Floats, most: int, *columns: Floats) -> list[Floats]:
    """Merge neighbouring bins into groups of about equal `rows`. Returns the sums of those and `columns`."""
    total = rows.sum()
    count = int(np.clip(total // LEAST_GROUP, 1, most))
    group = np.minimum((rows.cumsum() - rows / 2) * count // max(total, 1), count - 1)
    used = np.unique(group[rows > 0])
    return [np.array([column[group == each].sum(0) for each in used]) for column in (rows, *columns)]


def table(**columns: NDArray[Any]) -> Table:
    return {
        name: [float(f"{x:.8g}") if math.isfinite(x) else None for x in own.tolist()]
        for name, own in columns.items()
    }
