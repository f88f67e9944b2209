"""The targets of a segmentation: masks, with a label for each voxel and 0 for the background."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from unskew.data.labels import Labels
from unskew.data.limits import MAX_MASK_LABELS
from unskew.data.spec import DataSpec
from unskew.data.targets.target import NumericTarget, Target, Values, unusable
from unskew.errors import InputError


class Masks(NumericTarget):
    """The masks stay in their files. A row's values are its mask's highest label, and a hash of it."""

    task: Literal["segmentation"] = "segmentation"
    labels: tuple[Annotated[str, Field(max_length=500)], ...] = Field(
        min_length=2, max_length=MAX_MASK_LABELS
    )

    in_cells = True
    has_width = False

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels

    @classmethod
    def read(cls, source: str, values: Values, spec: DataSpec) -> Labels:
        raise unusable(source, "segmentation needs a table, with the masks' paths in the column data.label")

    @classmethod
    def sums(cls, values: Values, spec: DataSpec) -> list[int]:
        """For each label, whether the site has it or a higher one."""
        highest = int(values[:, 0].max(initial=0))
        return [] if spec.classes else [int(label <= highest) for label in range(1, MAX_MASK_LABELS)]

    @classmethod
    def concluded(cls, totals: Sequence[int], rows: int, spec: DataSpec) -> Self:
        if spec.classes:
            return cls(labels=spec.classes)
        if not (highest := np.count_nonzero(totals)):
            raise InputError(
                "Every mask is empty, so there is nothing to learn. Check data.label and data.relabel.",
                public="all the sites' masks are empty",
            )
        return cls(labels=("background", *map(str, range(1, highest + 1))))

    def encode(self, values: Values) -> Values:
        return np.zeros(len(values), np.uint8)

    def describe(self) -> str:
        return f"masks with {len(self.labels) - 1} structure{'s' * (len(self.labels) > 2)}"

    def matches(self, earlier: Target) -> bool:
        return isinstance(earlier, Masks) and len(earlier.labels) >= len(self.labels)
