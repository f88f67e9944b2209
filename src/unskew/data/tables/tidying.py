"""From a file's cells to a Table: naming the columns, finding the label, setting aside what is not data."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unskew.base.text import listed, printable
from unskew.data.labels import Labels
from unskew.data.limits import MAX_NAME_BYTES
from unskew.data.names import class_key, name_key, tidy
from unskew.data.raw import REASONS
from unskew.data.schema import CategoryColumn, NumberColumn, TrainedSpec, trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, GAPS_AMONG_NUMBERS, Convention, Parsed, Values, is_number
from unskew.data.tables.columns import Coded, Columns
from unskew.data.tables.conventions import parse_columns
from unskew.data.tables.date_parts import part_values, parts_of
from unskew.data.tables.dates import read_dates
from unskew.data.tables.doubts import refuse_misreadings
from unskew.data.tables.formats.delimited import Grid, check_width
from unskew.data.tables.header import HEAD
from unskew.data.tables.history import Cells
from unskew.data.tables.outcomes.classes import label_column, read_classes
from unskew.data.tables.outcomes.targets import read_targets
from unskew.data.tables.people import person_column
from unskew.data.tables.roles import SAMPLE, declared_roles, is_padded, is_serial, missing_codes, role_of
from unskew.data.tables.table import Table
from unskew.data.tables.times.durations import with_days
from unskew.errors import InputError

log = logging.getLogger(__name__)

_SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")
_FOOTER_ROWS = 10


def cells_from(grid: Grid, spec: DataSpec, source: str, *, labelled: bool) -> Cells:
    """Under their names, and without the lines that are no rows."""
    cells = Cells(named_cells(grid, source), grid.lines, source, grid.unit, grid.usual_mark)
    if grid.usual_mark is None or grid.unit == "line":  # typed columns have no blank lines or footers
        cells = cells.without(_clutter(cells.text, grid, spec, source, labelled))
    if not cells.text.height:
        raise InputError(f"{source} has a header but no rows.", public="its data has no rows")
    return cells


def table_from(cells: Cells, spec: DataSpec, *, labelled: bool) -> Table:
    """For an analysis it may have no rows: a site that dropped out would show that it has nobody."""
    cells = whole = replace(cells, text=with_days(cells.text, spec))
    if not spec.expressions:
        return _table(cells, whole, spec, labelled)
    from unskew.data.tables.views.view import cohort_views, nobody_meets

    for view in cohort_views(spec, predicting=isinstance(spec, TrainedSpec) and not labelled):
        cells = view(cells, spec)
    if not cells.history.is_outside:
        return _table(cells, whole, spec, labelled)
    try:
        return _table(cells, whole, spec, labelled).take([])
    except InputError:  # rows outside the cohort need not be fit for it
        raise nobody_meets(cells.source) from None


def _table(cells: Cells, whole: Cells, spec: DataSpec, labelled: bool) -> Table:
    is_trained = isinstance(spec, TrainedSpec)
    predicting = is_trained and not labelled
    label = label_column(cells, spec) if labelled and not spec.is_described else None
    targets = Labels.numbers(np.zeros((len(cells.lines), 1))) if spec.is_described else None
    if label:
        targets, cells = read_classes(cells, label, spec) if spec.has_classes else read_targets(cells, spec)
    person = None
    if spec.group and not predicting:
        person = cells.column(spec.group, "data.group").name
    elif spec.group is None and not predicting:  # of the whole file, so that every cohort has the same
        person = person_column(whole.text.drop(label or (), strict=False), spec, cells.source)
    parsed = _parsed(_features(cells, label, spec), spec, cells.where, cells.usual_mark)
    private = _private(cells.text, parsed, spec) if labelled and not trained_columns(spec) else {}
    private |= {person: "id"} if person and person in parsed.values and not is_trained else {}
    stored = Columns(
        cells.text, parsed.values, cells.lines, cells.unit, parsed.conventions, history=cells.history
    )
    table = Table(cells.source, targets, stored, slice(None), private, label, spec, person)
    if spec.detects and not spec.row_by_row:
        refuse_misreadings(table)
    return table


def _features(cells: Cells, label: str | None, spec: DataSpec) -> pl.DataFrame:
    """Unless `data.use` says otherwise, what the outcome is derived from would give it away."""
    if spec.text:  # nothing about the other columns is then worked out, or shared
        cells.column(spec.text, "data.text")
        return pl.DataFrame()
    for name in spec.files:
        cells.column(name, "data.files")
    if spec.files and not spec.use:
        return pl.DataFrame()
    own = {name_key(column.name): column for column in cells.text}
    if spec.use or (spec.is_analysed and not spec.is_described):
        for name in spec.use if label and not isinstance(spec, TrainedSpec) else ():
            cells.column(name, "[analysis]" if spec.is_analysed else "data.use")
        used = set(map(name_key, spec.use))
        return pl.DataFrame([column for key, column in own.items() if key in used])
    outcome = [name for name in (label, *spec.target_columns) if name]
    unused = set(map(name_key, (*spec.ignore, spec.group or "", *outcome)))
    behind = spec.sources_of(outcome)
    if label and (telling := [own[key].name for key in own if key in behind - unused]):
        log.info("%s: the outcome is derived from %s, which is thus no input.", cells.source, listed(telling))
    return pl.DataFrame([column for key, column in own.items() if key not in unused | behind])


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
        parsed.values[name] = dates.moments
        parsed.conventions[name] = Convention(date_order=dates.order, zones=dates.zones)
        parts |= part_values(listed_as[name_key(name)], dates.moments)
    return parsed._replace(values={name: parsed.values[name] for name in features.columns} | parts)


def _numbers(
    features: pl.DataFrame, spec: DataSpec, where: Callable[[int], str], usual_mark: str | None
) -> Parsed:
    """For a trained model, only its columns of numbers are read as numbers, whatever the others look like."""
    if not (known := trained_columns(spec)):
        return _with_codes(parse_columns(features, spec, where, usual_mark), spec)
    numbers = [column for column in features if isinstance(known.get(name_key(column.name)), NumberColumn)]
    parsed = parse_columns(pl.DataFrame(numbers), spec, where, usual_mark)
    for column in features:
        if isinstance(trained := known.get(name_key(column.name)), CategoryColumn):
            parsed.values[column.name] = _as_words(column, trained, spec)
        elif trained and trained.missing:
            values = parsed.values[column.name]
            parsed.values[column.name] = np.where(np.isin(values, trained.missing), np.nan, values)
        elif trained is None:
            parsed.values[column.name] = np.broadcast_to(np.inf, len(column))
    return parsed


def _with_codes(parsed: Parsed, spec: DataSpec) -> Parsed:
    told = declared_roles(spec)
    for name, values in parsed.values.items() if spec.detects and not spec.row_by_row else ():
        if name_key(name) not in told and (codes := missing_codes(values)):
            parsed.conventions[name] = parsed.conventions[name]._replace(codes=codes)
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
            serial = not written.unit and (
                is_serial(name, column, first=name == first) or (spec.detect and is_padded(text[name]))
            )
            roles[name] = (
                "id" if serial else role_of(name, column, written, partial(sampled, name), spec.detect)
            )
    return {name: role for name, role in roles.items() if role in REASONS}
