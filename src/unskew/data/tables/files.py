"""The file formats that hold tables, told apart by their first bytes."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

import numpy as np
import polars as pl
from fastexcel import FastExcelError

from unskew.base.text import printable
from unskew.data.spec import DataSpec
from unskew.data.tables.delimited import Grid, read_delimited
from unskew.data.tables.rules import rules_of
from unskew.data.tables.table import Table
from unskew.data.tables.tidying import table_from
from unskew.data.tables.workbook import read_workbook
from unskew.errors import InputError

_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?P<array>\[\s*)?\{\s*"')
_DAMAGE = (pl.exceptions.PolarsError, pl.exceptions.PanicException, FastExcelError, EOFError, zlib.error)


def read_table(path: Path, spec: DataSpec, *, labelled: bool) -> Table:
    return table_from(read_grid(path, spec, labelled=labelled), spec, str(path), labelled=labelled)


def read_grid(path: Path, spec: DataSpec, *, labelled: bool) -> Grid:
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or path.suffix == ".parquet"):
            return grid_of(pl.read_parquet(data))
        if data.startswith(_WORKBOOK):
            return read_workbook(data, spec, str(path), labelled=labelled, as_shown=rules_of(spec).as_shown)
        if start := _JSON.match(data):
            read = pl.read_json if start["array"] else pl.read_ndjson
            return grid_of(read(io.BytesIO(data.removeprefix(codecs.BOM_UTF8)), infer_schema_length=None))
    except _DAMAGE as error:
        raise _damaged(str(path), error) from error
    if path.suffix.lower() in (".json", ".jsonl", ".xml", ".html", ".pdf"):
        raise InputError(
            f"{path} is not a table. Save it as CSV, xlsx, Parquet, or JSON with an object for each row.",
            public="its data file is of no known format",
        )
    return read_delimited(data, spec, str(path), labelled=labelled)


def grid_of(frame: pl.DataFrame) -> Grid:
    """From typed columns. Numbers stay numbers, and all else becomes text."""
    cells = pl.DataFrame([_plain(column).alias(str(index)) for index, column in enumerate(frame)])
    return Grid(cells, frame.columns, np.arange(1, frame.height + 1), usual_mark=".")


def _plain(column: pl.Series) -> pl.Series:
    if column.dtype.is_numeric():
        return column
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        return pl.Series([None if cell is None else str(cell) for cell in column.to_list()], dtype=pl.String)
    return column.cast(pl.String)


def _damaged(source: str, error: BaseException) -> InputError:
    cause = printable(str(error).partition("\n")[0])
    return InputError(
        f"{source} is damaged, locked with a password, or not a table: {cause}",
        public="its data file can't be read",
    )
