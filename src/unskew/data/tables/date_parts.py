"""The numbers that a column of dates gives. Each is a column of its own to the census and to every model.

The column itself holds the moment: seconds since 1970 on the cell's clock, or in `data.time_zone`.
Each cycle comes as it stands, which trees can split, and as a sine and a cosine, so that midnight is next
to 23:00 for a network too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.data.names import name_key, tidy
from unskew.data.schema import PERIODS

DAY = 86_400
EPOCH_WEEKDAY = 3


class DatePart(NamedTuple):
    cycle: str
    wave: str | None

    @property
    def radians(self) -> float:
        return 2 * math.pi / PERIODS[self.cycle]


PARTS = {
    f"{cycle}, {wave}" if wave else cycle: DatePart(cycle, wave)
    for cycle in PERIODS
    for wave in (None, "sin", "cos")
}


def part_name(column: str, part: str) -> str:
    return f"{tidy(column)} ({part})"


def parts_of(dates: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The column and the part that each derived column stands for, by its `name_key`."""
    return {name_key(part_name(name, part)): (tidy(name), part) for name in dates for part in PARTS}


def part_values(column: str, moments: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """By name. NaN wherever the moment is not finite."""
    known = np.isfinite(moments)
    days, seconds = np.divmod(np.where(known, moments, 0).astype(np.int64), DAY)
    new_year = days.astype("datetime64[D]").astype("datetime64[Y]").astype("datetime64[D]").astype(np.int64)
    cycles = {"day of year": days - new_year, "weekday": (days + EPOCH_WEEKDAY) % 7, "hour": seconds / 3600}
    values = {}
    for name, part in PARTS.items():
        value = np.where(known, cycles[part.cycle], np.nan)
        if part.wave:  # rounded, so that the sine of noon is as constant as that of midnight
            value = (np.sin if part.wave == "sin" else np.cos)(value * part.radians).round(9)
        values[part_name(column, name)] = value
    return values
