"""A table's target columns, for the tasks that have no classes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import listed, printable
from unskew.data.labels import Labels
from unskew.data.names import class_key
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, Values
from unskew.data.tables.columns import Coded
from unskew.data.tables.conventions import parse_columns
from unskew.data.tables.formats.delimited import Grid
from unskew.data.targets import TARGETS
from unskew.errors import InputError

log = logging.getLogger(__name__)

FLAGS = dict.fromkeys(("1", "true", "yes", "y"), 1.0) | dict.fromkeys(("0", "false", "no", "n"), 0.0)


def read_targets(
    text: pl.DataFrame, names: Sequence[str], lines: NDArray[Any], spec: DataSpec, source: str, grid: Grid
) -> tuple[Labels, NDArray[np.intp]]:
    """The targets in the columns `names`, of the rows that have them; and the rows that don't."""

    def where(row: int) -> str:
        return f"{source}, {grid.unit} {lines[row]}"

    kind, columns = TARGETS[spec.task_name], []
    time = names[0] if spec.task_name == "survival" else None
    for position, name in enumerate(names):
        is_flag = kind.is_flag(position)
        values = _flags(text[name], spec) if is_flag else _numbers(text, name, spec, where, grid.usual_mark)
        if len(wrong := np.flatnonzero(np.isinf(values) | ((values < 0) & (name == time)))):
            wanted = "1 or 0" if is_flag else "times from 0 up" if name == time else "numbers"
            remedy = "rename such values with data.relabel" if is_flag else "list it in data.missing"
            raise InputError(
                f"{where(wrong[0])}: for {spec.task_name}, column {printable(name)!r} must hold {wanted}, "
                f"but has {printable(str(text[name][int(wrong[0])]), 40)!r}. Correct it, or {remedy}.",
                public="its targets do not fit data.task",
            )
        columns.append(values)
    values = np.column_stack(columns)
    if not (usable := kind.is_usable(~np.isnan(values))).any():
        raise InputError(f"{source}: no row has a value in {listed(names)}.", public="it has no labels")
    if len(lacking := np.flatnonzero(~usable)):
        first = f"{grid.unit} {listed(map(str, lines[lacking[:5]]))}" + (", …" if len(lacking) > 5 else "")
        log.warning(
            "%s: left out %d of the rows for having no label (%s).", printable(source), len(lacking), first
        )
    return kind.read(source, values[usable], spec), lacking


def _flags(cells: pl.Series, spec: DataSpec) -> Values:
    """NaN for a gap, and infinity for what is neither yes nor no."""
    renamed = {class_key(old): class_key(new) for old, new in spec.relabel.items()}
    gaps = {*GAPS, *map(class_key, spec.missing_in(cells.name))} - set(renamed)

    def flag(cell: str) -> Any:
        key = class_key(cell)
        return np.nan if key in gaps else FLAGS.get(renamed.get(key, renamed.get("*", key)), np.inf)

    return Coded.of(cells).mapped(flag, np.float64)


def _numbers(
    text: pl.DataFrame, name: str, spec: DataSpec, where: Callable[[int], str], usual_mark: str | None
) -> Values:
    cells = text[name]
    # Only the other columns can tell what 12,500 is.
    unclear = cells.dtype == pl.String and (cells.str.contains(",").any() or usual_mark != ".")
    parsed = parse_columns(text if unclear else cells.to_frame(), spec, where, usual_mark)
    if len(units := parsed.conventions[name].units) > 1:
        raise InputError(
            f"{where(0).rpartition(', ')[0]}: column {printable(name)!r} has several units: {listed(units)}. "
            "Convert it to one.",
            public="its targets are in several units",
        )
    return parsed.values[name]
