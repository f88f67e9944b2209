"""Telling the numbers in a table from its words and its gaps, however they are written.

A column is parsed into one float64 array: the number, NaN for a gap, or infinity for a word.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import printable
from unskew.data.names import NARROW, class_key, missing_numbers
from unskew.data.spec import DataSpec
from unskew.errors import InputError

log = logging.getLogger(__name__)

Values = NDArray[np.float64]

_SPREADSHEET_ERRORS = {"#n/a", "#value!", "#div/0!", "#ref!", "#num!"}
GAPS = frozenset({"", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "nat", "\\n", *_SPREADSHEET_ERRORS})
GAPS_AMONG_NUMBERS = frozenset({"-", "--", "–", "—", ".", "none", "nil", "missing", "unknown"})

_SAMPLE = 2_000
_ASCII = {"−": "-", **{chr(wide): chr(narrow) for wide, narrow in NARROW.items()}}
_DECORATION = r"^'|[$€£¥₹%]"
_GROUP = r"[ \u00a0\u202f\u2009'’]"
_WRITTEN = re.compile(
    r"[-+−－(']{0,2}[$€£¥₹]?\s?[-−]?[.,]?\d[\d.,．，'’\s]*([eE][-+−]?\d+)?\s?[$€£¥₹%]?\)?-?"
)
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_FORMS = {
    ".": r"^[-+]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?$",
    ",": r"^[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?$",
}


def is_number(cell: str) -> bool:
    return bool(_WRITTEN.fullmatch(cell.strip()))


def parse_columns(
    frame: pl.DataFrame, spec: DataSpec, where: Callable[[int], str], usual_mark: str | None
) -> dict[str, Values]:
    """`where` names a row for messages; `usual_mark` settles what 1,234 is if nothing else does."""
    plain = frame.select(pl.all().cast(pl.Float64, strict=False))
    odd = {column.name: _odd_cells(column, numbers) for column, numbers in zip(frame, plain, strict=True)}
    marks: dict[str, Counter[str]] = {}
    if any(len(cells) and cells.str.contains(",", literal=True).any() for cells in odd.values()):
        texts = frame.head(_SAMPLE).select(pl.col(pl.String))
        marks = {column.name: _marks(pl.concat([column, odd[column.name]])) for column in texts}
    in_file = _commonest(Counter(filter(None, map(_commonest, marks.values()))))

    parsed = {}
    for column, numbers in zip(frame, plain, strict=True):
        own = spec.decimal or _commonest(marks.get(column.name, Counter()))
        mark = own or in_file or usual_mark
        if not own and mark == "," and column.name in marks:
            _warn_if_unclear(column, where)
        if column.dtype == pl.String and (len(odd[column.name]) or mark == ","):
            numbers = _written_numbers(column, mark, where)
        parsed[column.name] = _with_words(column, numbers, spec.missing_in(column.name))
    return parsed


def _warn_if_unclear(column: pl.Series, where: Callable[[int], str]) -> None:
    """For a column that takes the decimal comma from the file's other columns."""
    for row in _bare(column.head(_SAMPLE)).str.contains(_EITHER).arg_true()[:1]:
        log.warning(
            "%s, column %r: %r is read with a decimal comma, like the other columns. Set data.decimal to "
            "confirm or change that.",
            printable(where(row)),
            printable(column.name),
            printable(column[row]),
        )


def _odd_cells(column: pl.Series, plain: pl.Series) -> pl.Series:
    """A sample of the cells that aren't plain numbers but look like numbers."""
    if plain.null_count() == column.null_count():
        return pl.Series(column.name, dtype=pl.String)
    failed = column if plain.null_count() == len(plain) else column.filter(plain.is_null())
    if failed.null_count():
        failed = failed.drop_nulls()
    if len(failed) > len(column) // 2:  # mostly words: a glance is enough
        failed = failed.gather_every(1 + len(failed) // _SAMPLE)
    return failed.filter(failed.str.contains(rf"^\s*(?:{_WRITTEN.pattern})\s*$")).head(_SAMPLE)


def _bare(cells: pl.Series) -> pl.Series:
    """Without currency and percent signs or spaces between groups, and with any minus in front."""
    bare = cells.str.strip_chars().str.replace_many(_ASCII).str.replace_all(_DECORATION, "")
    bare = bare.str.replace_all(rf"{_GROUP}(\d{{3}})", "${1}").str.strip_chars()
    return bare.str.replace(r"^\((.+)\)$|^([\d.,]+)-$", "-${1}${2}")


def _marks(cells: pl.Series) -> Counter[str]:
    """How many cells make sense with only this decimal mark."""
    bare = _bare(cells)
    bare = bare.filter(bare.str.contains(r"\d"))
    point, comma = (bare.str.contains(_FORMS[mark]) for mark in ".,")
    return +Counter({".": int((point & ~comma).sum()), ",": int((comma & ~point).sum())})


def _commonest(marks: Counter[str]) -> str | None:
    return max(sorted(marks, reverse=True), key=marks.__getitem__, default=None)


def _written_numbers(column: pl.Series, mark: str | None, where: Callable[[int], str]) -> pl.Series:
    """Cells in the column's own style; one that can only be in the other style is read in that."""
    quick = column.str.strip_chars()
    if mark == ",":
        quick = quick.str.replace(".", "x", literal=True).str.replace(",", ".", literal=True)
    numbers = quick.cast(pl.Float64, strict=False)
    rows = (numbers.is_null() & column.is_not_null()).arg_true()
    bare = _bare(column.gather(rows))
    if mark is None and (either := bare.str.contains(_EITHER)).any():
        row = rows[either.arg_true()[0]]
        raise InputError(
            f"{where(row)}, column {printable(column.name)!r}: the comma in {printable(column[row])!r} may "
            'be a decimal mark (set data.decimal = ",") or separate thousands (data.decimal = ".").',
            public="its numbers' decimal mark is ambiguous",
        )
    first, second = (_read_with(bare, each) for each in (",." if mark == "," else ".,"))
    return numbers.scatter(rows, first.fill_null(second)) if len(rows) else numbers


def _read_with(bare: pl.Series, mark: str) -> pl.Series:
    digits = bare.str.replace_all("," if mark == "." else ".", "", literal=True)
    numbers = digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return pl.select(pl.when(bare.str.contains(_FORMS[mark])).then(numbers)).to_series()


def _with_words(column: pl.Series, numbers: pl.Series, missing: Sequence[str]) -> Values:
    values: Values = numbers.to_numpy()
    if numbers.null_count() > column.null_count():
        values = np.where(_words(column, numbers, missing), np.inf, values)
    if codes := missing_numbers(missing):
        values = np.where(np.isin(values, codes), np.nan, values)
    return np.abs(values, where=np.isinf(values), out=values.copy()) if np.isneginf(values).any() else values


def _words(column: pl.Series, numbers: pl.Series, missing: Sequence[str]) -> NDArray[Any]:
    """Which cells are neither numbers nor a way to write a gap."""
    other = numbers.is_null() & column.is_not_null()
    gaps = GAPS | set(map(class_key, missing))
    distinct = (column if other.all() else column.filter(other)).unique()
    keys = distinct.str.strip_chars().str.to_lowercase()
    if 0 < numbers.count() >= keys.is_in(list(gaps | GAPS_AMONG_NUMBERS)).not_().sum():
        gaps |= GAPS_AMONG_NUMBERS
    spellings = distinct.filter(keys.is_in([*gaps, *(value.strip().lower() for value in missing)]))
    return (
        (other & ~column.is_in(spellings.to_list()) if len(spellings) else other).fill_null(False).to_numpy()
    )
