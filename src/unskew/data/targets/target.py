"""What every kind of target provides."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from unskew.data.labels import Labels
from unskew.data.limits import MAX_MAGNITUDE
from unskew.data.spec import DataSpec
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.raw import RawData

Values = NDArray[Any]


class Bands(NamedTuple):
    """What a simulation deals rows by, in place of classes. `of` gives each row's place in `names`."""

    names: tuple[str, ...]
    of: Callable[[Values], NDArray[np.intp]]


class Target(BaseModel):
    """What the census found of the sites' targets."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    task: str

    has_width: ClassVar[bool] = True  # a model gives [n, width]; else only the loss knows the shape
    wants_logits: ClassVar[bool] = False  # so a model that ends in a softmax or a sigmoid is a mistake

    @property
    def title(self) -> str:
        return self.task

    @property
    def names(self) -> tuple[str, ...]:
        """What a model's probabilities stand for."""
        return ()

    @property
    def takes_threshold(self) -> bool:
        """Whether a model answers yes from some probability up."""
        return False

    def suits(self, classes: Sequence[str]) -> bool:
        """Whether a schema with this target may have these `classes`."""
        return not classes

    @abstractmethod
    def of_rows(self, raw: RawData) -> Values:
        """The targets [n, ...] as the task's loss takes them; -1 for rows read without labels."""

    def final_spellings(self, renamed: Collection[str]) -> Sequence[str]:
        """The labels as `split` writes them, already `renamed`, which must not fall to a "*" in `relabel`."""
        return "0", "1"

    @abstractmethod
    def describe(self) -> str: ...

    def matches(self, earlier: Target) -> bool:
        """Whether a model that was trained for `earlier` can go on with these targets."""
        return earlier.task == self.task


class NumericTarget(Target):
    """Each row has some numbers. The class methods are for use before the census."""

    in_cells: ClassVar[bool] = False  # the targets are text, and the numbers its length and its hash

    @classmethod
    def is_flag(cls, position: int) -> bool:
        """Whether this one of a table's `target_columns` holds yes or no, rather than numbers."""
        return False

    @classmethod
    def is_usable(cls, known: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which of a table's rows can be learnt from, given which target cells [n, k] are filled."""
        return np.asarray(known.all(axis=1))

    @classmethod
    @abstractmethod
    def read(cls, source: str, values: Values, spec: DataSpec) -> Labels:
        """From a table's `target_columns` [n, k], or from `y` as it is stored."""

    @classmethod
    @abstractmethod
    def sums(cls, values: Values, spec: DataSpec) -> list[int]:
        """One site's part of the census."""

    @classmethod
    @abstractmethod
    def concluded(cls, totals: Sequence[int], rows: int, spec: DataSpec) -> Self:
        """ValueError if no honest sites could have given these totals."""

    @classmethod
    def bands(cls, values: Values, spec: DataSpec) -> Bands:
        return Bands(("rows",), lambda own: np.zeros(len(own), np.intp))

    def of_rows(self, raw: RawData) -> Values:
        return raw.class_indices(()) if raw.target_values is None else self.encode(raw.target_values)

    @abstractmethod
    def encode(self, values: Values) -> Values: ...


def as_numbers(source: str, values: Values, columns: int | None, wanted: str) -> NDArray[np.float64]:
    """[n, columns], in which NaN may remain. `wanted` says what each row should hold."""
    values = values[:, None] if values.ndim == 1 else values
    if values.dtype.kind not in "biuf" or values.ndim != 2 or columns not in (None, values.shape[1]):
        found = f"{values.dtype} of shape {list(values.shape)}"
        raise unusable(source, f"y must hold {wanted} for each sample, but is {found}")
    return values.astype(np.float64)


def require(source: str, values: Values, sound: NDArray[np.bool_], wanted: str) -> None:
    """Refuse the first of `values` [n] that is not `sound`."""
    if len(wrong := np.flatnonzero(~sound | (np.abs(values) >= MAX_MAGNITUDE))):
        more = f", and {len(wrong) - 1:,} more are wrong" if len(wrong) > 1 else ""
        raise unusable(source, f"{wanted}, but row {wrong[0] + 1:,} has {values[wrong[0]]:g}{more}")


def unusable(source: str, problem: str) -> InputError:
    return InputError(f"{source}: {problem}.", public="its targets do not fit data.task")
