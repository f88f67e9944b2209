"""Telling the numbers in a table from its words and its gaps, however they are written.

A column is parsed into one float64 array: the number, NaN for a gap, or infinity for a word.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import printable
from unskew.data.names import NARROW, class_key, missing_numbers, name_key
from unskew.data.spec import DataSpec
from unskew.errors import InputError

log = logging.getLogger(__name__)

Values = NDArray[np.float64]

_SPREADSHEET_ERRORS = {"#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#null!", "#name?"}
_REASONS = (
    *(f"not {how}" for how in ("available", "applicable", "reported", "recorded", "evaluated", "assessed")),
    *(f"not {how}" for how in ("done", "measured", "performed", "tested", "collected", "known", "asked")),
    *(f"not {how}" for how in ("answered", "stated", "specified", "documented", "provided", "examined")),
    *("unknown", "missing", "unavailable", "no data", "no answer", "pending", "refused", "declined"),
    *("don't know", "do not know", "discrepancy", "cancelled", "canceled", "hemolyzed", "haemolysed"),
)
NOT_KNOWN = frozenset(form for words in _REASONS for form in (words, words.replace(" ", "_")))
_MARKED = {
    form.format(words) for words in (*_REASONS, "null", "na", "n/a") for form in ("[{}]", "({})", "<{}>")
}
GAPS = frozenset(
    {"", "?", "na", "n/a", "n.a.", "nan", "null", "nat", "\\n", "'--", *_MARKED, *_SPREADSHEET_ERRORS}
)
GAPS_AMONG_NUMBERS = NOT_KNOWN | {
    *("-", "--", "---", "–", "—", ".", "..", "...", "*", "**", "***", "??", "none", "nil", "k.a.", "n.v."),
    *("nk", "n/k", "unk", "ni", "nav", "nask", "asku", "qns", "tnp"),  # of trials, HL7 and laboratories
    *(f".{letter}" for letter in "_abcdefghijklmnopqrstuvwxyz"),  # of Stata and SAS
}

MARKS = {".": "point", ",": "comma"}
SAMPLE = 2_000
_ASCII = {"−": "-", **{chr(wide): chr(narrow) for wide, narrow in NARROW.items()}}
_DECORATION = r"^'|[$€£¥₹%]"
_GROUP = r"[ \u00a0\u202f\u2009'’]"
_WRITTEN = re.compile(
    r"[-+−－(']{0,2}[$€£¥₹]?\s?[-−]?[.,]?\d[\d.,．，'’\s]*([eE][-+−]?\d+)?\s?[$€£¥₹%]?\)?-?"
)
EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_FORMS = {
    ".": r"^[-+]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?$",
    ",": r"^[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?$",
}
_THOUSANDS = {".": r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$", ",": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"}


class Convention(NamedTuple):
    """How one column of one file writes its numbers."""

    decimal: str | None = None  # None if nothing shows it
    unit: str | None = None  # that most cells have
    units: tuple[str, ...] = ()  # all of them, the commonest first
    limits: int = 0  # cells such as <0.5
    bare: int = 0  # numbers with no unit, beside those in the only one
    is_coded: bool = False  # whether its few values, such as 10mg or >7, stand for categories
    date_order: str | None = None
    codes: tuple[float, ...] = ()  # such as 999, that stand for gaps
    zones: tuple[str, ...] = ()  # see `times.zones`


class Parsed(NamedTuple):
    values: dict[str, Values]
    conventions: dict[str, Convention]


class Unsettled(InputError):
    """What a key of [data] would settle. `init` writes the `guess` into its job, with `why` as a comment.

    A guess that could turn the result on its head is not safe, and is written only as a comment.
    """

    def __init__(
        self, message: str, *, public: str, guess: dict[str, Any], why: str, is_safe: bool = True
    ) -> None:
        super().__init__(message, public=public)
        self.guess, self.why, self.is_safe = guess, why, is_safe


def is_number(cell: str) -> bool:
    return bool(_WRITTEN.fullmatch(cell.strip()))


def warn_of_mark(column: pl.Series, row: int, how: str, where: Callable[[int], str]) -> None:
    cell = f"{printable(where(row))}, column {printable(column.name)!r}: {printable(column[row])!r}"
    log.warning("%s is read with a decimal %s. Set data.decimal to confirm or change that.", cell, how)


def can_be_either(cells: pl.Series) -> pl.Series:
    """Which cells, such as 2.400, are one number with a decimal point and another with a comma."""
    return _bare(cells).str.contains(EITHER)


def unambiguous(numbers: pl.Series) -> pl.Series:
    """For text made from real numbers: nobody takes 2.4120 for 2,412."""
    return numbers.str.replace(EITHER, "${0}0")


def ambiguous(column: pl.Series, row: int, where: Callable[[int], str]) -> Unsettled:
    """Whole numbers beside 2.400 hint that it has no decimals; with none, the mark is likelier decimal."""
    cell = printable(column[row])
    mark, other = ",." if "," in cell else ".,"
    has_whole = column.str.contains(r"^\s*-?[1-9]\d{0,2}\s*$").any()
    return Unsettled(
        f"{where(row)}, column {printable(column.name)!r}: the {MARKS[mark]} in {cell!r} may be a decimal "
        f'mark (set data.decimal = "{mark}") or separate thousands (data.decimal = "{other}"). `predict` and '
        "`evaluate` take it as --decimal.",
        public="its numbers' decimal mark is ambiguous",
        guess={"decimal": other if has_whole else mark},
        why=f"a guess: check that {cell} {'has no' if has_whole else 'has'} decimals",
    )


def odd_cells(column: pl.Series, plain: pl.Series) -> pl.Series:
    """A sample of the cells that aren't plain numbers but look like numbers."""
    if plain.null_count() == column.null_count():
        return pl.Series(column.name, dtype=pl.String)
    failed = column if plain.null_count() == len(plain) else column.filter(plain.is_null())
    if failed.null_count():
        failed = failed.drop_nulls()
    if len(failed) > len(column) // 2:  # mostly words: a glance is enough
        failed = failed.gather_every(1 + len(failed) // SAMPLE)
    return failed.filter(failed.str.contains(rf"^\s*(?:{_WRITTEN.pattern})\s*$")).head(SAMPLE)


def _bare(cells: pl.Series) -> pl.Series:
    """Without currency and percent signs or spaces between groups, and with any minus in front."""
    bare = cells.str.strip_chars().str.replace_many(_ASCII).str.replace_all(_DECORATION, "")
    bare = bare.str.replace_all(rf"{_GROUP}(\d{{3}})", "${1}").str.strip_chars()
    return bare.str.replace(r"^\((.+)\)$|^([\d.,]+)-$", "-${1}${2}")


def marks_needed(cells: pl.Series) -> Counter[str]:
    """How many cells make sense with only this decimal mark."""
    bare = _bare(cells)
    bare = bare.filter(bare.str.contains(r"\d"))
    point, comma = (bare.str.contains(_FORMS[mark]) for mark in ".,")
    return +Counter({".": int((point & ~comma).sum()), ",": int((comma & ~point).sum())})


def commonest(marks: Counter[str]) -> str | None:
    return max(sorted(marks, reverse=True), key=marks.__getitem__, default=None)


def written_numbers(column: pl.Series, mark: str | None, where: Callable[[int], str]) -> pl.Series:
    """Cells in the column's own style; one that can only be in the other style is read in that."""
    quick = column.str.strip_chars()
    if mark == ",":
        quick = quick.str.replace(".", "x", literal=True).str.replace(",", ".", literal=True)
    numbers = quick.cast(pl.Float64, strict=False)
    rows = (numbers.is_null() & column.is_not_null()).arg_true()
    bare = _bare(column.gather(rows))
    if mark is None and (either := bare.str.contains(EITHER)).any():
        raise ambiguous(column, rows[either.arg_true()[0]], where)
    first, second = (_read_with(bare, each) for each in (",." if mark == "," else ".,"))
    return numbers.scatter(rows, first.fill_null(second)) if len(rows) else numbers


def _read_with(bare: pl.Series, mark: str) -> pl.Series:
    digits = bare.str.replace_all("," if mark == "." else ".", "", literal=True)
    numbers = digits.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return pl.select(pl.when(bare.str.contains(_FORMS[mark])).then(numbers)).to_series()


def plain_values(column: pl.Series, spec: DataSpec) -> Values:
    """Each cell by itself: a plain number, a gap, or else a word. 1,234 is over a thousand by default."""
    mark = spec.decimal or "."
    cell = pl.col("cell").str.replace_all("−", "-").str.strip_chars("$€£¥₹% ").str.strip_suffix(" days")
    whole = cell.str.replace_all("," if mark == "." else ".", "", literal=True)
    plain = pl.when(cell.str.contains(_THOUSANDS[mark])).then(whole).otherwise(cell).str.replace(",", ".")
    written = column.cast(pl.String).alias("cell")
    numbers = column if column.dtype.is_numeric() else written.to_frame().select(plain).to_series()
    values = numbers.cast(pl.Float64, strict=False).to_numpy()
    missing = spec.missing_in(column.name)
    gaps = {*GAPS, *map(class_key, missing)}
    others = written.filter(~np.isfinite(values)).drop_nulls().unique()
    spellings = pl.Series([cell for cell in others if class_key(cell) in gaps], dtype=pl.String)
    is_gap = written.is_in(spellings.to_list()).fill_null(True).to_numpy() | np.isin(
        values, missing_numbers(missing)
    )
    is_number = np.isfinite(values) & (name_key(column.name) not in map(name_key, spec.categorical))
    return np.where(is_gap, np.nan, np.where(is_number, values, np.inf))


def with_words(
    column: pl.Series, numbers: pl.Series, missing: Sequence[str], among_numbers: bool | None = None
) -> Values:
    """`among_numbers` says whether words like "none" are gaps; by default, if the rest is mostly numbers."""
    values: Values = numbers.to_numpy() if numbers.count() else np.full(len(numbers), np.nan)
    if numbers.null_count() > column.null_count():
        values = np.where(_words(column, numbers, missing, among_numbers), np.inf, values)
    if codes := missing_numbers(missing):
        values = np.where(np.isin(values, codes), np.nan, values)
    return np.where(below, np.inf, values) if (below := values == -np.inf).any() else values


def _words(
    column: pl.Series, numbers: pl.Series, missing: Sequence[str], among_numbers: bool | None
) -> NDArray[Any]:
    """Which cells are neither numbers nor a way to write a gap."""
    other = numbers.is_null() & column.is_not_null()
    gaps = GAPS | set(map(class_key, missing))
    distinct = (column if other.all() else column.filter(other)).unique()
    keys = distinct.str.strip_chars().str.to_lowercase()
    if among_numbers is None:
        among_numbers = 0 < numbers.count() >= keys.is_in(list(gaps | GAPS_AMONG_NUMBERS)).not_().sum()
    if among_numbers:
        gaps |= GAPS_AMONG_NUMBERS
    spellings = distinct.filter(keys.is_in([*gaps, *(value.strip().lower() for value in missing)]))
    return (
        (other & ~column.is_in(spellings.to_list()) if len(spellings) else other).fill_null(False).to_numpy()
    )
