"""Dates that stand for "no date": the first and last days that some system can store."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from unskew.base.text import printable
from unskew.data.schema import NumberColumn
from unskew.data.tables.cells import Unsettled, Values
from unskew.data.tables.date_parts import DAY

YEAR = 365.25 * DAY


def _moments(days: str) -> Values:
    return np.array(days.split(), "datetime64[s]").astype(np.float64)


# The ends of SPSS, Windows, SQL Server, MUMPS, Access, Excel and pandas, and what people type.
NO_DATES = (
    "1000-01-01 1111-11-11 1582-10-14 1601-01-01 1677-09-21 1753-01-01 1800-01-01 1840-12-31 1858-11-17 "
    "1899-12-30 1899-12-31 1900-01-01 1901-01-01 1904-01-01 2079-06-06 2099-01-01 2099-12-31 2100-01-01 "
    "2199-12-31 2262-04-11 2999-01-01 2999-12-31"
)
_NEVER_REAL = _moments(NO_DATES)
_ZEROS = _moments("1960-01-01 1969-12-31 1970-01-01")  # of SAS, Stata and Unix; people were born then, too
_FAR = 4  # standard deviations
_OFTEN = 5  # rows


def without_stand_ins(
    moments: Values, name: str, trained: NumberColumn | None, where: Callable[[int], str], *, by_cell: bool
) -> Values:
    """Such dates become gaps. One that is suspect, but may be real, stops the job."""
    known = np.isfinite(moments)
    days = np.floor(np.where(known, moments, 0) / DAY) * DAY
    is_end, is_zero = known & np.isin(days, _NEVER_REAL), known & np.isin(days, _ZEROS)
    if by_cell:
        return np.where(is_end, np.nan, moments)
    if trained:
        is_far = np.abs(days - trained.mean) > _FAR * trained.std + YEAR
        is_clock = np.abs(days - trained.mean) < DAY  # times of day, which such systems put on their day 0
        return np.where((is_end & ~is_clock) | (is_zero & is_far), np.nan, moments)
    others = days[known & ~is_end & ~is_zero]
    if not len(others):
        return moments if (moments[known] % DAY).any() else np.where(is_end, np.nan, moments)
    is_far = (days < others.min() - YEAR) | (days > others.max() + YEAR)
    moments = np.where(is_end | (is_zero & is_far), np.nan, moments)
    _refuse_suspects(np.where(np.isfinite(moments), days, np.nan), name, where)
    return moments


def _refuse_suspects(days: Values, name: str, where: Callable[[int], str]) -> None:
    """A zero that is far commoner than any other day, or a day that many share, decades from all others."""
    distinct, counts = np.unique(days[~np.isnan(days)], return_counts=True)
    if len(distinct) < 20:
        return
    is_zero = np.isin(distinct, _ZEROS)
    suspect = is_zero & (counts > 4 * counts[~is_zero].max())
    for end, next_in, other_end in ((0, 1, -1), (-1, -2, 0)):
        span = abs(distinct[next_in] - distinct[other_end])
        suspect[end] |= abs(distinct[end] - distinct[next_in]) > max(20 * YEAR, span / 2)
    for at in np.flatnonzero(suspect & (counts >= _OFTEN))[:1]:
        day = str(np.datetime64(int(distinct[at]), "s").astype("datetime64[D]"))
        raise Unsettled(
            f"{where(int(np.argmax(days == distinct[at])))}, column {printable(name)!r}: {counts[at]:,} rows "
            f'have the date {day}, which seems to stand for none. List it in data.missing, as "{day}", or '
            "correct them.",
            public="one of its dates seems to stand for a missing one",
            guess={"missing": {name: [day]}},
            why="a guess: this date stands for none",
        )
