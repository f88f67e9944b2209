"""The targets of a custom task: numbers in any shape, which only the job's own loss gives a meaning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field

from unskew.data.labels import Labels
from unskew.data.limits import MAX_CLASSES
from unskew.data.spec import DataSpec
from unskew.data.targets.target import NumericTarget, Target, Values, unusable


class Anything(NumericTarget):
    """The census learns nothing about them. `width` is the number that a model's factory is called with."""

    task: Literal["custom"] = "custom"
    width: int = Field(ge=1, le=MAX_CLASSES)

    has_width = False

    @classmethod
    def read(cls, source: str, values: Values, spec: DataSpec) -> Labels:
        if values.dtype.kind not in "biuf" or not values.size:
            raise unusable(
                source, f"y must hold numbers for each sample, in one shape, but is {values.dtype}"
            )
        return Labels.numbers(values)

    @classmethod
    def sums(cls, values: Values, spec: DataSpec) -> list[int]:
        return []

    @classmethod
    def concluded(cls, totals: Sequence[int], rows: int, spec: DataSpec) -> Self:
        if totals:
            raise ValueError("a custom task has no totals")
        return cls(width=len(spec.classes or ()) or 1)

    def encode(self, values: Values) -> Values:
        """Masks of bytes stay small until a batch is drawn."""
        kind = np.float32 if values.dtype.kind == "f" else values.dtype if values.itemsize == 1 else np.int64
        return np.require(values, kind, ["C_CONTIGUOUS", "WRITEABLE"])

    def describe(self) -> str:
        return "targets for the job's own loss"

    def matches(self, earlier: Target) -> bool:
        return earlier == self
