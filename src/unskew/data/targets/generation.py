"""The targets of a generation: a response to each prompt, which only the model's tokeniser reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field

from unskew.data.labels import Labels
from unskew.data.spec import DataSpec
from unskew.data.targets.target import NumericTarget, Values, unusable

_LONGEST = 2**12  # tokens that a response counts for
_BYTES_A_TOKEN = 4


class Responses(NumericTarget):
    """They stay in their table. A row's values are its response's length in bytes, and a hash of it.

    `tokens` is about a response's mean length, as a power of two.
    """

    task: Literal["generation"] = "generation"
    tokens: int = Field(ge=1, le=_LONGEST)

    in_cells = True
    has_width = False

    @classmethod
    def read(cls, source: str, values: Values, spec: DataSpec) -> Labels:
        raise unusable(source, "generation needs a table, with the responses in the column data.label")

    @classmethod
    def sums(cls, values: Values, spec: DataSpec) -> list[int]:
        """Roughly, so that two runs can't be subtracted."""
        total = int((1 + values[:, 0] // _BYTES_A_TOKEN).clip(max=_LONGEST).sum())
        return [2 ** round(math.log2(max(total, 1)))]

    @classmethod
    def concluded(cls, totals: Sequence[int], rows: int, spec: DataSpec) -> Self:
        (total,) = totals
        return cls(tokens=min(_LONGEST, 2 ** round(math.log2(max(total / rows, 1)))))

    def encode(self, values: Values) -> Values:
        return np.zeros(len(values), np.uint8)

    def describe(self) -> str:
        return f"responses of about {self.tokens:,} tokens"
