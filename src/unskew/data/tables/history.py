"""A table's cells on their way from the source, and what has become of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import printable
from unskew.data.names import name_key, nearest_name
from unskew.errors import InputError

OUTSIDE = "outside the cohort"  # a reason in `History.dropped`


@dataclass(frozen=True, eq=False)
class History:
    """What became of a table's rows, with an entry for each that is left.

    `given` has the cells before the job derived any, if it did. `branches` says, by name, which rows take
    each branch of its expressions. `dropped` counts, by reason, the rows that were left out just before
    each row, so that any division of the rows among sites adds up to the whole. `former` has the source's
    names for the columns that the site renamed. With `is_outside` no row is in the job's cohort, and all
    are kept only to show the columns.
    """

    given: pl.DataFrame | None = None
    branches: dict[str, NDArray[np.bool_]] = field(default_factory=dict)
    dropped: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    former: dict[str, str] = field(default_factory=dict)
    unlabelled: pl.DataFrame | None = None  # the cells, as given, of all rows that lack the outcome
    is_outside: bool = False

    def take(self, rows: NDArray[np.intp] | slice) -> History:
        return replace(
            self,
            given=None if self.given is None else self.given[rows],
            branches={name: taken[rows] for name, taken in self.branches.items()},
            dropped={reason: counts[rows] for reason, counts in self.dropped.items()},
        )

    @staticmethod
    def concat(parts: Sequence[History]) -> History:
        """Pooled rows need only their cells, to be saved."""
        frames = [part.given for part in parts if part.given is not None]
        if len(frames) < len(parts):
            return History()
        spelt = {name_key(name): name for name in frames[0].columns}
        frames = [frame.rename(lambda name: spelt.get(name_key(name), name)) for frame in frames]
        return History(pl.concat(frames, how="diagonal_relaxed"))


@dataclass(frozen=True, eq=False)
class Cells:
    """`lines` numbers the rows as the source does, in `unit`s. `usual_mark` settles what 1,234 is."""

    text: pl.DataFrame
    lines: NDArray[Any]
    source: str
    unit: str
    usual_mark: str | None
    history: History = field(default_factory=History)

    def where(self, row: int) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}"

    def find(self, name: str) -> str | None:
        """This table's spelling of a column's name."""
        return next((own for own in self.text.columns if name_key(own) == name_key(name)), None)

    def column(self, name: str, key: str) -> pl.Series:
        """The column that `key` names."""
        if own := self.find(name):
            return self.text[own]
        names = self.text.columns
        remedy = nearest_name(name, names)
        if names[0] == "column 1":
            remedy = f"it has no header, so set data.columns, or use 'column 1' to {names[-1]!r}."
        raise InputError(
            f"{key} names {printable(name)!r}, but {self.source} has no such column; {remedy}",
            public=f"it lacks a column named in {key}",
        )

    def with_column(self, name: str, cells: pl.Series) -> Cells:
        return replace(self, text=self.text.with_columns(cells.alias(self.find(name) or name)))

    def without(self, rows: NDArray[Any], reason: str | None = None) -> Cells:
        """Rows that are left out for a `reason` are counted."""
        if not len(rows):
            return self
        is_kept = np.ones(len(self.lines), bool)
        is_kept[rows] = False
        kept, dropped = np.flatnonzero(is_kept), dict(self.history.dropped)
        if reason:
            dropped[reason] = dropped.get(reason, 0) + (~is_kept).astype(np.int64)
        heirs = np.searchsorted(kept, np.arange(len(is_kept))).clip(max=max(len(kept) - 1, 0))
        dropped = {why: np.bincount(heirs, each).astype(np.int64) for why, each in dropped.items()}
        history = replace(self.history.take(kept), dropped=dropped)
        return replace(self, text=self.text.filter(is_kept), lines=self.lines[kept], history=history)
