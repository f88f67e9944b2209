"""A table's cells, each read with no regard to the rest of its column."""

from __future__ import annotations

import logging
import re
from dataclasses import replace

import numpy as np

from unskew.base.text import listed
from unskew.data.labels import Labels
from unskew.data.limits import MAX_MAGNITUDE
from unskew.data.tables.cells import plain_values
from unskew.data.tables.columns import Columns
from unskew.data.tables.table import Table

log = logging.getLogger(__name__)

_NAMELESS = re.compile(r"unnamed \d+")  # such a column is read only if some row has a value in it


def cell_by_cell(table: Table) -> Table:
    """A cell is a plain number, a gap, or else a word. 1,234 is over a thousand, but for `data.decimal`."""
    own = table.stored.take(table.rows)
    if nameless := [name for name in own.values if _NAMELESS.fullmatch(name)]:
        log.warning(
            "Leaving out %s: a private job uses only columns that the header names.", listed(nameless)
        )
    values = {name: plain_values(own.text[name], table.spec) for name in own.values if name not in nameless}
    stored = Columns(own.text, values, own.lines, own.unit, {}, table.stored.warned, history=own.history)
    table = replace(table, stored=stored, rows=slice(None), private={})
    if table.spec.task_name != "regression" or not table.label:
        return table
    targets = plain_values(own.text[table.label], table.spec)
    if not (usable := np.abs(targets) < MAX_MAGNITUDE).all():
        log.warning("Leaving out %d rows whose target is not a plain number.", (~usable).sum())
    return replace(table, targets=Labels.numbers(targets[:, None])).take(usable)
