"""A table's target columns, for the tasks that have no classes."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import listed, printable
from unskew.data.labels import Labels
from unskew.data.names import name_key
from unskew.data.raw import fingerprint
from unskew.data.schema import TrainedSpec
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import Unsettled, Values
from unskew.data.tables.conventions import parse_among
from unskew.data.tables.history import Cells
from unskew.data.tables.outcomes.flags import read_flags
from unskew.data.tables.outcomes.lists import read_lists
from unskew.data.tables.roles import missing_codes
from unskew.data.targets import TARGETS
from unskew.errors import InputError

log = logging.getLogger(__name__)

UNLABELLED = "no outcome"  # a reason in `History.dropped`


def read_targets(cells: Cells, spec: DataSpec) -> tuple[Labels, Cells]:
    """The targets of the rows that have them, and those rows."""
    if spec.task_name == "survival":
        _check_survival(cells, spec)
    kind = TARGETS[spec.task_name]
    columns = [cells.column(n, "data.time" if n == spec.time else "data.label") for n in spec.target_columns]
    if kind.in_cells:
        return _of_texts(columns[0], cells)
    if spec.lists_labels:
        values = read_lists(columns[0], spec, cells.source)
    else:
        values = np.column_stack([_values(c, cells, spec, at) for at, c in enumerate(columns)])
    if not (usable := kind.is_usable(~np.isnan(values))).any():
        names = listed(column.name for column in columns)
        raise InputError(f"{cells.source}: no row has a value in {names}.", public="it has no labels")
    return kind.read(cells.source, values[usable], spec), without_unlabelled(cells, np.flatnonzero(~usable))


def _of_texts(column: pl.Series, cells: Cells) -> tuple[Labels, Cells]:
    """Only an empty cell is a gap: "None" may well be a response."""
    texts = [text.encode() for text in column.cast(pl.String).fill_null("").str.strip_chars()]
    values = np.array([(len(text), fingerprint(text) >> 1) for text in texts], np.int64).reshape(-1, 2)
    if not (usable := values[:, 0] > 0).any():
        raise InputError(
            f"{cells.source}: no row has a value in {listed([column.name])}.", public="it has no labels"
        )
    return Labels.numbers(values[usable]), without_unlabelled(cells, np.flatnonzero(~usable))


def without_unlabelled(cells: Cells, rows: NDArray[Any]) -> Cells:
    if len(rows):
        first = f"{cells.unit} {listed(map(str, cells.lines[rows[:5]]))}" + (", …" if len(rows) > 5 else "")
        log.warning(
            "%s: left out %d of the rows for having no label (%s).", printable(cells.source), len(rows), first
        )
        given = cells.text if cells.history.given is None else cells.history.given
        cells = replace(cells, history=replace(cells.history, unlabelled=given[rows]))
    return cells.without(rows, UNLABELLED)


def _check_survival(cells: Cells, spec: DataSpec) -> None:
    if spec.time is None:
        raise InputError(
            f"Which column of {cells.source} says how long a row was followed? Set data.time.",
            public="the job needs data.time",
        )
    # A trial's ADTTE file has a row for each patient and endpoint.
    if (name := cells.find("PARAMCD")) and len(kinds := cells.text[name].drop_nulls().unique().sort()) > 1:
        endpoints = kinds.cast(pl.String).to_list()
        where = "PARAMCD = '{}'".format("OS" if "OS" in endpoints else endpoints[0].replace("'", "''"))
        raise Unsettled(
            f"{cells.source} holds several endpoints ({listed(endpoints)}). Choose one, as in "
            f'data.where = "{printable(where)}".',
            public="it holds several endpoints; see data.where",
            guess={"where": where},
            why=f"one of the endpoints {listed(endpoints)}",
        )


def _values(column: pl.Series, cells: Cells, spec: DataSpec, position: int) -> Values:
    is_flag = TARGETS[spec.task_name].is_flag(position)
    is_time = spec.task_name == "survival" and not is_flag
    values = read_flags(column, spec, cells.source) if is_flag else _numbers(column, cells, spec)
    if len(wrong := np.flatnonzero(np.isinf(values) | ((values < 0) & is_time))):
        wanted = "1 or 0" if is_flag else "times from 0 up" if is_time else "numbers"
        remedy = "rename such values with data.relabel" if is_flag else "list it in data.missing"
        raise InputError(
            f"{cells.where(wrong[0])}: for {spec.task_name}, column {printable(column.name)!r} must hold "
            f"{wanted}, but has {printable(str(column[int(wrong[0])]), 40)!r}. Correct it, or {remedy}.",
            public="its targets do not fit data.task",
        )
    return values


def _numbers(column: pl.Series, cells: Cells, spec: DataSpec) -> Values:
    values, written = parse_among(column, cells.text, spec, cells.where, cells.usual_mark)
    if len(written.units) > 1:
        raise InputError(
            f"{cells.source}: column {printable(column.name)!r} has several units: {listed(written.units)}. "
            "Convert it to one.",
            public="its targets are in several units",
        )
    is_told = (
        isinstance(spec, TrainedSpec)
        or spec.row_by_row
        or not spec.detects
        or name_key(column.name) in map(name_key, spec.numeric)
    )
    if not is_told and (codes := [f"{code:.15g}" for code in missing_codes(values)]):
        raise Unsettled(
            f"{cells.source}: column {printable(column.name)!r} has {listed(codes)}, far from its other "
            "values. If that means unknown, list it in data.missing. If it is real, list the column in "
            "data.numeric.",
            public="its targets seem to have a code for unknown; see data.missing",
            guess={"missing": {column.name: codes}},
            why="a guess: such codes mean unknown",
        )
    return values
