"""Time zones. A model reads the clock on the wall, and a moment that is stored in UTC doesn't show that."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import polars as pl

from unskew.base.text import listed
from unskew.data.tables.cells import Values
from unskew.data.tables.date_parts import DAY
from unskew.errors import InputError

UTC, UNSTATED = "UTC", "none"  # how a column's zone is noted, where not by its offsets

_ZONE = (
    r"(?i)(?:\d:\d\d(?::\d\d)?|^\s*\d{8}t?\d{4}(?:\d\d)?)(?:[.,]\d+)?\s*(?:[ap]\.?m\.?)?\s*"
    r"(?P<utc>z|utc|gmt)?\s*(?:(?P<hours>[+-]\d\d?)(?::?(?P<minutes>\d\d))?)?\s*$"
)
_HOUR = 3600  # by which summer time moves an offset


def stated_offsets(cells: pl.Series) -> Values:
    """Seconds east of UTC; NaN for a cell that states none."""
    if not cells.str.contains(r"(?i)[zct]\s*$|\d\s*[+-]\d\d?(:?\d\d)?\s*$").any():
        return np.full(len(cells), np.nan)
    hours, minutes = pl.col("hours").cast(pl.Float64), pl.col("minutes").cast(pl.Float64).fill_null(0)
    sign = pl.when(pl.col("hours").str.starts_with("-")).then(-1).otherwise(1)
    offset = (_HOUR * hours + 60 * sign * minutes).fill_null(pl.when(pl.col("utc").is_not_null()).then(0))
    return cells.str.extract_groups(_ZONE).struct.unnest().select(offset).to_series().to_numpy()


def offset_name(seconds: float) -> str:
    hours, minutes = divmod(round(abs(seconds) / 60), 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"


def on_one_clock(
    moments: Values, offsets: Values, zone: str | None, trained: Collection[str], column: str
) -> tuple[Values, tuple[str, ...]]:
    """The moments in `zone`, or else as the model was `trained`; and the zones that they are then in."""
    offsets = np.where(np.isfinite(moments), offsets, np.nan)
    stated = np.unique(offsets[~np.isnan(offsets)]).tolist()
    if not stated:
        return moments, (UNSTATED,) * bool(np.isfinite(moments).any())
    if zone or set(trained) == {UTC}:
        return _converted(moments, offsets, zone or UTC), (UNSTATED if zone else UTC,)
    own = (UTC,) if stated == [0] else tuple(map(offset_name, stated))
    if trained and (odd := [offset for offset in stated if not _is_like(offset, trained)]):
        where = "with no zone" if set(trained) == {UNSTATED} else f"at {listed(trained)}"
        name = offset_name(odd[0]) if odd[0] else UTC
        raise needs_zone(f"{column} has times in {name}, but the model learnt from local times {where}")
    if not trained and 0 in stated and max(map(abs, stated)) > _HOUR:
        raise needs_zone(f"{column} has some times in UTC, and others at {listed(own)}")
    return moments, own


def are_whole_days(moments: Values, offsets: Values) -> bool:
    """Databases and data frames store a plain date as midnight in UTC."""
    zoned = np.isfinite(moments) & ~np.isnan(offsets)
    return not (offsets[zoned].any() or (moments[zoned] % DAY).any())


def needs_zone(problem: str) -> InputError:
    return InputError(
        f'{problem}. Name the zone in which these rows were taken, as in data.time_zone = "Europe/Berlin", '
        "or "
        "time_zone in the site's data file. `predict` and `evaluate` take it as --time-zone.",
        public="its times need data.time_zone",
    )


def _is_like(offset: float, trained: Collection[str]) -> bool:
    others = [name for name in trained if name not in (UTC, UNSTATED)]
    near = {offset_name(offset + shift) for shift in ((-_HOUR, 0, _HOUR) if offset else (0,))}
    return bool(near & set(others)) or (bool(offset) and not others)


def _converted(moments: Values, offsets: Values, zone: str) -> Values:
    zoned = ~np.isnan(offsets)
    instants = pl.Series(((moments - offsets)[zoned] * 1000).astype(np.int64)).cast(pl.Datetime("ms", UTC))
    moments = moments.copy()
    moments[zoned] = instants.dt.convert_time_zone(zone).dt.replace_time_zone(None).dt.epoch("s").to_numpy()
    return moments
