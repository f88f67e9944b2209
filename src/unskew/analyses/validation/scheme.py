"""What all parties know of a validation: the kind of prediction, and the subgroups."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import numpy as np

from unskew.analyses.fits.design import has_intercept
from unskew.analyses.fits.sums import outcome_scale
from unskew.analyses.quantiles import roundest
from unskew.analyses.spec import ValidationSpec
from unskew.analyses.study import Family, Mask, StudyContext
from unskew.base.text import printable
from unskew.data.names import class_key, name_key
from unskew.data.schema import CategoryColumn, Schema
from unskew.data.tables.columns import Coded
from unskew.data.targets.regression import Quantity
from unskew.errors import BadMessage, InputError

if TYPE_CHECKING:
    from unskew.data.raw import RawData
    from unskew.data.tables.table import Table
    from unskew.sums.query import Context

Score = Literal["auc", "c_index", "r2", "accuracy"]

MOST_FOLDS = 5  # further trainings for a new site. With more sites, each leaves out a fifth of them

_SCORES: dict[Family, Score] = {"binomial": "auc", "cox": "c_index", "gaussian": "r2", "poisson": "r2"}


class Subgroup(NamedTuple):
    """The rows that have a `level`; or of numbers, those above the first of `span` and up to the second."""

    column: str
    level: str
    span: tuple[float, float] | None = None

    def of(self, raw: RawData) -> Mask:
        raw.take([]).column(self.column)  # it says what is wrong with rows that have no such column
        table = cast("Table", raw)
        if self.span:
            numbers = table.numbers(self.column, strict=False)
            return np.asarray((numbers > self.span[0]) & (numbers <= self.span[1]))
        spellings, codes = table.stored.coded(table.find(self.column) or "")
        wanted = class_key(self.level)
        return Coded(spellings, codes[table.rows]).mapped(lambda cell: class_key(cell) == wanted, np.bool_)


@dataclass(frozen=True)
class Scheme:
    """Of many classes, the prediction is the confidence in the likeliest, and the outcome is a hit.

    A model `has_level` unless each site has its own intercept or hazard. A number is in this `unit`.
    """

    family: Family
    score: Score
    has_level: bool
    unit: float
    subgroups: tuple[Subgroup, ...]
    new_site: bool
    guarded: bool

    @classmethod
    def of_fit(cls, study: StudyContext) -> Scheme:
        wanted, family = study.validation or ValidationSpec(), study.family
        for name in wanted.columns:
            study.column(name)
        terms = tuple(_subgroups(wanted, study.schema)), wanted.new_site, study.guarded
        return cls(family, _SCORES[family], has_intercept(study), outcome_scale(study)[1], *terms)

    @classmethod
    def of_model(cls, context: Context) -> Scheme:
        job, schema, target = context.job, context.schema, context.schema.target
        if job.validation is None or schema.task != job.data.task_name:
            raise BadMessage("the job validates no such model")
        family: Family = "binomial" if schema.classes else "cox" if schema.task == "survival" else "gaussian"
        score = "accuracy" if len(schema.classes) > 2 else _SCORES[family]
        terms = tuple(_subgroups(job.validation, schema)), job.validation.new_site, job.is_guarded
        return cls(family, score, True, target.std if isinstance(target, Quantity) else 1.0, *terms)

    @property
    def outcomes(self) -> tuple[int, ...]:
        """Those that five people must have for a score."""
        return {"binomial": (0, 1), "cox": (1,)}.get(self.family, ())

    @property
    def groups(self) -> int:
        """Everybody, and then each subgroup."""
        return 1 + len(self.subgroups)


def _subgroups(wanted: ValidationSpec, schema: Schema) -> Iterator[Subgroup]:
    columns = {name_key(own.name): own for own in schema.columns}
    for name, level in dict.fromkeys(wanted.named):
        column = columns.get(name_key(name))
        if level:
            yield Subgroup(column.name if column else name, level)
        elif isinstance(column, CategoryColumn):
            yield from (Subgroup(column.name, own) for own in column.categories)
        elif column and not column.date:
            cut = roundest(column.mean - column.std / 20, column.mean + column.std / 20)
            yield Subgroup(column.name, f"≤ {cut:g}", (-np.inf, cut))
            yield Subgroup(column.name, f"> {cut:g}", (cut, np.inf))
        else:
            problem = f"validation.subgroups has {printable(name)!r}, of which the model knows no levels"
            remedy = f'Name each level that you want, as in "{printable(name)}=yes".'
            raise InputError(f"{problem}. {remedy}", public=problem)
