"""The target of multi-label classification: any number of labels for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from unskew.base.wording import counted
from unskew.data.labels import Labels
from unskew.data.names import name_key
from unskew.data.spec import DataSpec
from unskew.data.targets.target import Bands, NumericTarget, Target, Values, as_numbers, require, unusable
from unskew.errors import InputError

MAX_LABELS = 1000


class Flags(NumericTarget):
    """For each label: 1, 0, or NaN where it is unknown. `positives` of the `known` rows have it."""

    task: Literal["multi-label"] = "multi-label"
    labels: tuple[Annotated[str, Field(min_length=1, max_length=500)], ...] = Field(
        min_length=1, max_length=MAX_LABELS
    )
    positives: tuple[int, ...]
    known: tuple[int, ...]

    wants_logits = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        counts = list(zip(self.positives, self.known, strict=False))
        if not len(self.labels) == len(self.positives) == len(self.known) == len(set(self.labels)):
            raise ValueError("its counts do not match the labels")
        if not all(0 <= yes <= known < 2**63 for yes, known in counts):
            raise ValueError("a label's count is impossible")
        return self

    @classmethod
    def is_flag(cls, position: int) -> bool:
        return True

    @classmethod
    def is_usable(cls, known: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.asarray(known.any(axis=1))

    @classmethod
    def read(cls, source: str, values: Values, spec: DataSpec) -> Labels:
        count = len(spec.classes or spec.target_columns) or None
        flags = as_numbers(source, values, count, f"a 0 or 1 for each of {count or 'the'} labels")
        if flags.shape[1] > MAX_LABELS:
            raise unusable(source, f"it has {flags.shape[1]:,} labels, and the limit is {MAX_LABELS:,}")
        for name, column in zip(_names(spec, flags.shape[1]), flags.T, strict=True):
            sound = np.isin(column, (0, 1)) | np.isnan(column)
            require(source, column, sound, f"the label {name!r} must be 0 or 1")
        return Labels.numbers(flags.astype(np.float32))

    @classmethod
    def sums(cls, values: Values, spec: DataSpec) -> list[int]:
        return [*(values == 1).sum(axis=0).tolist(), *(~np.isnan(values)).sum(axis=0).tolist()]

    @classmethod
    def concluded(cls, totals: Sequence[int], rows: int, spec: DataSpec) -> Self:
        count = len(totals) // 2
        if max(totals, default=0) > rows:
            raise ValueError("a label has more values than there are rows")
        found = cls(labels=_names(spec, count), positives=tuple(totals[:count]), known=tuple(totals[count:]))
        if not any(0 < yes < known for yes, known in zip(found.positives, found.known, strict=True)):
            raise InputError(
                "No label is 1 in some rows and 0 in others, so there is nothing to learn. Check data.label.",
                public="no label varies among all the sites' rows",
            )
        return found

    @classmethod
    def bands(cls, values: Values, spec: DataSpec) -> Bands:
        """A row goes by the rarest of its labels."""
        order = np.argsort((values == 1).sum(axis=0), kind="stable")

        def rarest(own: Values) -> NDArray[np.intp]:
            has = own[:, order] == 1
            return np.where(has.any(axis=1), order[has.argmax(axis=1)], len(order))

        used, names = np.unique(rarest(values)), (*_names(spec, len(order)), "no label")
        return Bands(tuple(names[band] for band in used), lambda own: np.searchsorted(used, rarest(own)))

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels

    @property
    def takes_threshold(self) -> bool:
        return True

    @property
    def rates(self) -> NDArray[np.float64]:
        """Each label's share of the rows, kept off 0 and 1."""
        return np.asarray((np.array(self.positives) + 0.5) / (np.array(self.known) + 1.0))

    def encode(self, values: Values) -> Values:
        if values.shape[1] != len(self.labels):
            raise unusable("y", f"it has {values.shape[1]:,} labels, and the model {len(self.labels):,}")
        return values

    def describe(self) -> str:
        return f"{counted(len(self.labels), 'label')}, of which a row has {self.rates.sum():.1f} on average"

    def matches(self, earlier: Target) -> bool:
        return isinstance(earlier, Flags) and [*map(name_key, earlier.labels)] == [
            *map(name_key, self.labels)
        ]


def _names(spec: DataSpec, count: int) -> tuple[str, ...]:
    return spec.classes or spec.target_columns or tuple(map(str, range(count)))
