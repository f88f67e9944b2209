"""Spreadsheets' own formats: xlsx, xls, xlsb and ods."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from typing import TYPE_CHECKING
from xml.etree import ElementTree

import numpy as np
import polars as pl

from unskew.base.text import listed
from unskew.data.names import name_key, nearest_name
from unskew.data.schema import trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import EITHER, Unsettled, unambiguous
from unskew.data.tables.formats.delimited import Grid, check_width
from unskew.data.tables.header import HEAD, find_header
from unskew.errors import InputError

if TYPE_CHECKING:
    from fastexcel import ExcelReader

_BUILT_IN_PERCENT = {"9", "10"}
_STYLED_NUMBER = re.compile(
    rb'<c(?P<place> r="\w+")? s="(?P<style>\d+)"(?: t="n")?>'
    rb"(?:<f[^<]*(?:</f>)?)?<v>(?P<value>-?\d+\.?\d*(?:[eE][-+]?\d+)?)</v>"
)


def read_workbook(data: bytes, spec: DataSpec, source: str, *, labelled: bool, as_shown: bool) -> Grid:
    """With `as_shown`, 0.9 shown as 90% is 90%, and the number 2.412 can't be taken for 2,412."""
    import fastexcel

    book = fastexcel.read_excel(_with_percent_signs(data) if as_shown else data)
    sheet = _sheet(book, spec, source)
    text = _cells(book, sheet)
    check_width(text.width, source)
    names, start = find_header(text.head(HEAD).fill_null("").rows(), spec, source, labelled=labelled)
    exact = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="float").to_polars()
    columns = [_unrounded(*pair) for pair in zip(text, exact, strict=True)]
    if as_shown and any(column.str.contains(EITHER).any() for column in columns):
        # Only a cell that holds a number has a truth value; text such as "2.412" has none.
        typed = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="boolean").to_polars()
        columns = [unambiguous(c).zip_with(t.is_not_null(), c) for c, t in zip(columns, typed, strict=True)]
    return Grid(pl.DataFrame(columns[: len(names)])[start:], names, np.arange(start, text.height) + 1)


def _with_percent_signs(data: bytes) -> bytes:
    """An xlsx file whose cells in a percent format are text, since fastexcel tells nothing of formats."""

    def shown(cell: re.Match[bytes]) -> bytes:
        if int(cell["style"]) not in styles:
            return cell[0]
        number = re.sub(EITHER, r"\g<0>0", f"{100 * float(cell['value']):.15g}")
        return b'<c%s t="str"><v>%s%%</v>' % (cell["place"] or b"", number.encode())

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as book:
            if not (styles := _percent_styles(ElementTree.fromstring(book.read("xl/styles.xml")))):
                return data
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as copy:
                for name in book.namelist():
                    part = book.read(name)
                    copy.writestr(name, _STYLED_NUMBER.sub(shown, part) if "worksheets/" in name else part)
    except (zipfile.BadZipFile, KeyError, ElementTree.ParseError, zlib.error, RuntimeError):
        return data  # another format, or damage that fastexcel will name
    return buffer.getvalue()


def _percent_styles(styles: ElementTree.Element) -> set[int]:
    formats = _BUILT_IN_PERCENT | {
        own.get("numFmtId")
        for own in styles.iterfind("{*}numFmts/*")
        if "%" in re.sub(r'"[^"]*"|[\\_*].', "", own.get("formatCode", ""))  # a quoted % scales nothing
    }
    return {
        at for at, style in enumerate(styles.iterfind("{*}cellXfs/*")) if style.get("numFmtId") in formats
    }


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
    label = name_key(spec.label_column or "")
    with_label = [
        s for s in tables if label and any(label in map(name_key, row) for row in heads[s].rows()[:20])
    ]
    trained = set(trained_columns(spec))
    fitting = [
        s for s in tables if trained and any(trained <= set(map(name_key, r)) for r in heads[s].rows())
    ]
    candidates = fitting or with_label or tables or sheets[:1]
    if len(candidates) > 1:
        raise Unsettled(
            f"{source} has tables on several sheets: {listed(candidates)}. Choose one with data.sheet.",
            public="its workbook has several sheets",
            guess={"sheet": candidates[0]},
            why=f"the others are {listed(candidates[1:])}",
        )
    return candidates[0]
