"""A table's cells, each read with no regard to the rest of its column."""

from __future__ import annotations

import logging
import re
from dataclasses import replace

import numpy as np
import polars as pl

from unskew.base.text import listed
from unskew.data.labels import Labels
from unskew.data.limits import MAX_MAGNITUDE
from unskew.data.names import class_key, missing_numbers, name_key
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, Values
from unskew.data.tables.columns import Coded, Columns
from unskew.data.tables.table import Table

log = logging.getLogger(__name__)

_NAMELESS = re.compile(r"unnamed \d+")  # such a column is read only if some row has a value in it
_THOUSANDS = {".": r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$", ",": r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$"}


def cell_by_cell(table: Table) -> Table:
    """A cell is a plain number, a gap, or else a word. 1,234 is over a thousand, but for `data.decimal`."""
    own = table.stored.take(table.rows)
    if nameless := [name for name in own.values if _NAMELESS.fullmatch(name)]:
        log.warning(
            "Leaving out %s: a private job uses only columns that the header names.", listed(nameless)
        )
    values = {name: _values(own.text[name], table.spec) for name in own.values if name not in nameless}
    stored = Columns(own.text, values, own.lines, own.unit, {}, table.stored.warned)
    table = replace(table, stored=stored, rows=slice(None), private={})
    if table.spec.task_name != "regression" or not table.label:
        return table
    targets = _values(own.text[table.label], table.spec)
    if not (usable := np.abs(targets) < MAX_MAGNITUDE).all():
        log.warning("Leaving out %d rows whose target is not a plain number.", (~usable).sum())
    return replace(table, targets=Labels.numbers(targets[:, None])).take(usable)


def _values(column: pl.Series, spec: DataSpec) -> Values:
    coded, mark = Coded.of(column), spec.decimal or "."
    cell = pl.col("cell").str.replace_all("−", "-").str.strip_chars("$€£¥₹% ")
    whole = cell.str.replace_all("," if mark == "." else ".", "", literal=True)
    plain = pl.when(cell.str.contains(_THOUSANDS[mark])).then(whole).otherwise(cell).str.replace(",", ".")
    written = pl.DataFrame({"cell": column.cast(pl.String)})
    numbers = written.select(plain.cast(pl.Float64, strict=False)).to_series().to_numpy()
    missing = spec.missing_in(column.name)
    gaps = {*GAPS, *map(class_key, missing)}
    is_gap = coded.mapped(lambda text: class_key(text) in gaps, bool) | np.isin(
        numbers, missing_numbers(missing)
    )
    is_number = np.isfinite(numbers) & (name_key(column.name) not in map(name_key, spec.categorical))
    return np.where(is_gap, np.nan, np.where(is_number, numbers, np.inf))
