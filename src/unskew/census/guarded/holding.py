"""A site's rows in the agreed layout: its columns of numbers, and each row's class and categories."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from unskew.census import stages
from unskew.census.guarded.figures import Floats, People
from unskew.census.layout import InputLayout
from unskew.data.labels import usual_spellings
from unskew.data.names import class_key
from unskew.data.raw import RawData
from unskew.data.spec import DataSpec

if TYPE_CHECKING:
    from unskew.data.arrays import Arrays
    from unskew.data.tables.table import Table

CLASS = "class"  # in place of a column's number


class Named(NamedTuple):
    """The label, or a column of categories. `keys` are by `class_key`, and a gap has the code -1."""

    prefix: str
    keys: list[str]
    codes: NDArray[np.intp]
    spellings: dict[str, str]  # of the keys that this site would name

    @classmethod
    def of(cls, prefix: str, cells: list[str], codes: NDArray[Any], rows: dict[str, int]) -> Named:
        used = {code: class_key(cells[code]) for code in np.unique(codes).tolist()}
        keys, merged = sorted(set(used.values()) - {""}), np.full(len(cells), -1)
        places = {key: place for place, key in enumerate(keys)}
        merged[list(used)] = [places.get(key, -1) for key in used.values()]
        return cls(prefix, keys, merged[codes], usual_spellings(rows))

    @classmethod
    def label_of(cls, raw: RawData, spec: DataSpec) -> Named | None:
        if not (spec.has_classes and (labels := raw.targets)):
            return None
        return cls.of(CLASS, list(labels.names), labels.codes, labels.counts())

    def only(self, raw: RawData, keys: Collection[str]) -> RawData:
        """The rows that have one of these keys."""
        kept = np.isin(self.keys, list(keys))
        return raw if kept.all() else raw.take(kept[self.codes])

    def people(self, people: People) -> dict[str, int]:
        return dict(zip(self.keys, people.by(self.codes, len(self.keys)).tolist(), strict=True))

    def rows(self) -> dict[str, int]:
        return self.people(People(None))


def measured(layout: InputLayout, spec: DataSpec) -> list[str]:
    """The columns that have one number in each row. A regression's target comes last."""
    channels = range(layout.shape[0] if layout.scaled and len(layout.shape) == 1 else 0)
    target = [spec.label_column or layout.label or "y"] * (spec.task_name == "regression")
    return [*layout.numbers, *(f"x[:, {channel}]" for channel in channels), *target]


@dataclass(frozen=True, eq=False)
class SiteHolding:
    raw: RawData
    layout: InputLayout
    spec: DataSpec

    @classmethod
    def of(cls, raw: RawData, layout: InputLayout, spec: DataSpec) -> SiteHolding:
        return cls(stages.fitted(raw, layout, spec), layout, spec)

    @cached_property
    def people(self) -> People:
        return People.of(self.raw)

    @property
    def table(self) -> Table:
        return cast("Table", self.raw)

    def columns(self) -> Iterator[Floats]:
        """Those of `measured`, with NaN for a gap."""
        yield from (stages.numbers_of(self.table, name, self.layout) for name in self.layout.numbers)
        if self.layout.scaled and len(self.layout.shape) == 1:
            yield from (column.astype(np.float64) for column in cast("Arrays", self.raw).x.T)
        if self.spec.task_name == "regression":
            yield stages.targets_of(self.raw, self.spec)[:, 0]

    @cached_property
    def label(self) -> Named | None:
        return Named.label_of(self.raw, self.spec)

    @cached_property
    def categories(self) -> list[Named]:
        return [self._named(str(index), name) for index, name in enumerate(self.layout.categories)]

    @property
    def undeclared(self) -> list[Named]:
        """All that has names which the job does not give."""
        return [self.label, *self.categories] if self.label and not self.spec.classes else self.categories

    def _named(self, prefix: str, name: str) -> Named:
        table = self.table
        cells, codes = table.stored.coded(table.find(name) or name)
        rows: Counter[str] = table.value_counts(name)
        return Named.of(prefix, cells, codes[table.rows], {v: rows[v] for v in table.shareable(name)})
