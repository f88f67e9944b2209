"""The editions of the rules by which cells become numbers. A run keeps one, and so does its model.

Whatever changes the rows that a readable file gives belongs here, under a new edition. Sites on different
editions would train one model on two scales.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from unskew.data.spec import DataSpec
from unskew.data.tables import cells, conventions


class Rules(NamedTuple):
    parse: Callable[[pl.DataFrame, DataSpec, Callable[[int], str], str | None], cells.Parsed]
    as_shown: bool  # whether a cell is read as a spreadsheet shows it: 90% and 007, not 0.9 and ="007"
    checks_label: bool  # whether a label of measurements is refused
    skips_units: bool  # whether a row of units below the header is left out


_EDITIONS = {
    1: Rules(cells.parse_without_conventions, as_shown=False, checks_label=False, skips_units=False),
    2: Rules(conventions.parse_columns, as_shown=True, checks_label=True, skips_units=True),
}


def rules_of(spec: DataSpec) -> Rules:
    return _EDITIONS[spec.rules]
