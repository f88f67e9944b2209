"""The target of a regression: one number for each row."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from pydantic import Field

from unskew.data.labels import Labels
from unskew.data.moments import Moments
from unskew.data.spec import DataSpec
from unskew.data.targets.target import Bands, NumericTarget, Values, as_numbers, require
from unskew.errors import InputError

_BANDS = 10


class Quantity(NumericTarget):
    """The model predicts (value - mean) / std."""

    task: Literal["regression"] = "regression"
    mean: float
    std: float = Field(gt=0)

    @classmethod
    def read(cls, source: str, values: Values, spec: DataSpec) -> Labels:
        numbers = as_numbers(source, values, 1, "one number")
        require(source, numbers[:, 0], np.isfinite(numbers[:, 0]), "a target must be a number below 4e18")
        return Labels.numbers(numbers)

    @classmethod
    def sums(cls, values: Values, spec: DataSpec) -> list[int]:
        return list(Moments.of(values)[1:])

    @classmethod
    def concluded(cls, totals: Sequence[int], rows: int, spec: DataSpec) -> Self:
        total, squares = totals
        if not (moments := Moments(rows, total, squares)).possible:
            raise ValueError("the target's variance is negative")
        if not moments.std:
            raise InputError(
                f"Every row has the target {moments.mean:g}, so there is nothing to learn. Check data.label.",
                public="all sites together hold only one value of the target",
            )
        return cls(mean=moments.mean, std=moments.std)

    @classmethod
    def bands(cls, values: Values, spec: DataSpec) -> Bands:
        """Tenths of the rows, by their target."""
        starts = np.unique(np.quantile(values, np.arange(_BANDS) / _BANDS, method="lower"))
        digits = next(n for n in range(3, 18) if len({f"{start:.{n}g}" for start in starts}) == len(starts))
        shown = [f"{float(f'{start:.{digits}g}'):.15g}" for start in starts]
        names = (*(f"{low} to {high}" for low, high in pairwise(shown)), f"{shown[-1]} up")
        return Bands(names, lambda own: np.searchsorted(starts[1:], own[:, 0], "right"))

    def encode(self, values: Values) -> Values:
        return ((values - self.mean) / self.std).astype(np.float32)

    def describe(self) -> str:
        return f"a number with mean {self.mean:.4g} and deviation {self.std:.4g}"
