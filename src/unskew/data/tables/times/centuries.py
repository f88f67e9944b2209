"""Years of two digits. 35 is 2035 unless the job says otherwise, which nobody was born in."""

from __future__ import annotations

import re
import time
from collections.abc import Callable

import numpy as np
import polars as pl

from unskew.base.text import printable
from unskew.data.schema import NumberColumn
from unskew.data.tables.cells import Unsettled, Values
from unskew.data.tables.date_parts import DAY
from unskew.data.tables.times.stand_ins import YEAR

FIRST_YEAR = 1940

_BIRTH = re.compile(r"birth|born|dob|brth|geb|naiss|nacim|nasc", re.IGNORECASE)
_FAR = 4  # standard deviations


def in_their_century(
    moments: Values,
    cells: pl.Series,
    read_from: Callable[[int], Values],
    trained: NumberColumn | None,
    where: Callable[[int], str],
) -> Values:
    """For a column that `data.first_year` doesn't list. `read_from` reads it again with another first year.

    A model takes the century that is nearer to its training. A job stops if a date would lie in the future.
    """
    latest = time.time() + (2 * DAY if _BIRTH.search(cells.name) else YEAR)
    latest = min(latest, trained.mean + _FAR * trained.std) if trained else latest
    if not (late := np.isfinite(moments) & (moments > latest)).any():
        return moments
    earlier = read_from(FIRST_YEAR - 100)
    if trained:
        return np.where(late & (np.abs(earlier - trained.mean) < moments - trained.mean), earlier, moments)
    if (is_short := np.isfinite(moments) & (earlier != moments))[late].any():
        row, first = int(np.argmax(late & is_short)), _first_year(moments[is_short])
        raise Unsettled(
            f"{where(row)}, column {printable(cells.name)!r}: {printable(cells[row])!r} has a year of two "
            "digits, and would lie in the future. Give the first year of the century that such years are in, "
            f'as in data.first_year = {{ "{printable(cells.name)}" = {first} }}.',
            public="its years of two digits need data.first_year",
            guess={"first_year": {cells.name: first}},
            why=f"a guess: years of two digits run from {first} to {first + 99}",
        )
    if _BIRTH.search(cells.name) and late.sum() > max(1, len(moments) // 100):
        row = int(late.argmax())
        raise Unsettled(
            f"{where(row)}, column {printable(cells.name)!r}: {printable(cells[row])!r} and "
            f"{late.sum() - 1:,} more births lie in the future, as when a spreadsheet takes 25 for the wrong "
            "century. Correct them, or list the column in data.ignore.",
            public="it has dates of birth in the future",
            guess={"ignore": [cells.name]},
            why="it has births in the future",
        )
    return moments


def _first_year(moments: Values) -> int:
    """The middle of the longest run of years that the column lacks, as late as leaves none in the future."""
    years = np.unique(moments.astype("datetime64[s]").astype("datetime64[Y]").astype(np.int64) + 70) % 100
    years = np.sort(years)
    gaps = np.diff(years, append=years[0] + 100)
    last, this_year = int(years[gaps.argmax()]), time.gmtime().tm_year
    last += 100 * ((this_year - last) // 100)
    return min(last + int(gaps.max()) // 2, this_year) - 99
