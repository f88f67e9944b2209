"""All of one file's columns, shared by every Table that holds some of its rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.files import replacing
from unskew.data.names import name_key, tidy_value
from unskew.data.tables.cells import Convention, Values
from unskew.data.tables.history import History
from unskew.data.tables.units import NUMERAL

_FORMULA = r"^\s*([=@]|[+-].*[^\d.eE+-])"


class Coded(NamedTuple):
    """Row i's tidied cell is `spellings[codes[i]]`. The first spelling is empty, and stands for a gap."""

    spellings: list[str]
    codes: NDArray[np.uint32]

    @classmethod
    def of(cls, cells: pl.Series, gaps: NDArray[np.bool_] | None = None) -> Coded:
        cells = cells.cast(pl.String).fill_null("")
        distinct = ["", *(cell for cell in cells.unique().to_list() if cell)]
        codes = cells.cast(pl.Enum(distinct)).to_physical().to_numpy().astype(np.uint32)
        if gaps is not None:
            codes[gaps] = 0
        return cls([tidy_value(cell) for cell in distinct], codes)

    def counts(self) -> Counter[str]:
        """Rows for each spelling, gaps left out."""
        rows = np.bincount(self.codes)
        counts: Counter[str] = Counter()
        for code in np.flatnonzero(rows).tolist():
            counts[self.spellings[code]] += int(rows[code])
        del counts[""]
        return counts

    def mapped(self, number_for: Callable[[str], float], dtype: type) -> NDArray[Any]:
        """Each row's number, asking once for each spelling in use."""
        used = np.flatnonzero(np.bincount(self.codes))
        numbers: NDArray[Any] = np.zeros(len(self.spellings), dtype)
        numbers[used] = np.array([number_for(self.spellings[code]) for code in used.tolist()], dtype)
        return numbers[self.codes]


@dataclass(frozen=True, eq=False)
class Columns:
    """`text` has the cells as written, and `values` the features as `cells` parses them, and dates' parts.

    `lines` numbers the rows as the file does, in units of `unit`. `warned` has what was said of them.
    """

    text: pl.DataFrame
    values: dict[str, Values]
    lines: NDArray[Any]
    unit: str
    conventions: dict[str, Convention]
    warned: set[str] = field(default_factory=set)
    history: History = field(default_factory=History)
    _coded: dict[str, Coded] = field(default_factory=dict)

    @cached_property
    def by_key(self) -> dict[str, str]:
        return {name_key(name): name for name in self.text.columns}

    def coded(self, name: str) -> Coded:
        """Made once, so that a simulation's many small sites need nothing but numpy."""
        if name not in self._coded:
            gaps = np.isnan(self.values[name]) if name in self.values else None
            self._coded[name] = Coded.of(self.text[name], gaps)
        return self._coded[name]

    def take(self, rows: NDArray[np.intp] | slice) -> Columns:
        values = {name: column[rows] for name, column in self.values.items()}
        return Columns(
            self.text[rows],
            values,
            self.lines[rows],
            self.unit,
            self.conventions,
            history=self.history.take(rows),
        )

    @staticmethod
    def concat(parts: Sequence[Columns]) -> Columns:
        """Keeps the columns that all parts have, under the first's spelling."""
        shared = {key: name for key, name in parts[0].by_key.items() if all(key in p.by_key for p in parts)}
        texts = [pl.DataFrame({name: p.text[p.by_key[key]] for key, name in shared.items()}) for p in parts]
        values = {
            name: np.concatenate([part.values[part.by_key[key]] for part in parts])
            for key, name in shared.items()
            if all(part.by_key[key] in part.values for part in parts)
        }
        derived = [name for name in parts[0].values if name not in parts[0].text.columns]
        values |= {
            name: np.concatenate([part.values[name] for part in parts])
            for name in derived
            if all(name in part.values for part in parts)
        }
        lines = np.concatenate([part.lines for part in parts])
        text, history = pl.concat(texts, how="vertical_relaxed"), History.concat([p.history for p in parts])
        return Columns(text, values, lines, parts[0].unit, {}, history=history)

    def as_given(self, derived: Collection[str]) -> Columns:
        """As they were before the job derived these columns, named by `name_key`."""
        if self.history.given is None:
            return self
        values = {name: column for name, column in self.values.items() if name_key(name) not in derived}
        return replace(self, text=self.history.given, values=values, _coded={})

    def write_csv(self, path: Path, replaced: dict[str, pl.Series]) -> None:
        """An apostrophe keeps a spreadsheet from running a cell as a formula; `names.tidy` takes it off."""
        columns = {
            f"'{name}" if name[0] in "=@+-" else name: replaced[name]
            if name in replaced
            else self._plain(name)
            for name in self.text.columns
        }
        with replacing(path) as scratch:
            pl.DataFrame(columns).select(pl.all().str.replace(_FORMULA, "'${1}")).write_csv(scratch)

    def _plain(self, name: str) -> pl.Series:
        """With numbers such as 1.234,5 rewritten, so that any few rows are unambiguous."""
        cells = self.text[name].cast(pl.String)
        if name not in self.values:
            return cells
        values, as_written = self.values[name], cells.cast(pl.Float64, strict=False).to_numpy()
        rows = np.flatnonzero(np.isfinite(values) & (as_written != values))
        if not len(rows):
            return cells
        numbers = pl.Series(values[rows]).cast(pl.String)
        if (found := self.conventions.get(name)) and (found.units or found.limits):
            old, digits = pl.col("old"), pl.col("new").str.strip_prefix("-")
            apart = old.str.replace(r" (10[\^*³⁶⁹])", " x${1}")  # or 10^9/L would count as the numeral's
            dressed = (
                pl.when(old.str.contains("[.,]")).then(apart.str.replace(NUMERAL, digits)).otherwise(old)
            )
            numbers = pl.DataFrame({"old": cells.gather(rows), "new": numbers}).select(dressed).to_series()
        return cells.clone().scatter(rows, numbers)
