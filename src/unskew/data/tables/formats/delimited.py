"""Delimited text, as people and spreadsheets save it."""

from __future__ import annotations

import codecs
import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import listed, printable
from unskew.data.limits import MAX_COLUMNS
from unskew.data.names import name_key
from unskew.data.schema import trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.formats.encodings import as_utf8
from unskew.data.tables.header import HEAD, find_header
from unskew.errors import InputError

log = logging.getLogger(__name__)

_SEPARATORS = "\t;|, "  # a tie goes to the one least likely to be part of a cell


class Grid(NamedTuple):
    """A file's cells, under `names` that may be empty or repeat. `lines` numbers the rows in `unit`s.

    `loose` lists the lines that have no separator, though the table has several columns.
    """

    cells: pl.DataFrame
    names: list[str]
    lines: NDArray[Any]
    unit: str = "row"
    usual_mark: str | None = None
    loose: Sequence[int] = ()


def read_delimited(data: bytes, spec: DataSpec, source: str, *, labelled: bool) -> Grid:
    data = as_utf8(data, spec, source).removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a").replace(b"\0", b"")
    if b"\n" not in data[:1_000_000]:
        data = data.replace(b"\r", b"\n")
    sample = [line.decode() for line in islice(io.BytesIO(data), 2 * HEAD)]
    known = set(trained_columns(spec))
    separator, head = _head(data, _separators(sample, {name_key(spec.text)} if spec.text else known), source)
    check_width(max((len(row) for _, row in head), default=0), source)
    names, start = find_header([row for _, row in head], spec, source, labelled=labelled)
    if start == len(head):
        raise InputError(f"{source} has a header but no rows.", public="its data has no rows")
    first_line = head[start][0]
    padded_quotes = any(f'{separator} "' in line or f'" {separator}' in line for line in sample)
    if known and len(names) > 1:
        data = data.rstrip(b"\r\n")  # blank lines at the end needn't cost it the fast way
    is_plain = separator != " " and not padded_quotes
    cells = _regular(data, separator, first_line, len(names), blank_lines=not known) if is_plain else None
    if cells is None:
        grid = _irregular(
            islice(_records(data, separator, source), start, None), names, source, separator, spec.detect
        )
    else:
        grid = Grid(cells, names, np.arange(first_line, first_line + cells.height))
    return grid._replace(unit="line", usual_mark="." if separator == "," else None)


def check_width(columns: int, source: str) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.",
            public="it has too many columns",
        )


def _separators(lines: list[str], known: set[str]) -> list[str]:
    """First the one that gives the most lines the same number of cells, then those that are nearly as good.

    Where a trained model's `known` columns are named, the header decides, since the rows may be few.
    """
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):
        return [stated[1]]
    lines = [line.strip(" \r\n")[:100_000] for line in lines if line.strip()]

    def evenness(separator: str) -> float:
        try:
            widths = [len(row) for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)]
        except csv.Error:
            return 0
        usual = max(Counter(width for width in widths if width > 1).values(), default=0)
        share = (usual + sum(width > 1 for width in widths) * 3) / (4 * len(widths) or 1)
        return share / 2 if separator == " " else share

    def names_all(line: str, separator: str) -> bool:
        return known <= {name_key(cell.strip(' "')) for cell in line.split(separator)}

    if len(known) == 1 and any(names_all(line, "\n") for line in lines[:1]):
        return ["\t"]  # one column, whose cells may hold commas and spaces
    naming = [each for each in _SEPARATORS if len(known) > 1 and any(names_all(x, each) for x in lines[:20])]
    shares = {each: evenness(each) for each in naming or _SEPARATORS}
    ranked = sorted(shares, key=shares.__getitem__, reverse=True)
    return [each for each in ranked if shares[each] > max(0.2, 0.9 * shares[ranked[0]])] or naming or [","]


def _head(data: bytes, separators: list[str], source: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """The first records. A separator is passed over if it leaves a quote open, as one inside a cell does."""
    for separator in separators[:-1]:
        with suppress(InputError):
            return separator, list(islice(_records(data, separator, source), HEAD))
    return separators[-1], list(islice(_records(data, separators[-1], source), HEAD))


def _records(data: bytes, separator: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line it starts on."""
    read: list[str] = []

    def lines() -> Iterator[str]:
        for line in io.TextIOWrapper(io.BytesIO(data), "utf-8"):
            read.append(line.strip() + "\n" if separator == " " else line)
            yield read[-1]

    number = 1
    try:
        for row in csv.reader(lines(), delimiter=separator, skipinitialspace=True):
            if len(read) > 1:  # a quote left open would swallow the lines after it
                list(csv.reader(read, delimiter=separator, skipinitialspace=True, strict=True))
            yield number, row
            number += len(read)
            read.clear()
    except csv.Error as error:
        raise InputError(
            f"{source}, line {number}: a quote is opened and not closed, or a cell is too long ({error}).",
            public="its data file is malformed",
        ) from error


def _regular(
    data: bytes, separator: str, first_line: int, width: int, *, blank_lines: bool
) -> pl.DataFrame | None:
    """The fast way, for a file whose every line is one full row or, if `blank_lines`, empty."""
    schema = {str(index): pl.String for index in range(width)}
    try:
        cells = pl.read_csv(
            data, has_header=False, separator=separator, skip_lines=first_line - 1, schema=schema
        )
    except pl.exceptions.PolarsError:
        return None
    if b'"' in data and cells.height != _count(data, "\n") + (data[-1:] != b"\n") - (first_line - 1):
        return None
    if cells[:, -1].null_count():  # polars pads short rows without a word
        above = sum(line.count(separator.encode()) for line in islice(io.BytesIO(data), first_line - 1))
        quoted = sum(c.str.count_matches(separator, literal=True).sum() for c in cells) if b'"' in data else 0
        blank = cells.select(pl.all_horizontal(pl.all().is_null()).sum()).item() * blank_lines
        between = _count(data, separator) - above - quoted
        if between not in (cells.height * (width - 1), (cells.height - blank) * (width - 1)):
            return None
    return cells


def _count(data: bytes, character: str) -> int:
    view, step = np.frombuffer(data, np.uint8), 1 << 20  # several times faster than bytes.count
    return sum(
        int(np.count_nonzero(view[at : at + step] == ord(character))) for at in range(0, len(view), step)
    )


def _irregular(
    records: Iterator[tuple[int, list[str]]], names: list[str], source: str, separator: str, detect: bool
) -> Grid:
    lines: list[int] = []
    short, loose, blocks, width = [], [], [], len(names)
    schema, shifted, pads = {str(index): pl.String for index in range(width)}, [], False
    while block := list(islice(records, 1 + 500_000 // width)):
        for line, row in block:
            if "".join(row[width:]).strip():
                raise InputError(
                    f"{source}, line {line}: there are {len(row)} cells, but {width} columns. Put quotes "
                    "around a cell that holds the separator.",
                    public="its data file is malformed",
                )
            if 1 < len(row) < width:
                short.append(str(line))
                shifted += [line] * (len(row) == width - 1)
            elif len(row) <= 1 < width:
                loose.append(line)
        pads |= any(len(row) == width and not row[-1] and all(row[:2]) for _, row in block)
        lines += (line for line, _ in block)
        rows = [row[:width] + [""] * (width - len(row)) for _, row in block]
        blocks.append(pl.DataFrame(list(zip(*rows, strict=True)), schema, orient="col"))
    if short and separator == " " and int(short[0]) != lines[-1]:
        raise InputError(
            f"{source} has fewer than {width} cells in line {listed(short)}, and with spaces between cells "
            "nothing shows which are empty. Write NA in those, or save the file as CSV.",
            public="its data file is malformed",
        )
    if detect and pads and (doubtful := [str(line) for line in shifted if line not in lines[-3:]]):
        raise InputError(
            f"{source} lacks a cell in line {listed(doubtful)}. Other lines keep an empty last cell, "
            "so it may be one in the middle, and the rest would be in the wrong columns. Add its separator.",
            public="its data file is malformed",
        )
    if short:
        log.warning(
            "%s has fewer than %d cells in line %s; the last are taken as empty.",
            printable(source),
            width,
            listed(short),
        )
    cells = pl.concat(blocks, rechunk=True).with_columns(pl.all().replace("", None))
    return Grid(cells, names, np.array(lines), loose=loose)
