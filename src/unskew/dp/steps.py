"""How a step's whole numbers travel. Their scale is public and sums wrap, so nothing is ever asked again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unskew.dp.budget import Budget
from unskew.dp.noise import step_value
from unskew.secagg.fixed_point import Format, Words
from unskew.sums.layouts import Maskable

_NARROW_FROM = 8192  # weights; in a smaller model, one may well have much of the gradient's length
_LARGEST_SHARE = 0.25  # of the clip: what the mean gradient of one weight of a larger model stays below


@dataclass(frozen=True)
class StepFormat(Maskable):
    """16 bits a weight where the total should fit them, and else 64. There is no checksum."""

    size: int
    narrow: bool

    @classmethod
    def of(cls, budget: Budget, size: int, units: int, sites: int) -> StepFormat:
        """`sites` is the most that may share the noise."""
        largest = _LARGEST_SHARE * budget.rate * units / step_value(budget.noise, sites)
        return cls(size, size >= _NARROW_FROM and largest < 30_000)

    @property
    def form(self) -> Format:
        return Format([self.size], [float(self.narrow)], 16)

    def words(self, values: NDArray[np.int64], site: str, sites: int) -> Words:
        words = self.form.zeros()
        (words.narrow if self.narrow else words.wide)[: self.size] = values
        return words

    def values(self, total: Words) -> NDArray[np.float32]:
        whole = total.narrow.view(np.int16) if self.narrow else total.wide.view(np.int64)
        return whole[: self.size].astype(np.float32)
