"""The file formats that hold tables, told apart by their first bytes."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from unskew.base.text import listed, printable
from unskew.data.names import name_key, nearest_name
from unskew.data.spec import DataSpec
from unskew.data.tables.delimited import Grid, check_width, read_delimited
from unskew.data.tables.header import HEAD, find_header
from unskew.data.tables.table import Table
from unskew.data.tables.tidying import table_from
from unskew.errors import InputError

if TYPE_CHECKING:
    from fastexcel import ExcelReader

_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(path: Path, spec: DataSpec, *, labelled: bool) -> Table:
    return table_from(read_grid(path, spec, labelled=labelled), spec, str(path), labelled=labelled)


def read_grid(path: Path, spec: DataSpec, *, labelled: bool) -> Grid:
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or path.suffix == ".parquet"):
            return grid_of(pl.read_parquet(data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, EOFError, zlib.error) as error:
        raise _damaged(str(path), error) from error
    if data.startswith(_WORKBOOK):
        return _read_workbook(data, spec, str(path), labelled)
    if path.suffix.lower() in (".json", ".jsonl", ".xml", ".html", ".pdf"):
        raise InputError(
            f"{path}: {path.suffix} files are not read. Save the table as CSV, xlsx or Parquet.",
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


def _read_workbook(data: bytes, spec: DataSpec, source: str, labelled: bool) -> Grid:
    import fastexcel

    try:
        book = fastexcel.read_excel(data)
        sheet = _sheet(book, spec, source)
        text = _cells(book, sheet)
        check_width(text.width, source)
        head = text.head(HEAD).fill_null("").rows()
        names, start = find_header(head, spec, source, labelled=labelled)
        exact = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="float").to_polars()
    except fastexcel.FastExcelError as error:
        raise _damaged(source, error) from error
    cells = pl.DataFrame([_unrounded(*pair) for pair in zip(text, exact, strict=True)][: len(names)])
    return Grid(cells[start:], names, np.arange(start, text.height) + 1)


def _cells(book: ExcelReader, sheet: str, rows: int | None = None) -> pl.DataFrame:
    return book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=rows, dtypes="string").to_polars()


def _unrounded(text: pl.Series, exact: pl.Series) -> pl.Series:
    """fastexcel's text for a number has only nine decimals."""
    rounded = (text.cast(pl.Float64, strict=False) != exact).fill_null(False)
    return exact.cast(pl.String).zip_with(rounded, text)


def _sheet(book: ExcelReader, spec: DataSpec, source: str) -> str:
    sheets = book.sheet_names
    if spec.sheet:
        if named := [sheet for sheet in sheets if name_key(sheet) == name_key(spec.sheet)]:
            return named[0]
        raise InputError(
            f"{source} has no sheet {spec.sheet!r}; {nearest_name(spec.sheet, list(sheets))}",
            public="its workbook lacks data.sheet",
        )
    if len(sheets) == 1:
        return sheets[0]
    heads = {sheet: _cells(book, sheet, HEAD).fill_null("") for sheet in sheets}
    tables = [sheet for sheet, head in heads.items() if min(head.shape) > 1]
    label = name_key(spec.label or "")
    with_label = [
        s for s in tables if label and any(label in map(name_key, row) for row in heads[s].rows()[:20])
    ]
    candidates = with_label or tables or sheets[:1]
    if len(candidates) > 1:
        raise InputError(
            f"{source} has tables on several sheets: {listed(candidates)}. Choose one with data.sheet.",
            public="its workbook has several sheets",
        )
    return candidates[0]


def _damaged(source: str, error: BaseException) -> InputError:
    cause = printable(str(error).partition("\n")[0])
    return InputError(
        f"{source} is damaged, locked with a password, or not a table: {cause}",
        public="its data file can't be read",
    )
