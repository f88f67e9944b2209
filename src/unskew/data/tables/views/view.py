"""The `View` seam, with the steps of a site's data file and of a job's cohort."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np
import polars as pl

from unskew.base.settings import Part
from unskew.base.text import listed, printable
from unskew.data.expressions import Kind, columns_in, in_order
from unskew.data.names import class_key, name_key, tidy
from unskew.data.schema import TrainedSpec
from unskew.data.spec import DataSpec
from unskew.data.tables.history import OUTSIDE, Cells
from unskew.data.tables.people import identifies
from unskew.data.tables.views.evaluation import Branch, evaluate
from unskew.data.tables.views.operands import Operands, as_text, mapped
from unskew.errors import InputError

log = logging.getLogger(__name__)


class View(Part):
    """One step from a source's cells to the study's. `key` is where it was asked for, for messages."""

    key: str

    @abstractmethod
    def __call__(self, cells: Cells, spec: DataSpec) -> Cells: ...


class Rename(View):
    """Gives columns the study's names, all at once, so that two may swap."""

    name: str = "rename"
    names: dict[str, str]

    def __call__(self, cells: Cells, spec: DataSpec) -> Cells:
        new = {cells.column(old, self.key).name: tidy(name) for old, name in self.names.items()}
        keys = [name_key(new.get(name, name)) for name in cells.text.columns]
        if twice := [name for name in new.values() if not name or keys.count(name_key(name)) > 1]:
            raise InputError(
                f"{cells.source}: {self.key} makes two columns named {listed(twice)!r}. Rename the other "
                "too.",
                public="it has two columns of one name",
            )
        history = replace(cells.history, former={name: old for old, name in new.items()})
        return replace(cells, text=cells.text.rename(new), history=history)


class Recode(View):
    """Gives a column's values the study's spellings. `*` stands for all others but the empty."""

    name: str = "recode"
    column: str
    values: dict[str, str]

    def __call__(self, cells: Cells, spec: DataSpec) -> Cells:
        by_key = {class_key(old): new for old, new in self.values.items()}

        def recoded(cell: str) -> str:
            other = by_key.get("*", cell) if class_key(cell) else cell
            return self.values.get(cell, by_key.get(class_key(cell), other))

        written = as_text(cells.column(self.column, self.key)).fill_null("")
        return cells.with_column(self.column, mapped(written, recoded).replace("", None))


class _Expression(View):
    """A job's expression is `guarded`: it reads no ID, and its branches are kept to be counted."""

    gives: ClassVar[Kind | None] = None

    text: str
    guarded: bool = False

    def _run(self, cells: Cells, spec: DataSpec) -> tuple[pl.Series, Cells]:
        for name in columns_in(self.text):
            column, given = cells.column(name, self.key), cells.history.given
            is_own = given is None or column.name in given.columns
            if self.guarded and is_own and identifies(column, spec):
                raise InputError(
                    f"{cells.source}: {self.key} reads {printable(column.name)!r}, which tells people apart. "
                    "An expression may not read an ID or free text. If it is neither, list it in "
                    "data.categorical or data.numeric.",
                    public=f"{self.key} reads an ID",
                )
        values, branches = self.evaluated(cells, spec)
        return values, self._noting(cells, branches) if self.guarded else cells

    def evaluated(self, cells: Cells, spec: DataSpec) -> tuple[pl.Series, list[Branch]]:
        try:
            return evaluate(self.text, Operands(cells, spec, self.key, self.text), self.gives)
        except pl.exceptions.PolarsError as error:
            cause = printable(str(error).partition("\n")[0])
            raise InputError(
                f"{cells.source}: {self.key} can't be worked out: {cause}", public=f"it can't run {self.key}"
            ) from error

    def _noting(self, cells: Cells, branches: Iterable[Branch]) -> Cells:
        noted = dict(cells.history.branches)
        for name, rows in branches:
            name = f"{self.key}: {name}"
            noted[f"{name} ({len(noted)})" if name in noted else name] = rows.to_numpy()
        return replace(cells, history=replace(cells.history, branches=noted))


class Derive(_Expression):
    """Makes a column from an expression, or replaces one."""

    name: str = "derive"
    column: str

    def __call__(self, cells: Cells, spec: DataSpec) -> Cells:
        values, cells = self._run(cells, spec)
        if self.guarded and cells.history.given is None:
            cells = replace(cells, history=replace(cells.history, given=cells.text))
        return cells.with_column(tidy(self.column), values)


class Where(_Expression):
    """Keeps the rows for which an expression is true."""

    name: str = "where"
    gives = "truth"

    def __call__(self, cells: Cells, spec: DataSpec) -> Cells:
        holds, cells = self._run(cells, spec)
        holds = holds.fill_null(False)
        if not (holds.any() or (self.guarded and spec.is_analysed)):
            raise nobody_meets(cells.source, self.key)
        if self.guarded:
            log.info(
                "%s: %s keeps %d of %d rows.", printable(cells.source), self.key, holds.sum(), len(holds)
            )
        if not holds.any():
            return replace(cells, history=replace(cells.history, is_outside=True))
        return cells.without(np.flatnonzero(~holds.to_numpy()), OUTSIDE if self.guarded else None)


def nobody_meets(source: str, key: str = "data.where") -> InputError:
    return InputError(f"{source}: no row meets {key}.", public="its data has no rows")


def site_views(
    rename: Mapping[str, str],
    recode: Mapping[str, Mapping[str, str]],
    derive: Mapping[str, str],
    where: str | None,
) -> list[View]:
    """Their keys name no column, since the server is told which of them failed."""
    return [
        Rename(key="`rename`", names=dict(rename)),
        *(Recode(key="`recode`", column=name, values=dict(values)) for name, values in recode.items()),
        *(Derive(key="`derive`", column=name, text=derive[name]) for name in in_order(derive)),
        *([Where(key="`where`", text=where)] if where else []),
    ]


def cohort_views(spec: DataSpec, *, predicting: bool) -> list[Derive | Where]:
    """A trained model derives only what it needs, and when `predicting` it answers every row."""
    where, names = None if predicting else spec.where, in_order(spec.derive)
    if isinstance(spec, TrainedSpec):
        needed = [*(column.name for column in spec.trained.file_columns), spec.text or ""]
        needed += [*spec.target_columns, spec.group or "", *columns_in(where or "1")] * (not predicting)
        names = [name for name in names if name_key(name) in spec.sources_of(needed)]
    derived = (
        Derive(key=f"data.derive.{name}", column=name, text=spec.derive[name], guarded=not predicting)
        for name in names
    )
    return [*derived, *([Where(key="data.where", text=where, guarded=True)] if where else [])]


def branch_names(spec: DataSpec) -> list[str]:
    """In the order of every site's `Table.branches`, for a party that has no rows."""
    names = []
    for view in cohort_views(spec, predicting=False):
        columns = {name_key(name): name for name in (*columns_in(view.text), "")}.values()
        empty = Cells(pl.DataFrame(dict.fromkeys(columns, (None,))).cast(pl.String), np.ones(1), "", "", ".")
        names += [f"{view.key}: {name}" for name, _ in view.evaluated(empty, spec)[1]]
    return names
