"""From a file's cells to a Table: naming the columns, finding the label, setting aside what is not data."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import listed, printable
from unskew.data.labels import Labels, read_labels
from unskew.data.limits import MAX_NAME_BYTES
from unskew.data.names import class_key, name_key, nearest_name, tidy, tidy_value
from unskew.data.raw import REASONS
from unskew.data.schema import CategoryColumn, NumberColumn, TrainedSpec, trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, GAPS_AMONG_NUMBERS, Convention, Parsed, Values, is_number
from unskew.data.tables.columns import Coded, Columns
from unskew.data.tables.conventions import parse_columns
from unskew.data.tables.date_parts import part_values, parts_of
from unskew.data.tables.dates import read_dates
from unskew.data.tables.formats.delimited import Grid, check_width
from unskew.data.tables.header import HEAD
from unskew.data.tables.roles import ENOUGH, SAMPLE, declared_roles, is_serial, role_of
from unskew.data.tables.table import Table
from unskew.data.tables.targets import read_targets
from unskew.errors import InputError

log = logging.getLogger(__name__)

LABEL_NAMES = ("label", "class", "target", "y")
FEW_CLASSES = 50  # a column with more values is never guessed to be the label

_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_FOOTER_ROWS = 10


def table_from(grid: Grid, spec: DataSpec, source: str, *, labelled: bool) -> Table:
    text, lines = named_cells(grid, source), grid.lines
    if grid.usual_mark is None or grid.unit == "line":  # typed columns have no blank lines or footers
        text, lines = _without(text, lines, _clutter(text, grid, spec, source, labelled))
    if not text.height:
        raise InputError(f"{source} has a header but no rows.", public="its data has no rows")
    label = _label_column(text, spec, source) if labelled else None
    targets = None
    if label:
        if spec.group:
            _column(text, spec.group, "group", source)
        if spec.has_classes:
            text, lines = _without(text, lines, _unlabelled(text[label], lines, spec, source, grid.unit))
            targets = _labels(text[label], spec, source)
        else:
            targets, lacking = read_targets(
                text, _target_columns(text, spec, source), lines, spec, source, grid
            )
            text, lines = _without(text, lines, lacking)

    unused = {name_key(name) for name in (*spec.ignore, spec.group, label, *spec.target_columns) if name}
    if spec.text:  # nothing about the other columns is then worked out, or shared
        _column(text, spec.text, "text", source)
        unused = set(map(name_key, text.columns))
    features = pl.DataFrame([column for column in text if name_key(column.name) not in unused])
    parsed = _parsed(features, spec, lambda row: f"{source}, {grid.unit} {lines[row]}", grid.usual_mark)
    private = _private(text, parsed, spec) if labelled and not trained_columns(spec) else {}
    stored = Columns(text, parsed.values, lines, grid.unit, parsed.conventions)
    return Table(source, targets, stored, slice(None), private, label, spec)


def _parsed(
    features: pl.DataFrame, spec: DataSpec, where: Callable[[int], str], usual_mark: str | None
) -> Parsed:
    """In the file's order, and then the parts of its dates."""
    listed_as = {name_key(name): name for name in spec.dates}
    columns = [column for column in features if name_key(column.name) in listed_as]
    if not columns:
        return _numbers(features, spec, where, usual_mark)
    if taken := [name for name in features.columns if name_key(name) in parts_of(spec.dates)]:
        raise InputError(
            f"data.dates makes a column {listed(taken)} of its own. Rename the file's, or ignore it.",
            public="one of its columns has the name of a part of a date",
        )
    others = pl.DataFrame([column for column in features if name_key(column.name) not in listed_as])
    parsed, parts = _numbers(others, spec, where, usual_mark), dict[str, Values]()
    for name, dates in read_dates(columns, spec, where).items():
        parsed.values[name], parsed.conventions[name] = dates.moments, Convention(date_order=dates.order)
        parts |= part_values(listed_as[name_key(name)], dates.moments)
    return parsed._replace(values={name: parsed.values[name] for name in features.columns} | parts)


def _numbers(
    features: pl.DataFrame, spec: DataSpec, where: Callable[[int], str], usual_mark: str | None
) -> Parsed:
    """For a trained model, only its columns of numbers are read as numbers, whatever the others look like."""
    if not (known := trained_columns(spec)):
        return parse_columns(features, spec, where, usual_mark)
    numbers = [column for column in features if isinstance(known.get(name_key(column.name)), NumberColumn)]
    parsed = parse_columns(pl.DataFrame(numbers), spec, where, usual_mark)
    for column in features:
        if isinstance(trained := known.get(name_key(column.name)), CategoryColumn):
            parsed.values[column.name] = _as_words(column, trained, spec)
        elif trained is None:
            parsed.values[column.name] = np.broadcast_to(np.inf, len(column))
    return parsed


def _as_words(column: pl.Series, trained: CategoryColumn, spec: DataSpec) -> Values:
    """Such words as "none" are gaps, unless training found them to be categories."""
    gaps = {*GAPS, *GAPS_AMONG_NUMBERS, *map(class_key, spec.missing_in(column.name))}
    gaps -= set(map(class_key, trained.categories))
    return np.where(Coded.of(column).mapped(lambda cell: class_key(cell) in gaps, bool), np.nan, np.inf)


def named_cells(grid: Grid, source: str) -> pl.DataFrame:
    """Columns with neither a name nor a value are dropped."""
    check_width(len(grid.names), source)
    columns = []
    for index, (name, cells) in enumerate(zip(map(tidy, grid.names), grid.cells, strict=True)):
        if name or (cells.cast(pl.String).str.strip_chars() != "").any():
            columns.append(cells.alias(_usable(name) or f"unnamed {index}"))
    keys = Counter(name_key(column.name) for column in columns)
    if repeated := [key for key, count in keys.items() if count > 1]:
        raise InputError(
            f"{source} has more than one column named {listed(repeated)}. Give each its own name; if the "
            "file has no header, name them in data.columns.",
            public="it has two columns of one name",
        )
    return pl.DataFrame(columns)


def _usable(name: str) -> str:
    half = MAX_NAME_BYTES // 2
    if len(name) > MAX_NAME_BYTES:  # such as a survey's questions, which differ at one end or the other
        name = f"{name[: half - 1]}…{name[-half:]}"
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))  # to polars
    return f"({name})" if is_pattern else name


def _without(
    text: pl.DataFrame, lines: NDArray[Any], rows: NDArray[Any]
) -> tuple[pl.DataFrame, NDArray[Any]]:
    if not len(rows):
        return text, lines
    kept = np.ones(len(lines), bool)
    kept[rows] = False
    return text.filter(kept), lines[kept]


def _clutter(text: pl.DataFrame, grid: Grid, spec: DataSpec, source: str, labelled: bool) -> NDArray[Any]:
    """Empty rows, repeats of the header, and notes or totals below the table.

    A trained model answers every row, even an empty one. It is spared only the lines that are no rows.
    """
    first, lines, unit = text[:, 0], grid.lines, grid.unit
    blank = (first.is_null() | first.str.starts_with(" ") | (first == "")).arg_true()
    alike = (first == first.name).arg_true()
    for column in text:
        blank = blank.filter(column.gather(blank).fill_null("").str.strip_chars() == "")
        if not len(blank):
            break
    repeats = alike.filter(text[:, -1].gather(alike).str.strip_chars() == text.columns[-1]).to_list()

    footer: list[int] = []
    for row in range(text.height - 1, max(0, text.height - 1 - _FOOTER_ROWS), -1):
        cells = [cell.strip() for cell in text.row(row) if cell and cell.strip()]
        if not cells:
            continue
        is_note = len(cells) == 1 and text.width > 2 and first[row] is not None and not is_number(cells[0])
        if not (is_note or cells[0].casefold().rstrip(":") in _SUMMARIES):
            break
        if any((column == cells[0]).sum() > 1 for column in text):  # a category, then
            break
        footer.append(row)
    if isinstance(spec, TrainedSpec) and labelled:
        labels = [column for column in text if name_key(column.name) == name_key(spec.label_column or "")]
        classes = set(map(class_key, (*spec.trained.classes, *spec.relabel)))
        footer = [row for row in footer if not any(class_key(each[row] or "") in classes for each in labels)]
    elif isinstance(spec, TrainedSpec):
        blank = blank.filter(np.isin(lines[blank.to_numpy()], grid.loose))
        footer = [row for row in footer if lines[row] in grid.loose]
    units = [0] * (
        not spec.verbatim and 0 not in repeats and not trained_columns(spec) and _starts_with_units(text)
    )
    skipped = {
        "a row of units": units,
        "the header again": repeats,
        "a note or total below the table": footer[::-1],
    }
    for what, rows in skipped.items():
        if rows:
            log.warning(
                "%s: skipped %s %s, %s.", printable(source), unit, listed(map(str, lines[rows])), what
            )
    return np.array([*blank, *units, *repeats, *footer], dtype=np.intp)


def _starts_with_units(text: pl.DataFrame) -> bool:
    """Whether the first row has words or dashes above several columns of numbers, and nothing that recurs."""
    over_numbers = 0
    for cell, *below in (column.fill_null("").str.strip_chars() for column in text.head(HEAD)):
        if cell.lower() not in GAPS:
            if cell in below or re.match(r"\W*\d", cell):
                return False
            over_numbers += 2 * sum(map(is_number, below[:20])) > len(below[:20])
    return over_numbers > 1


def _column(text: pl.DataFrame, name: str, key: str, source: str) -> str:
    for own in text.columns:
        if name_key(own) == name_key(name):
            return own
    remedy = nearest_name(name, text.columns)
    if text.columns[0] == "column 1":
        remedy = f"it has no header, so set data.columns, or use 'column 1' to {text.columns[-1]!r}."
    raise InputError(
        f"data.{key} is {printable(name)!r}, but {source} has no such column; {remedy}",
        public=f"it lacks the column named in data.{key}",
    )


def _target_columns(text: pl.DataFrame, spec: DataSpec, source: str) -> list[str]:
    if spec.task_name == "survival" and spec.time is None:
        raise InputError(
            f"Which column of {source} says how long a row was followed? Set data.time.",
            public="the job needs data.time",
        )
    return [
        _column(text, name, "time" if name == spec.time else "label", source) for name in spec.target_columns
    ]


def _label_column(text: pl.DataFrame, spec: DataSpec, source: str) -> str:
    if spec.label_column:
        return _column(text, spec.label_column, "label", source)
    if not spec.has_classes:
        raise InputError(
            f"Which column of {source} is to be predicted? Set data.label, to one of "
            f"{listed(text.columns[::-1], 12)}.",
            public="the job needs data.label",
        )
    unused = {name_key(name) for name in (*spec.ignore, spec.group, spec.text) if name}
    names = [name for name in text.columns if name_key(name) not in unused]
    named = [name for key in LABEL_NAMES for name in names if name_key(name) == key]
    for name in named[:1] + names[-1:]:
        if could_be_label(text[name]) or (name in named and name_key(name) != "y"):
            if name not in named:
                log.warning(
                    "%s: data.label is not set, so the last column, %r, is the label.",
                    printable(source),
                    printable(name),
                )
            return name
    likely = [name for name in names if could_be_label(text[name])]
    raise InputError(
        f"Which column of {source} is to be predicted? Set data.label, to one of "
        f"{listed(likely or names, 12)}.",
        public="the job needs data.label",
    )


def could_be_label(cells: pl.Series) -> bool:
    """Few values and hardly a gap. The values must repeat, unless they are a handful that are no decimals."""
    keys = cells.head(SAMPLE).cast(pl.String).fill_null("").str.strip_chars().str.to_lowercase()
    if keys.n_unique() > FEW_CLASSES or keys.is_in(list(GAPS)).sum() > max(1, len(keys) // 10):
        return False
    has_decimals = keys.str.contains(r"\d[.,]0*[1-9]").any()
    return 2 * keys.n_unique() <= len(keys) or (len(keys) < ENOUGH and not has_decimals)


def _unlabelled(
    cells: pl.Series, lines: NDArray[Any], spec: DataSpec, source: str, unit: str
) -> NDArray[Any]:
    """The rows with a gap for a label. NA is a class if the job names it as one."""
    gaps = GAPS - set(map(class_key, (*(spec.classes or ()), *spec.relabel)))
    gaps |= set(map(class_key, spec.missing_in(cells.name)))
    cells = cells.cast(pl.String)
    distinct = cells.drop_nulls().unique()
    spellings = [cell for cell in distinct.head(100_000) if class_key(cell) in gaps | {""}]
    rows = (cells.is_null() | cells.is_in(spellings) if spellings else cells.is_null()).arg_true().to_numpy()
    if len(rows) == len(cells):
        raise InputError(
            f"{source}: the label column {printable(cells.name)!r} is empty.", public="it has no labels"
        )
    if len(rows):
        where = f"{unit} {listed(map(str, lines[rows[:5]]))}" + (", …" if len(rows) > 5 else "")
        log.warning(
            "%s: left out %d of the rows for having no label (%s).", printable(source), len(rows), where
        )
    return rows


def _labels(cells: pl.Series, spec: DataSpec, source: str) -> Labels:
    cells = cells.cast(pl.String)
    spellings = cells.unique().sort().to_list()
    if not (spec.classes or "*" in spec.relabel or trained_columns(spec)):
        _refuse_measurements(cells.name, spellings, len(cells), source)
    return read_labels(spellings, cells.cast(pl.Enum(spellings)).to_physical().to_numpy(), spec, source)


def _refuse_measurements(label: str, spellings: list[str], rows: int, source: str) -> None:
    """Numbers that seldom repeat. Whole ones up to the limit on classes may well number the classes."""
    if len(spellings) <= max(ENOUGH, min(rows // 5, 1_000)):
        return
    sample = [tidy_value(spelling) for spelling in spellings[:: 1 + len(spellings) // 1_000]]
    measured = [cell for cell in sample if is_number(cell) and not re.fullmatch(r"-?\d{1,4}|10000", cell)]
    if 2 * len(measured) > len(sample):
        raise InputError(
            f"{source}: the label {printable(label)!r} has {len(spellings):,} different values in {rows:,} "
            f'rows, such as {listed(measured[:3])}. To predict measurements, set data.task = "regression". '
            "If they are classes, list them in data.classes; otherwise check data.label.",
            public="its label looks like measurements; see data.task",
        )


def _private(text: pl.DataFrame, parsed: Parsed, spec: DataSpec) -> dict[str, str]:
    told, first, values = declared_roles(spec), text.columns[0], parsed.values

    def sampled(name: str) -> Counter[str]:
        filled, chosen = np.flatnonzero(~np.isnan(values[name])), np.zeros(text.height, bool)
        chosen[filled[:: 1 + len(filled) // SAMPLE]] = True  # to gather would copy the whole column first
        return Coded.of(text[name].filter(chosen)).counts()

    roles = {}
    for name, column in values.items():
        if name_key(name) not in told:
            written = parsed.conventions.get(name, Convention())
            serial = not written.unit and is_serial(name, column, first=name == first)
            roles[name] = "id" if serial else role_of(name, column, written, partial(sampled, name))
    return {name: role for name, role in roles.items() if role in REASONS}
