"""Cells that would be read as numbers or gaps, though they probably mean something else."""

from __future__ import annotations

import re

import numpy as np
import polars as pl

from unskew.base.text import listed, printable
from unskew.data.names import class_key, merged_codes, name_key
from unskew.data.schema import CategoryColumn, NumberColumn, trained_columns
from unskew.data.tables.cells import Unsettled
from unskew.data.tables.roles import ENOUGH, few_strays, spaced
from unskew.data.tables.table import Table
from unskew.errors import InputError

_RESULT = re.compile(  # what a laboratory writes for an amount beyond what it can measure
    r"neg(ative)?|pos(itive)?|not? ?detect\w*|undetect\w*|tnd|traces?|high|low|hi|lo|tntc"
    r"|[ab]l?l?(oq|q|od|dl)"
    r"|(below|above|under|over)\b.*|[<>≤≥] ?[a-z]+",
    re.IGNORECASE,
)
_CODES = re.compile(r"\b(icd|dx|diag|diagnosis|code|proc|procedure)\d*\b")
_TIMES = re.compile(r"d|day|w|wk|week|mo|mon|month|h|hr|hour")
_FAR, _OUT_OF_REACH = 4, 6  # standard deviations
_LEAST_FACTOR = 2  # between units


def refuse_misreadings(table: Table) -> None:
    """Of a whole file, before its rows are dealt out or held back."""
    trained = trained_columns(table.spec)
    for name, values in table.stored.values.items():
        written = table.convention(name)
        if isinstance(column := trained.get(name_key(name)), NumberColumn):
            _check_percent(table, name, column)
            _check_scale(table, name, column)
        elif column:
            _check_spellings(table, name, column)
        elif trained or name in table.private or name not in table.stored.text.schema:
            continue
        elif name_key(name) in map(name_key, table.spec.categorical) or not few_strays(
            words := int(np.isinf(values).sum()), int(np.isfinite(values).sum())
        ):
            _check_codes(table, name)
        else:
            if _CODES.search(spaced(name)) and name_key(name) not in map(name_key, table.spec.numeric):
                _check_codes(table, name)
            if words and not written.is_coded:
                _check_words(table, name)
            if len(written.units) == 1 and not (written.unit or written.is_coded):
                _check_stray_unit(table, name, written.units[0])


def _check_codes(table: Table, name: str) -> None:
    if (cells := table.stored.text[name]).dtype != pl.String:
        return
    distinct = cells.drop_nulls().unique()
    if merged := merged_codes(distinct.filter(distinct.str.contains(r"^\s*\d*[.,]\d+\s*$")).to_list()):
        shown = printable(name)
        raise Unsettled(
            f"{table.name}: column {shown!r} has {listed(merged, 3)}, which are one number, but may be two "
            f"""codes. To keep them apart, set data.derive = {{ "{shown}" = "'c' || \\"{shown}\\"" }}; if """
            "they are amounts, list the column only in data.numeric.",
            public="two codes in one of its columns may be one",
            guess={"ignore": [name]},
            why=f"{merged[0]} may be two codes",
        )


def _check_words(table: Table, name: str) -> None:
    """As gaps, the lowest or highest values would be taken for average ones."""
    words = table.take(np.isinf(table.stored.values[name])).value_counts(name)
    if results := sorted(filter(_RESULT.fullmatch, words)):
        raise Unsettled(
            f"{table.name}: column {printable(name)!r} has {listed(results, 3)} among its numbers, which is "
            "a result and no gap. Give it a number, with `recode` in the site's data file; or list it in "
            "data.missing.",
            public="it has results in words in a column of numbers",
            guess={"ignore": [name]},
            why=f"it has results in words, such as {printable(results[0], 20)}",
        )


def _check_stray_unit(table: Table, name: str, unit: str) -> None:
    """Who writes a unit in a few cells often marks an exception: 6 months among ages, 180 lb among kilos."""
    values, cells = table.stored.values[name], table.stored.text[name].cast(pl.String)
    has_unit = cells.str.contains(r"[^\d\s.,'’<>=≤≥()+−eE-]").fill_null(False).to_numpy()
    own, bare = values[has_unit & np.isfinite(values)], values[~has_unit & np.isfinite(values)]
    if unit in name_key(name) or not (len(own) and len(bare)):
        return
    is_apart = len(bare) >= 20 and not bare.min() <= np.median(own) <= bare.max()
    if (_TIMES.fullmatch(unit) and "age" in name_key(name)) or is_apart:
        row = int(np.argmax(has_unit & np.isfinite(values)))
        raise Unsettled(
            f"{table.name}, {table.stored.unit} {table.lines[row]}: column {printable(name)!r} has "
            f"{printable(cells[row])!r} among numbers that seem to be in another unit. Write all in one, or "
            "list the column in data.ignore.",
            public="one of its columns is in several units",
            guess={"ignore": [name]},
            why=f"only some of its cells are in {printable(unit)}",
        )


def _check_percent(table: Table, name: str, column: NumberColumn) -> None:
    if column.unit != "%" or table.convention(name).units:
        return
    sizes = np.abs(table.numbers(name, strict=False))
    sizes = sizes[sizes > 0]
    if len(sizes) and sizes.max() <= 1 < column.mean - (_FAR if len(sizes) < 20 else 1) * column.std:
        raise InputError(
            f"{table.name}: column {printable(name)!r} is in percent for the model, but has only fractions "
            "here. Write 0.9 as 90 or 90%.",
            public="it has fractions where the model takes percent",
        )


def _check_scale(table: Table, name: str, column: NumberColumn) -> None:
    """One very ill patient must get an answer; a whole file of them is likelier to be in another unit."""
    values = table.numbers(name, strict=False)
    values = values[~np.isnan(values)]
    is_far = np.abs(values - column.mean) > _OUT_OF_REACH * column.std
    if column.date or len(values) < ENOUGH or is_far.mean() < 0.95 or not column.mean:
        return
    if not 1 / _LEAST_FACTOR < (middle := float(np.median(values))) / column.mean < _LEAST_FACTOR:
        _refuse_unlike(table, name, f"is around {middle:.4g}, but was around {column.mean:.4g} in training")


def _check_spellings(table: Table, name: str, column: CategoryColumn) -> None:
    """One new value may be a new ward. Several, and no known one, are another coding."""
    counts, known = table.value_counts(name), set(map(class_key, column.categories))
    if (
        counts.total() >= ENOUGH
        and 1 < len(counts) <= len(known)
        and known.isdisjoint(map(class_key, counts))
    ):
        _refuse_unlike(
            table,
            name,
            f"has {listed(sorted(counts), 4)}, but had {listed(column.categories, 4)} in training",
        )


def _refuse_unlike(table: Table, name: str, problem: str) -> None:
    if name_key(name) not in map(name_key, table.spec.differs):
        raise InputError(
            f"{table.name}: column {printable(name)!r} {problem}. Convert or recode it, as a site's data "
            "file can. If it really differs, give `predict` or `evaluate` its name as --differs.",
            public="one of its columns is in another unit or coding than the model's",
        )
