"""Columns that come with a type, from Parquet, a database or a data frame. All but numbers become text."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.data.tables.cells import unambiguous
from unskew.data.tables.formats.delimited import Grid
from unskew.data.tables.times.durations import in_days


def grid_of(frame: pl.DataFrame) -> Grid:
    cells = pl.DataFrame([plain(column).alias(str(index)) for index, column in enumerate(frame)])
    return Grid(cells, frame.columns, np.arange(1, frame.height + 1), usual_mark=".")


def plain(column: pl.Series) -> pl.Series:
    if column.dtype.is_numeric():
        return column
    if column.dtype == pl.Duration:
        return in_days(column.dt.total_milliseconds() / 1000)
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary):
        cells = [None if cell is None else str(cell) for cell in column.to_list()]
        return pl.Series(column.name, cells, dtype=pl.String)
    return column.cast(pl.String)


def cells_of(values: Sequence[Any] | NDArray[Any]) -> pl.Series:
    """From Python's own values, which may be of several types."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iufm":
        return plain(pl.Series(values.astype("m8[ms]") if values.dtype.kind == "m" else values))
    types = set(map(type, values)) - {type(None)}
    if types == {int} and all(abs(cell) < 2**63 for cell in values if cell):
        return pl.Series(values, dtype=pl.Int64)
    if float in types and types <= {int, float}:
        return pl.Series(values, dtype=pl.Float64, strict=False).fill_nan(None)
    if types in ({bool}, {datetime.timedelta}):
        return plain(pl.Series(values))
    text = pl.Series([None if cell is None else str(cell) for cell in values], dtype=pl.String)
    if types <= {str}:
        return text
    written = pl.Series([isinstance(cell, str) for cell in values], dtype=pl.Boolean)
    return text.zip_with(written, unambiguous(text))
