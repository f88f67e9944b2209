"""Lengths of time, as pandas, Python, databases and ISO 8601 write them. All become days."""

from __future__ import annotations

import re

import polars as pl

from unskew.data.names import name_key
from unskew.data.schema import trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import unambiguous
from unskew.data.tables.date_parts import DAY

UNIT = "day"  # as `units` spells it

_SECONDS = {"y": 365.25 * DAY, "mo": 365.25 * DAY / 12, "w": 7 * DAY, "d": DAY, "h": 3600, "m": 60, "s": 1}
_WORDS = {
    "y": "y(?:ea)?rs?|y",
    "mo": "mon(?:th)?s?|mos?",
    "w": "weeks?|wks?|w",
    "d": "days?|d",
    "h": "h(?:ou)?rs?|h",
    "m": "min(?:ute)?s?|m",
    "s": "sec(?:ond)?s?|s",
}
_AMOUNT = r"-?\d+(?:\.\d+)?"
_CLOCK = r"(?P<sign>[-+])?(?P<hour>\d+):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
_IN_WORDS = "".join(rf"(?:(?P<{key}>{_AMOUNT}) ?(?:{words}),? ?)?" for key, words in _WORDS.items())
_ISO = "^p{}(?:t{})?$".format(
    *(
        "".join(rf"(?:(?P<{key}>{_AMOUNT}){key[0]})?" for key in keys)
        for keys in (("y", "mo", "w", "d"), "hms")
    )
)
# Only a length of time has these: a clock after days, over 24 hours, two units, or ISO's form.
_SURE = re.compile(
    r"\s*(-?\d+ days?,? [-+]?\d+:\d\d|(2[5-9]|[3-9]\d|\d{3,}):[0-5]\d:|p(t?\d[.\d]*[ymwdhs]){2}"
    rf"|pt?\d+[dhw]$|(\d+ ?({'|'.join(_WORDS.values())}),? ?){{2,}}(\d+:[\d:]+)?$)",
    re.IGNORECASE,
)
_MAYBE = re.compile(r"\s*(\d+:\d\d|pt?\d)", re.IGNORECASE)
_SAMPLE = 100


def in_days(seconds: pl.Series) -> pl.Series:
    """As text with its unit, so that a site or a model in another unit is noticed."""
    return (unambiguous((seconds / DAY).cast(pl.String)) + f" {UNIT}s").alias(seconds.name)


def with_days(text: pl.DataFrame, spec: DataSpec) -> pl.DataFrame:
    """A trained model has the columns that it learnt from rewritten, whatever their few rows look like."""
    if not spec.detects:
        return text
    known = trained_columns(spec)
    kept = {*map(name_key, (*spec.categorical, *spec.dates, spec.text or "", spec.group or ""))}
    kept |= {key for key, column in known.items() if getattr(column, "unit", None) != UNIT}
    amounts = spec.target_columns[:1] if spec.task_name in ("survival", "regression") else ()
    kept |= set(map(name_key, spec.target_columns)) - set(map(name_key, amounts))
    expected = {*map(name_key, (*spec.numeric, *amounts)), *known}
    changed = []
    for column in text.select(pl.col(pl.String)):
        is_expected = name_key(column.name) in expected
        if name_key(column.name) not in kept and (is_expected or not spec.row_by_row):
            changed.append(durations_in_days(column, expected=is_expected, sure=spec.row_by_row))
    return text.with_columns(changed)


def durations_in_days(column: pl.Series, *, expected: bool, sure: bool = False) -> pl.Series:
    """A column of lengths of time, rewritten. Only where one is `expected` is 12:30 taken for one."""
    sample = filter(None, column.gather_every(1 + len(column) // _SAMPLE).to_list())
    if not (sure or any(_SURE.match(cell) or (expected and _MAYBE.match(cell)) for cell in sample)):
        return column
    cells = column.str.strip_chars().str.to_lowercase()
    seconds = _seconds(cells, _ISO).fill_null(_seconds(cells, f"^{_IN_WORDS}(?:{_CLOCK})?$"))
    if 2 * seconds.count() <= column.count() and not expected:
        return column
    return in_days(seconds.alias(column.name)).fill_null(column)


def _seconds(cells: pl.Series, pattern: str) -> pl.Series:
    parts = cells.str.extract_groups(pattern).struct.unnest()
    clock = {"hour": 3600, "minute": 60, "second": 1} if "hour" in parts.columns else {}
    sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    terms = [pl.col(key).cast(pl.Float64) * seconds for key, seconds in _SECONDS.items()]
    terms += [pl.col(key).cast(pl.Float64) * seconds * sign for key, seconds in clock.items()]
    total = pl.when(pl.any_horizontal(term.is_not_null() for term in terms)).then(pl.sum_horizontal(terms))
    return parts.select(total).to_series()
