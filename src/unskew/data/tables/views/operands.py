"""A table's cells as an expression needs them: as numbers, dates, text or truth values.

A date is a number of days, counted as spreadsheets do. So two dates differ by days, and `data.dates` can
read a derived one.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
import polars as pl

from unskew.base.text import listed, printable
from unskew.data.expressions import Kind
from unskew.data.names import class_key, name_key, tidy
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, Values, plain_values
from unskew.data.tables.conventions import parse_among
from unskew.data.tables.date_parts import DAY
from unskew.data.tables.dates import SPREADSHEET_EPOCH, holds_dates, read_dates
from unskew.data.tables.history import Cells
from unskew.data.tables.outcomes.flags import FLAGS
from unskew.data.tables.roles import few_strays, is_date_name, missing_codes
from unskew.data.tables.times.durations import durations_in_days
from unskew.errors import InputError

_AS_READ = {"missing", "decimal", "date_order", "time_zone", "first_year"}


class Operands:
    """Under `privacy.epsilon` each cell is read by itself, and one that is unreadable is a gap."""

    def __init__(self, cells: Cells, spec: DataSpec, key: str, text: str) -> None:
        self._told = set(map(name_key, spec.numeric))
        self._named = re.findall(r"-?[\d.]+", " ".join([text, *spec.expressions.values()]))
        self._cells, self._key, self._dates = cells, key, set(map(name_key, spec.dates))
        # What a model has learnt of a column is of the derived one, and not of the cells that it came from.
        self._spec = DataSpec().model_copy(update=spec.model_dump(include=_AS_READ))
        self._spec = self._spec.read_row_by_row() if spec.row_by_row else self._spec
        self._read: dict[tuple[str, Kind], pl.Series] = {}

    def __len__(self) -> int:
        return self._cells.text.height

    def column(self, name: str, kind: Kind) -> pl.Series:
        if (name, kind) not in self._read:
            cells = self._cells.column(name, self._key)
            self._read[name, kind] = self._text(cells) if kind == "text" else self._parsed(cells, kind)
        return self._read[name, kind]

    def has_gap(self, name: str) -> pl.Series:
        """In any way in which it has been read."""
        gaps = (values.is_null() for (own, _), values in self._read.items() if own == name)
        return pl.select(pl.any_horizontal(gaps)).to_series()

    def converted(self, values: pl.Series, kind: Kind) -> pl.Series:
        """What an operation gave, for one that takes `kind`."""
        if kind == "text":
            return as_text(values)
        if values.dtype == pl.String:
            return self._parsed(values, kind)
        return values.cast(pl.Float64) != 0 if kind == "truth" else values.cast(pl.Float64)

    def _text(self, cells: pl.Series) -> pl.Series:
        gaps = GAPS | set(map(class_key, self._spec.missing_in(cells.name)))
        return mapped(as_text(cells), lambda cell: None if class_key(cell) in gaps else tidy(cell))

    def _parsed(self, cells: pl.Series, kind: Kind) -> pl.Series:
        if cells.dtype == pl.Float32:  # or 0.1 would be above 0.1
            cells = cells.cast(pl.String).cast(pl.Float64)
        is_date = kind == "date" or name_key(cells.name) in self._dates
        values = self._days(cells) if is_date else self._numbers(cells)
        words = np.isinf(values)
        if not (self._spec.row_by_row or few_strays(int(words.sum()), int(np.isfinite(values).sum()))):
            row = int(words.argmax())
            raise InputError(
                f"{self._cells.where(row)}: {self._key} needs {'dates' if is_date else 'numbers'} in "
                f"{printable(cells.name)!r}, which has "
                f"{listed(as_text(cells.filter(words)).unique().sort(), 3)}. Compare it with text in 'single "
                "quotes', or list such values in data.missing.",
                public=f"it has text where {self._key} needs numbers",
            )
        numbers = pl.Series(np.where(words, np.nan, values), nan_to_null=True)
        return numbers != 0 if kind == "truth" else numbers

    def _numbers(self, cells: pl.Series) -> Values:
        """Yes and no are 1 and 0, and dates are days."""
        spec, table = self._spec, self._cells
        if spec.row_by_row:
            values = plain_values(cells, spec)
            if (words := np.isinf(values)).any():
                values = np.where(words, self._days(as_text(cells)), values)
        else:
            cells = durations_in_days(cells, expected=False) if cells.dtype == pl.String else cells
            values = parse_among(cells, table.text, spec, table.where, table.usual_mark)[0]
            large = np.nanmin(values, initial=np.inf) > 10_000
            if large and holds_dates(cells, spec, numbers=is_date_name(cells.name)):
                return self._days(cells)
            self._refuse_codes(cells.name, values)
        if np.isinf(values).any():
            flags = mapped(as_text(cells), class_key).replace_strict(FLAGS, default=np.inf).to_numpy()
            values = np.where(np.isinf(values), flags, values)
        return values

    def _refuse_codes(self, name: str, values: Values) -> None:
        """Arithmetic would hide a 999 for good. An expression that names it is taken to deal with it."""
        codes = [f"{code:.15g}" for code in missing_codes(values) if abs(code) > 9]
        if name_key(name) not in self._told and (
            codes := [code for code in codes if code not in self._named]
        ):
            raise InputError(
                f"{self._cells.source}: {self._key} reads {printable(name)!r}, which has {listed(codes)} far "
                "from its other values. If that means unknown, list it in data.missing. If it is real, list "
                "the column in data.numeric.",
                public=f"{self._key} reads what seems to be a code for unknown; see data.missing",
            )

    def _days(self, cells: pl.Series) -> Values:
        moments = read_dates([cells], self._spec, self._cells.where)[cells.name].moments
        return moments / DAY + SPREADSHEET_EPOCH


def as_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Boolean:
        values = values.cast(pl.Int8)
    text = values.cast(pl.String)
    return text.str.strip_suffix(".0") if values.dtype.is_float() else text


def as_moments(days: pl.Series) -> pl.Series:
    seconds = ((days - SPREADSHEET_EPOCH) * DAY).round()
    seconds = seconds.set((seconds.abs() > 1e11).fill_null(False), None)
    return (seconds.cast(pl.Int64, strict=False) * 1000).cast(pl.Datetime("ms"))


def mapped(text: pl.Series, function: Callable[[str], str | None]) -> pl.Series:
    """Called once for each distinct cell."""
    distinct = text.drop_nulls().unique()
    return text.replace(distinct, pl.Series([function(cell) for cell in distinct], dtype=pl.String))
