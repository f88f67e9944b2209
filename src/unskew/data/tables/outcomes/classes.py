"""A table's label, where it names classes."""

from __future__ import annotations

import logging
import re

import numpy as np
import polars as pl

from unskew.base.text import listed, printable
from unskew.data.labels import Labels, read_labels
from unskew.data.names import class_key, merged_codes, name_key, tidy_value
from unskew.data.schema import TrainedSpec
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, is_number
from unskew.data.tables.columns import Coded
from unskew.data.tables.history import Cells
from unskew.data.tables.outcomes.flags import FLAGS, check_blanks, count_blanks
from unskew.data.tables.outcomes.lists import refuse_lists
from unskew.data.tables.outcomes.targets import without_unlabelled
from unskew.data.tables.roles import ENOUGH, SAMPLE, spaced
from unskew.errors import InputError

log = logging.getLogger(__name__)

LABEL_NAMES = ("label", "class", "target", "y")
FEW_CLASSES = 50  # a column with more values is never guessed to be the label
_OUTCOME = re.compile(r"\b(label|class|target|outcome|diagnosis|species|result|survived|churn(ed)?|died)\b")


def label_column(cells: Cells, spec: DataSpec) -> str:
    text, source = cells.text, cells.source
    if spec.label_column:
        return cells.column(spec.label_column, "data.label").name
    if not spec.has_classes:
        raise InputError(
            f"Which column of {source} is to be predicted? Set data.label, to one of "
            f"{listed(text.columns[::-1], 12)}.",
            public="the job needs data.label",
        )
    unused = {
        name_key(name) for name in (*spec.ignore, *spec.use, *spec.files, spec.group, spec.text) if name
    }
    names = [name for name in text.columns if name_key(name) not in unused]
    named = [name for key in LABEL_NAMES for name in names if name_key(name) == key]
    for name in named[:1] + names[-1:] * (not (spec.derive or spec.use)):
        if could_be_label(text[name]) or (name in named and name_key(name) != "y"):
            if name not in named:
                _check_last(cells, names, spec)
            return name
    likely = [name for name in names if could_be_label(text[name])]
    raise InputError(
        f"Which column of {source} is to be predicted? Set data.label, to one of "
        f"{listed(likely or names, 12)}.",
        public="the job needs data.label",
    )


def _check_last(cells: Cells, names: list[str], spec: DataSpec) -> None:
    """Its place is enough in a file with no header. Elsewhere it needs a telling name, or no rival."""
    *others, last = names
    is_plain = spec.columns or last.startswith("column ") or _OUTCOME.search(spaced(last)) or not spec.detect
    rivals = [name for name in others if cells.text.height >= ENOUGH and could_be_label(cells.text[name])]
    if rivals and not is_plain:
        raise InputError(
            f"Which column of {cells.source} is to be predicted? Set data.label, to one of "
            f"{listed([last, *rivals], 12)}.",
            public="the job needs data.label",
        )
    log.info(
        "%s: data.label is not set, so the last column, %r, is it.", *map(printable, (cells.source, last))
    )


def could_be_label(cells: pl.Series) -> bool:
    """Few values and hardly a gap. The values must repeat, unless they are a handful that are no decimals."""
    keys = cells.head(SAMPLE).cast(pl.String).fill_null("").str.strip_chars().str.to_lowercase()
    if keys.n_unique() > FEW_CLASSES or keys.is_in(list(GAPS)).sum() > max(1, len(keys) // 10):
        return False
    has_decimals = keys.str.contains(r"\d[.,]0*[1-9]").any()
    return 2 * keys.n_unique() <= len(keys) or (len(keys) < ENOUGH and not has_decimals)


def read_classes(cells: Cells, label: str, spec: DataSpec) -> tuple[Labels, Cells]:
    """The labels of the rows that have one, and those rows. NA is a class if the job names it as one."""
    is_trained = isinstance(spec, TrainedSpec)
    named = (
        *(spec.classes or ()),
        *spec.relabel,
        *(spec.trained.classes if isinstance(spec, TrainedSpec) else ()),
    )
    gaps = (GAPS - set(map(class_key, named))) | set(map(class_key, spec.missing_in(label)))
    column = cells.text[label].cast(pl.String).fill_null("")
    spellings = [cell for cell in column.unique().head(100_000) if class_key(cell) in gaps]
    lacks = column.is_in(spellings) | (column == "") & ("" in gaps)
    if lacks.all():
        raise InputError(
            f"{cells.source}: the label column {printable(label)!r} is empty.", public="it has no labels"
        )
    if lacks.any() and not is_trained:
        _check_blanks(column, lacks, spec, cells.source)
    cells, column = without_unlabelled(cells, lacks.arg_true().to_numpy()), column.filter(~lacks)
    spellings = column.unique().sort().to_list()
    if not (spec.classes or "*" in spec.relabel or is_trained):
        _refuse_measurements(label, spellings, len(column), cells.source)
        _refuse_merged_codes(label, [cell for cell in spellings if cell not in spec.relabel], cells.source)
        if spec.task is None:
            refuse_lists(label, spellings, cells.source)
    codes = column.cast(pl.Enum(spellings)).to_physical().to_numpy()
    return read_labels(spellings, codes, spec, cells.source), cells


def _check_blanks(column: pl.Series, lacks: pl.Series, spec: DataSpec, source: str) -> None:
    """Among other classes than yes and no, empty cells are in doubt if they are most of the rows."""
    counts = Coded.of(column.filter(~lacks)).counts()
    flags = np.array([FLAGS.get(class_key(cell), np.nan) for cell in counts])
    is_flag = not np.isnan(flags).any()
    noes = [cell for cell, flag in zip(counts, flags, strict=True) if flag == 0]
    if is_flag and not flags.any():
        return
    others = sum(map(counts.__getitem__, noes)) if is_flag else counts.total()
    no = noes[0] if noes else "0" if set(counts) == {"1"} else "no"
    check_blanks(column.name, count_blanks(Coded.of(column.filter(lacks))), others, spec, source, no)


def _refuse_merged_codes(label: str, spellings: list[str], source: str) -> None:
    if merged := merged_codes(filter(is_number, spellings)):
        raise InputError(
            f"{source}: the labels {listed(merged, 3)} in {printable(label)!r} are one number, but may be "
            "two codes. Name both in data.relabel, alike or apart.",
            public="two of its labels may be one; see data.relabel",
        )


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
