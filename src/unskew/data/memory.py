"""Rows that a Python caller already holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from unskew.data.arrays import from_arrays
from unskew.data.raw import RawData
from unskew.data.spec import DataSpec
from unskew.errors import InputError

if TYPE_CHECKING:
    import polars as pl

_NAME = "the data"


def from_memory(data: Any, spec: DataSpec, *, labelled: bool = False) -> RawData:
    """Take a DataFrame (polars or pandas), a dict of columns, one dict or a list of them for rows, a list of
    image paths or, with `data.text`, of texts, or an array or tensor whose first axis counts the samples.

    A table's labels are in its label column, if `labelled`. An array has none, unless `data.columns` names
    its columns, which makes it a table.
    """
    if hasattr(data, "detach"):
        data = data.detach().cpu()
    if spec.text and not (isinstance(data, Mapping) or hasattr(data, "columns")):
        data = [row if isinstance(row, Mapping) else {spec.text: row} for row in data]
    are_paths = isinstance(data, Sequence) and data and all(isinstance(item, str | Path) for item in data)
    if are_paths and spec.files:
        data = {spec.files[0]: list(map(str, data))}
    elif are_paths:
        from unskew.data.images import image_files

        return image_files(_NAME, [Path(item) for item in data], None, spec)
    try:
        columns = _columns(data, spec, labelled)
        if columns is None:
            return from_arrays(_NAME, data, None, spec)
        return table_of(_frame(columns), spec, _NAME, labelled=labelled)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The data is neither a table nor an array of samples of one shape: {error}"
        ) from error


def _columns(data: Any, spec: DataSpec, labelled: bool) -> Mapping[Any, Any] | None:
    if hasattr(data, "columns"):
        if len(set(data.columns)) < len(data.columns):
            raise ValueError("two of its columns have one name")
        return {name: data[name] for name in data.columns}
    if isinstance(data, Mapping):
        return data if all(np.ndim(cells) for cells in data.values()) else _columns([data], spec, labelled)
    if isinstance(data, Sequence) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        return {name: [row.get(name) for row in data] for name in names}
    if spec.columns and np.ndim(data) == 2:
        from unskew.data.tables.header import given_names

        cells = np.asarray(data, dtype=None if hasattr(data, "dtype") else object)
        return dict(zip(given_names(cells.shape[1:], spec, _NAME, labelled), cells.T, strict=True))
    return None


def frame_of(data: Any, name: str) -> pl.DataFrame:
    """From a data frame of any library, a dict of columns, or a list of rows as dicts."""
    try:
        if (columns := _columns(data, DataSpec(), labelled=True)) is None:
            raise TypeError(f"it is of type {type(data).__name__}")
        return _frame(columns)
    except (TypeError, ValueError) as error:
        raise InputError(f"Give a pandas or polars data frame for {name}: {error}.") from error


def table_of(frame: pl.DataFrame, spec: DataSpec, name: str, *, labelled: bool) -> RawData:
    from unskew.data.tables.formats.typed import grid_of
    from unskew.data.tables.tidying import cells_from, table_from

    table = table_from(cells_from(grid_of(frame), spec, name, labelled=labelled), spec, labelled=labelled)
    if not spec.files:
        return table
    from unskew.data.scans.rows import with_files

    return with_files(table, Path())


def _frame(columns: Mapping[Any, Any]) -> pl.DataFrame:
    import polars as pl

    from unskew.data.tables.formats.typed import cells_of

    def series(cells: Any) -> pl.Series:
        if isinstance(cells, pl.Series):
            return cells
        is_plain = hasattr(cells, "dtype") and np.asarray(cells).dtype.kind in "iufm"
        return cells_of(np.asarray(cells) if is_plain else list(cells))

    if len({len(cells) for cells in columns.values()}) != 1:
        raise ValueError("it has no columns, or they differ in length")
    return pl.DataFrame({str(name): series(cells) for name, cells in columns.items()})
