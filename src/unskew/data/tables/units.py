"""What stands around a number in a cell: a unit, as in 52kg or $5, or a limit, as in <0.5 or 90+."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from unskew.data.limits import MAX_UNIT

NUMERAL = r"[.,]?\d(?:[\d.,'’\s]*\d)?(?:[eE][-+−]?\d+)?"

_CURRENCY = r"(?:US|[ACR])?\$|[€£¥₹₩₽]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN"
_SIGNS = {"usd": "$", "us$": "$", "eur": "€", "gbp": "£", "inr": "₹", "％": "%"}
_MEASURE = r"\p{L}+[23²³]?"
_COUNT = r"(?:[x×*] ?)?10(?:[\^*]\d\d?|[³⁶⁹])"  # as blood counts have it
_UNIT = rf"[%％‰°$€£¥₹₩₽]|(?:{_COUNT}|[°/]?{_MEASURE}(?: Hg| H2O)?)(?:/(?:\d[\d.]* ?)?{_MEASURE})*\.?"
_PLAIN = {"–": "-", "٫": ".", **{chr(zero + n): str(n) for zero in (0x660, 0x6F0, 0x966) for n in range(10)}}
_CELL = (
    rf"^\s*'?(?P<limit>[<>≤≥]=?)?\s*(?P<before>[-+−(]*)(?P<currency>{_CURRENCY})?\s*"
    rf"(?P<number>[-−(]?{NUMERAL}\)?)(?P<plus>\+)?\s*(?P<unit>{_UNIT})?(?P<after>\)?-?)\s*$"
)
_START = (
    rf"^[\s'(+−-]*(?:[<>≤≥]|–\d|[\d&&[^0-9]]|{_CURRENCY}|[.,]?\d[\d.,'’\s]*[^\d.,'’\s:-])"  # a quick _CELL
)
_MULTIPLIERS = ("k", "mn", "mio", "bn")  # 1.2k beside 950 is no unit
_SAMPLE = 2_000


class Undressed(NamedTuple):
    """`cells` with only their numerals. `plain` has those that are numbers as they stand.

    `units` counts the cells in each unit, and `limits` those like <0.5.
    """

    cells: pl.Series
    plain: pl.Series
    units: Counter[str]
    limits: int = 0


def undressed(column: pl.Series, plain: pl.Series, missing: Sequence[str], *, lenient: bool) -> Undressed:
    """Unless `lenient`, a column of words gets only a glance, and cells in several units become words."""
    failed = column if not plain.count() else column.filter(plain.is_null())
    glance = failed.gather_every(1 + len(failed) // _SAMPLE)
    is_words = not lenient and len(failed) > len(column) // 2 and not glance.str.contains(_START).any()
    if is_words or (parts := _parts(failed, missing)).is_empty():
        return Undressed(column, plain, Counter())
    units: Counter[str] = Counter(
        dict(parts.drop_nulls("unit").group_by("unit").agg(pl.sum("rows")).sort("unit").rows())
    )
    bare = pl.concat_str("before", "number", "after")
    if len(units) > 1 and not lenient:
        bare = pl.when(pl.col("unit").is_null()).then(bare).otherwise(pl.lit("a word"))
    cells = column.replace(parts["cell"], parts.select(bare).to_series())
    limits = int(parts.drop_nulls("limit")["rows"].sum())
    return Undressed(cells, cells.cast(pl.Float64, strict=False), units, limits)


def _parts(cells: pl.Series, missing: Sequence[str]) -> pl.DataFrame:
    """A row for each distinct cell that has a unit, a limit, or digits or a minus of another kind."""
    cell, unit = pl.col("cell"), pl.coalesce("currency", "unit").str.to_lowercase().str.strip_suffix(".")
    unit = unit.str.replace_all(r"^[x×*] ?(10)| ", "${1}").str.replace(r"^(\p{L}{2,})s$", "${1}")  # 2 years
    plain = cell.str.replace_many(_PLAIN)
    listed = cell.str.strip_chars().str.to_lowercase().is_in([value.strip().lower() for value in missing])
    distinct = cells.filter(cells.str.contains(_START)).alias("cell").value_counts(name="rows")
    parts = distinct.with_columns(part=plain.str.extract_groups(_CELL)).unnest("part")
    parts = parts.filter(~listed, pl.col("currency").is_null() | pl.col("unit").is_null())
    parts = parts.with_columns(
        unit=unit.str.replace("µ", "μ", literal=True).replace(_SIGNS), limit=pl.coalesce("limit", "plus")
    )
    usable = ~pl.col("unit").is_in(_MULTIPLIERS) & (pl.col("unit").str.len_chars() <= MAX_UNIT)
    return parts.filter(
        usable.fill_null(pl.col("limit").is_not_null() | (pl.col("number").is_not_null() & (plain != cell)))
    )
