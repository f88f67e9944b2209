"""The counts of Table 1: each level and each column's gaps, for everybody and by group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from unskew.analyses.disclosure.gates import FEW, UNDER_FIVE, UNDER_TWENTY, Gate, Passed, Range
from unskew.analyses.disclosure.overlap import Covered
from unskew.analyses.disclosure.suppression import withheld
from unskew.analyses.study import CohortRows, Ints, Mask, StudyContext
from unskew.data.names import name_key
from unskew.data.schema import CategoryColumn, NumberColumn


class Variable(NamedTuple):
    """A column, and its cells in each row of the table: its levels, or for numbers filled and missing."""

    column: NumberColumn | CategoryColumn
    cells: slice


def variables(study: StudyContext) -> Iterator[Variable]:
    start = 0
    for column in study.schema.columns:
        is_part = isinstance(column, NumberColumn) and column.part
        if not is_part and name_key(column.name) != name_key(study.analysis.by or ""):
            width = len(study.levels(column.name)) if isinstance(column, CategoryColumn) else 2
            yield Variable(column, slice(start, start := start + width))


class CellSizes(Covered[Ints], Gate):
    """Whether each cell has a few people; then whether it has five; then whether everybody's has twenty."""

    kind = "query.cells"
    analyses = ("describe",)

    def table_shape(self, study: StudyContext) -> tuple[int, int]:
        return 1 + len(self.selection.groups), max((own.cells.stop for own in variables(study)), default=0)

    def barred(self, study: StudyContext) -> list[Range]:
        rows, width = self.table_shape(study)
        return [FEW] * (rows * width) + [UNDER_FIVE] * (rows * width) + [UNDER_TWENTY] * width

    def counts(self, cohort: CohortRows) -> Ints:
        people = self.table(rows := self.rows(cohort), rows.people_by)
        return np.vstack([people, people, people[:1]])

    def table(self, rows: CohortRows, count: Callable[[Ints, int], Ints]) -> Ints:
        table, groups = np.zeros(self.table_shape(rows.study), np.int64), len(self.selection.groups)
        for column, cells in variables(rows.study):
            is_number, width = isinstance(column, NumberColumn), cells.stop - cells.start
            codes = 1 - rows.filled(column.name) if is_number else rows.codes(column.name)
            table[0, cells] = count(codes, width)
            if groups:
                by_group = count(self.selection.places(rows) * width + codes, groups * width)
                table[1:, cells] = by_group.reshape(groups, width)
        return table

    def hidden(self, passed: Mask, study: StudyContext) -> Mask:
        rows, width = self.table_shape(study)
        not_few, many, twenty = np.split(passed.reshape(2 * rows + 1, width), [rows, 2 * rows])
        hidden = np.zeros((rows, width), bool)
        for _, cells in variables(study):
            if not not_few[:, cells].all():
                hidden[:, cells] = withheld(~not_few[:, cells], many[:, cells], ~twenty[0, cells])
        return hidden


class CellCounts(Covered[Ints]):
    """The rows in each cell that is not withheld."""

    kind = "query.counts"
    reveals = (
        "the pooled count of each level and of each column's gaps, by group, but none of one to four people"
        " and none that would give such a count back"
    )
    analyses = ("describe",)
    is_whole = True

    cells: Passed[CellSizes]

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return self.cells.gate.table_shape(study)

    def values(self, cohort: CohortRows) -> Ints:
        gate = self.cells.gate
        table = gate.table(gate.rows(cohort), lambda codes, width: np.bincount(codes, minlength=width))
        return table * ~gate.hidden(self.cells.checked(cohort), cohort.study)
