"""Reading dates and times, however they are written. A cell's form decides, except for 01/02/2024."""

from __future__ import annotations

import datetime
import logging
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import printable
from unskew.data.names import NARROW, name_key
from unskew.data.schema import NumberColumn, TrainedSpec, trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import SAMPLE, Unsettled, Values, with_words
from unskew.data.tables.date_parts import DAY, part_name
from unskew.data.tables.roles import few_strays
from unskew.data.tables.times.centuries import FIRST_YEAR, in_their_century
from unskew.data.tables.times.stand_ins import without_stand_ins
from unskew.data.tables.times.zones import are_whole_days, offset_name, on_one_clock, stated_offsets

log = logging.getLogger(__name__)

ORDERS = {"dmy": "day first", "mdy": "month first"}
SPREADSHEET_EPOCH = 25_569  # their number for the first day of 1970

_MONTHS = (  # how their names begin in English, German, French, Spanish, Italian, Portuguese and Dutch
    "jan|jän|ene|gen", "feb|f[eé]v", "mar|mär|mrz|mrt|maa", "a[pbv]r", "ma[yig]|mei", "jui?n|giu",
    "jui?l|lug", "aug|ao[uû]|ago", "se[pt]", "o[cktu]t", "nov", "d[eé][cz]|dic",
)  # fmt: skip
_CLOCK = (
    r"^(?P<day>.*?)(?:(?:^|[\s,t_:]+(?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    r"\s*(?:(?P<half>[ap])\.?m\.?)?\s*[a-z]{0,4}\s*(?:[+-]\d\d?(?::?\d\d)?)?)?$"
)
_COMPACT_DAY = r"\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_COMPACT = {  # as HL7 and DICOM write, to any precision. Unix's seconds pass 19… only in 2030
    rf"^((?:1[89]|2[01]){_COMPACT_DAY})[t _]?(\d\d)(\d\d)(\d\d)(?:\.\d+)?(?:z|[+-]\d{{4}})?$": "$1 $2:$3:$4",
    rf"^((?:1[89]|2[01]){_COMPACT_DAY})[t _]?(\d\d)(\d\d)(?:\.0)?(?:z|[+-]\d{{4}})?$": "$1 $2:$3",
    rf"^((?:19|20){_COMPACT_DAY})t?([01]\d|2[0-3])(?:\.0)?$": "$1 $2:00",
    rf"^((?:19|20){_COMPACT_DAY})[+-]\d{{4}}$": "$1",
    r"^((?:19|20)\d\d)(0[1-9]|1[0-2])(?:\.0)?$": "$1-$2",
}
_NO_DATE = (
    r"^\s*(0000|0001|4712|9999)[-/.]\d|\d[-/.]\d+[-/.](0000|0001|4712|9999)\b"
    r"|^\s*(0+|0001010\d+|9999[19]\d{3,}|1900-01-00.*|0?0[/.]0?[01][/.]1900.*|0?1/0?0/1900.*)\s*$"
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_TOKEN = re.compile(r"[0-9]+|[^\W\d_]+")
_FILLERS = frozenset({"st", "nd", "rd", "th", "er", "of", "de", "年", "月", "日", "년", "월", "일"})
_EPOCH = datetime.date(1970, 1, 1).toordinal()


class Dates(NamedTuple):
    """`moments` as `cells` gives numbers. `order` is set if any cell could be read with another."""

    moments: Values
    order: str | None
    zones: tuple[str, ...]


def read_dates(columns: list[pl.Series], spec: DataSpec, where: Callable[[int], str]) -> dict[str, Dates]:
    """Day or month first? As the column shows, or the job says, or training did, or other columns show."""
    readings = {column.name: _Readings.of(column, spec) for column in columns}
    in_file = {each.shown for each in readings.values() if each.shown}
    found = {}
    for name, each in readings.items():
        trained = trained_columns(spec).get(name_key(name))
        trained = trained if isinstance(trained, NumberColumn) else None
        learnt = trained.date if trained else None
        told = next((order for order in (spec.date_order, learnt) if order in ORDERS), None)
        hinted = None if each.is_mixed else min(in_file) if len(in_file) == 1 else each.customary
        order = told if spec.row_by_row else each.shown or told or hinted
        for row in [] if spec.row_by_row else each.unclear[:1].tolist():
            cell = f"{where(row)}, column {printable(name)!r}: {printable(each.cells[row])!r}"
            if order is None:
                raise _ambiguous(cell)
            if told not in (None, order):
                log.warning(
                    "%s is read %s, as the column's other cells show.", printable(cell), ORDERS[order]
                )
        moments, zones = _meant(each, order, spec, trained, where)
        found[name] = Dates(moments, order if each.has_order else None, zones)
    return found


def _meant(
    each: _Readings,
    order: str | None,
    spec: DataSpec,
    trained: NumberColumn | None,
    where: Callable[[int], str],
) -> tuple[Values, tuple[str, ...]]:
    """The moments in their century and on one clock, without those that stand for none; and their zones."""
    cells, moments = each.cells, each.in_order(order)
    if not (spec.first_year_of(cells.name) or spec.row_by_row):
        moments = in_their_century(
            moments, cells, lambda year: _Readings.of(cells, spec, year).in_order(order), trained, where
        )
    listed = _moments(pl.Series(spec.missing_in(cells.name), dtype=pl.String), False, FIRST_YEAR)[0]
    days = np.floor(np.where(np.isfinite(moments), moments, np.nan) / DAY) * DAY
    moments = np.where(np.isin(days, listed.drop_nulls().to_numpy()), np.nan, moments)
    if spec.detect:
        moments = without_stand_ins(moments, cells.name, trained, where, by_cell=spec.row_by_row)
    is_unix = cells.cast(pl.Float64, strict=False).to_numpy() >= 1e8
    is_unix &= ~cells.str.contains("|".join(_COMPACT)).fill_null(False).to_numpy() if is_unix.any() else False
    offsets = np.where(is_unix, 0, stated_offsets(cells))
    inputs = spec.trained.columns if isinstance(spec, TrainedSpec) else ()
    has_hours = name_key(part_name(cells.name, "hour")) in (name_key(column.name) for column in inputs)
    is_as_written = not spec.time_zone and (
        spec.row_by_row or not spec.detect or (trained and not trained.zones)
    )
    if is_as_written or (are_whole_days(moments, offsets) and not (has_hours or spec.row_by_row)):
        offsets = np.full(len(moments), np.nan)
    column = f"{where(0).rpartition(', ')[0]}: column {printable(cells.name)!r}"
    return on_one_clock(moments, offsets, spec.time_zone, (trained and trained.zones) or (), column)


def holds_dates(column: pl.Series, spec: DataSpec, *, numbers: bool) -> bool:
    """Whether nearly all cells can be read. Only with `numbers` do a spreadsheet's and Unix's count."""
    sample = column.drop_nulls().cast(pl.String)
    sample = sample.gather_every(1 + len(sample) // SAMPLE)
    found = _Readings.of(sample, spec)
    is_date = np.isfinite(found.dmy) | np.isfinite(found.mdy)
    if not numbers:
        plain = sample.str.strip_chars().str.contains(r"^[\d.,]*$|^\d+[-/]\d+$")
        is_date &= (~plain | sample.str.contains(r"\..*\.|^(19|20)\d\d[01]\d[0-3]\d$")).to_numpy()
    return bool(is_date.any()) and few_strays(
        int((~is_date & ~np.isnan(found.dmy)).sum()), int(is_date.sum())
    )


def iso(moments: Values, cells: pl.Series, *, zoned: bool) -> pl.Series:
    """In the one form that any few rows can be read in. What is no date stays as it was written."""
    known = np.isfinite(moments)
    stamps = pl.Series(np.where(known, moments, 0).astype(np.int64) * 1000).cast(pl.Datetime("ms"))
    cells, text = cells.cast(pl.String), stamps.dt.to_string("%Y-%m-%d %H:%M:%S")
    if zoned and not np.isnan(offsets := stated_offsets(cells)).all():
        names = {offset: offset_name(offset) for offset in np.unique(offsets[~np.isnan(offsets)]).tolist()}
        text += pl.Series(offsets).replace_strict(names, default="")
    words = cells.set(pl.Series(np.isnan(moments)), None)
    return text.str.strip_suffix(" 00:00:00").zip_with(pl.Series(known), words)


def _ambiguous(cell: str) -> Unsettled:
    return Unsettled(
        f'{cell} may have the day first (set data.date_order = "dmy") or the month ("mdy"). `predict` and '
        "`evaluate` take it as --date-order.",
        public="its dates may have the day or the month first",
        guess={"date_order": "dmy"},
        why='a guess: "mdy" if 01/02/2024 is in January',
    )


class _Readings(NamedTuple):
    """A column read both ways. `shown` is the order that it needs, unless it `is_mixed`."""

    cells: pl.Series
    dmy: Values
    mdy: Values
    unclear: NDArray[np.intp]
    shown: str | None
    is_mixed: bool

    @classmethod
    def of(cls, column: pl.Series, spec: DataSpec, first_year: int | None = None) -> _Readings:
        cells, missing = column.cast(pl.String), list(spec.missing_in(column.name))
        first_year = first_year or spec.first_year_of(column.name) or FIRST_YEAR
        listed = (
            (cells.str.strip_chars().is_in(missing) | cells.str.contains(_NO_DATE))
            .fill_null(False)
            .to_numpy()
        )
        dmy, mdy = (
            np.where(listed, np.nan, with_words(cells, moments, missing, among_numbers=True))
            for moments in _moments(cells, spec.date_order == "ymd", first_year)
        )
        by_day, by_month = np.isfinite(dmy), np.isfinite(mdy)
        needs = {"dmy": int((by_day & ~by_month).sum()), "mdy": int((by_month & ~by_day).sum())}
        is_mixed = 20 * min(needs.values()) > max(needs.values())
        shown = max(needs, key=needs.__getitem__) if any(needs.values()) and not is_mixed else None
        return cls(cells, dmy, mdy, np.flatnonzero(by_day & by_month & (dmy != mdy)), shown, is_mixed)

    def in_order(self, order: str | None) -> Values:
        """With no order, a cell that could be read both ways is a gap."""
        first, second = (self.mdy, self.dmy) if order == "mdy" else (self.dmy, self.mdy)
        moments = np.where(np.isinf(first), second, first)
        moments[self.unclear if order is None else []] = np.nan
        return moments

    @property
    def has_order(self) -> bool:
        return bool(self.shown or len(self.unclear))

    @property
    def customary(self) -> str | None:
        """No country puts the month first in 01.02.2024."""
        return "dmy" if self.cells.gather(self.unclear).str.contains(r"^\s*\d+\.\s?\d+\.").all() else None


def _moments(cells: pl.Series, year_first: bool, first_year: int) -> list[pl.Series]:
    """With the day first, and with the month first; null for what is no date."""
    quick = cells.str.strptime(pl.Datetime("ms"), "%Y-%m-%d %H:%M:%S", strict=False)
    known = (quick.dt.epoch("s").cast(pl.Float64)).set(
        ~quick.dt.year().is_between(1000, 2999).fill_null(False), None
    )
    rest = cells.filter(known.is_null()).drop_nulls().unique()
    if rest.is_empty():
        return [known, known]
    text = rest.str.replace_many({chr(wide): chr(narrow) for wide, narrow in NARROW.items()})
    text = text.str.to_lowercase().str.replace_all(r"\s+", " ").str.strip_chars(" '")
    for pattern, spread in _COMPACT.items():
        text = text.str.replace(pattern, spread)
    parts = text.str.extract_groups(_CLOCK).struct.unnest()
    days = {day: _days(day, year_first, first_year) for day in parts["day"].drop_nulls().unique()}
    counted = _counted(text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False))
    readings = []
    for way in (0, 1):
        starts = {day: both[way] for day, both in days.items()}
        day = pl.col("day").replace_strict(starts, default=None, return_dtype=pl.Float64)
        is_empty = (pl.col("day") == "") & pl.col("hour").is_null()
        moments = parts.select(pl.when(~is_empty).then(day * DAY + _seconds())).to_series().fill_null(counted)
        readings.append(
            known.fill_null(cells.replace_strict(rest, moments, default=None, return_dtype=pl.Float64))
        )
    return readings


def _seconds() -> pl.Expr:
    hour, minute, second = (
        pl.col(name).cast(pl.Float64, strict=False).fill_null(0) for name in ("hour", "minute", "second")
    )
    half = pl.col("half")
    hour = (
        pl.when(half.is_null() | (hour > 12))
        .then(hour)
        .otherwise(hour % 12 + 12 * (half == "p").cast(pl.Int8))
    )
    seconds = 3600 * hour + 60 * minute + second
    return pl.when((minute < 60) & (second <= 60) & (seconds <= DAY)).then(seconds)


def _counted(numbers: pl.Series) -> pl.Series:
    """A spreadsheet's days from 1927 to 2173, or Unix's seconds or milliseconds from 1973 to 2286."""
    n = pl.col("n")
    moments = (
        pl.when(n.is_between(1e4, 1e5, closed="left"))
        .then(((n - SPREADSHEET_EPOCH) * DAY).round())
        .when(n.is_between(1e8, 1e10))
        .then(n.floor())
        .when(n.is_between(1e11, 1e13))
        .then((n / 1000).floor())
    )
    return pl.DataFrame({"n": numbers}).select(moments).to_series()


def _days(text: str, year_first: bool, first_year: int) -> tuple[float | None, float | None]:
    """Days since 1970, read day first and month first. A time with no date is on day 0."""
    if not text:
        return 0.0, 0.0
    _day = partial(_day_from, first_year)
    if compact := re.fullmatch(r"([0-9]{4})(?:([0-9]{2})([0-9]{2}))?(?:\.0)?", text):
        return (_day(compact[1], compact[2] or "1", compact[3] or "1"),) * 2
    if len(text) > 50 or re.fullmatch(r"[-+]?\d*[.,]?\d*", text):
        return None, None
    tokens = [token for token in _TOKEN.findall(_WEEKDAY.sub("", text)) if token not in _FILLERS]
    numbers = [token for token in tokens if token.isascii() and token.isdecimal()]
    months = [str(n) for token in tokens for n, name in enumerate(_MONTHS, 1) if re.match(name, token)]
    if len(numbers) + len(months) < len(tokens):
        return None, None
    match numbers, months:
        case [year, day], [month] if len(year) == 4 or year_first:
            return (_day(year, month, day),) * 2
        case [day, year], [month]:
            return (_day(year, month, day),) * 2
        case [year], [month] if len(year) == 4:
            return (_day(year, month, "1"),) * 2
        case [year, month, day], [] if len(year) == 4 or (year_first and len(day) < 4):
            return (_day(year, month, day),) * 2
        case [first, second, year], []:
            return _day(year, second, first), _day(year, first, second)
        case [first, second], [] if 4 in (len(first), len(second)):
            year, month = sorted(numbers, key=len, reverse=True)
            return (_day(year, month, "1"),) * 2
    return None, None


def _day_from(first_year: int, year: str, month: str, day: str) -> float | None:
    full = first_year + (int(year) - first_year) % 100 if len(year) == 2 else int(year)
    try:
        return (
            float(datetime.date(full, int(month), int(day)).toordinal() - _EPOCH)
            if 1000 <= full < 3000
            else None
        )
    except (ValueError, OverflowError):
        return None
