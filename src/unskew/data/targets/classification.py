"""The target of a classification: one of some classes for each row."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal

from unskew.base.text import listed
from unskew.data.names import class_key
from unskew.data.targets.target import Target, Values

if TYPE_CHECKING:
    from unskew.data.raw import RawData


class Classes(Target):
    """The census finds them as it does a column's categories. With no census, there are no `counts`."""

    task: Literal["classification"] = "classification"
    classes: tuple[str, ...]
    counts: tuple[int, ...] | None = None

    wants_logits = True

    @property
    def title(self) -> str:
        return f"{len(self.classes):,} classes"

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes

    @property
    def takes_threshold(self) -> bool:
        return len(self.classes) == 2

    def suits(self, classes: Sequence[str]) -> bool:
        return len(classes) >= 2 and classes == self.classes

    def of_rows(self, raw: RawData) -> Values:
        return raw.class_indices(self.classes)

    def final_spellings(self, renamed: Collection[str]) -> list[str]:
        """A class named by a number stays out: it could as well be one of the raw codes."""
        keys = set(map(class_key, renamed))
        return [name for name in self.classes if class_key(name) not in keys and any(map(str.isalpha, name))]

    def describe(self) -> str:
        return f"one of {listed(self.classes, 40)}"
