"""What all parties know of an analysis, and one site's rows as it reads them."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from unskew.analyses.results import MISSING, OTHER
from unskew.analyses.spec import AnalysisSpec, ValidationSpec
from unskew.base.text import printable
from unskew.data.names import class_key, name_key, nearest_name
from unskew.data.schema import CategoryColumn, NumberColumn, Schema
from unskew.data.tables.columns import Coded
from unskew.errors import BadMessage, InputError
from unskew.secagg.secret import Secret

if TYPE_CHECKING:
    from unskew.data.spec import DataSpec
    from unskew.data.tables.table import Table
    from unskew.sums.query import Context

LEAST = 5  # people behind a figure
ENOUGH = 20  # people behind a spread, a quartile or a score
RUNGS = 4.0 ** np.arange(-12, 4)  # distances from a centre, in the census's deviations
Z = 1.959963984540054  # deviations on each side of a 95% interval

T = TypeVar("T")
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Family = Literal["binomial", "gaussian", "poisson", "cox"]


@dataclass(frozen=True)
class StudyContext:
    """The job and the census. The census's centres, scales and counts are rough, and only set the scene."""

    analysis: AnalysisSpec
    validation: ValidationSpec | None
    data: DataSpec
    schema: Schema
    guarded: bool

    @classmethod
    def of(cls, context: Context) -> StudyContext:
        if (job := context.job).analysis is None:
            raise BadMessage("the job has no analysis")
        return cls(job.analysis, job.validation, job.data, context.schema, job.is_guarded)

    @property
    def family(self) -> Family:
        if self.analysis.is_survival:
            return "cox"
        return self.analysis.family or ("binomial" if self.data.has_classes else "gaussian")

    @property
    def outcome(self) -> str:
        return self.data.label_column or self.schema.label or "the label"

    @property
    def about_rows(self) -> int:
        return max(1, sum(self.schema.counts or ()))

    @cached_property
    def _columns(self) -> dict[str, NumberColumn | CategoryColumn]:
        return {name_key(column.name): column for column in self.schema.columns}

    def column(self, name: str) -> NumberColumn | CategoryColumn:
        if column := self._columns.get(name_key(name)):
            return column
        reasons = {name_key(own): why for own, why in self.schema.left_out.items()}
        problem = f"the analysis cannot use the column {printable(name)!r}"
        if why := reasons.get(name_key(name)):
            problem += f", since {why}"
            remedy = "If it does hold numbers or levels, list it in data.numeric or data.categorical."
        else:
            problem += ", which no site has"
            remedy = nearest_name(name, [column.name for column in self.schema.columns]).capitalize()
        raise InputError(f"{problem.capitalize()[0]}{problem[1:]}. {remedy}", public=problem)

    def levels(self, name: str) -> tuple[str, ...]:
        """A column's codes by name: its categories, then OTHER, and last MISSING."""
        if not isinstance(column := self.column(name), CategoryColumn):
            problem = f"{printable(name)!r} holds numbers, not levels"
            raise InputError(f"The column {problem}; list it in data.categorical.", public=problem)
        return (*column.categories, OTHER, MISSING)


@dataclass(frozen=True)
class Seat:
    """A site's place in one run of an analysis."""

    name: str
    run: str
    roster: tuple[str, ...]
    common: Secret  # which all sites have, and the server lacks
    own: Secret
    memory: MutableMapping[str, bytes] | None  # outlives the job; a simulated site has none

    def shared(self, purpose: str) -> Secret:
        """The same at all sites, and never the same in another run or with another roster."""
        return self.common.branch(repr((self.run, self.roster, purpose)))


class PeopleRows(ABC):
    """Rows at a site, of which one person may have several."""

    seat: Seat

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def person(self) -> Ints | None:
        """Each row's person, counted from 0; None if every row is a person of its own."""

    @property
    @abstractmethod
    def is_guarded(self) -> bool: ...

    def people(self, rows: Mask | None = None) -> int:
        if self.person is None:
            return len(self) if rows is None else int(np.count_nonzero(rows))
        return len(np.unique(self.person if rows is None else self.person[rows]))

    def people_by(self, codes: Ints, count: int) -> Ints:
        """How many people have each of the codes from 0 to `count` - 1. A negative one is none."""
        if self.person is not None:
            pairs = np.unique((self.person * count + codes)[codes >= 0])
            return np.bincount(pairs % count, minlength=count)
        return np.bincount(codes[codes >= 0], minlength=count)

    def by_person(self, values: Floats) -> Floats:
        """Sums [people, ...] of `values` [rows, ...]."""
        if self.person is None:
            return values
        sums = np.zeros((int(self.person.max()) + 1, *values.shape[1:]))
        np.add.at(sums, self.person, values)
        return sums

    def own_normal(self, values: Floats, count: int) -> Floats:
        """The same values always get the same draws, so that asking again does not average them away."""
        return self.seat.own.normal(hashlib.sha256(np.ascontiguousarray(values).data).hexdigest(), count)

    def noised(self, values: NDArray[Any], people: float | Floats) -> Floats:
        """With this site's part of noise as large as so many people, if each of their rows adds 1."""
        values = np.asarray(values, np.float64)
        noise = self.own_normal(values, values.size)
        return np.asarray(values + noise.reshape(values.shape) * people * self.noise_part())

    def noise_part(self) -> float:
        """This site's part of noise as large as one person."""
        squared_rows = 1.0 if self.person is None else float(np.mean(np.bincount(self.person) ** 2))
        return self.is_guarded * math.sqrt(squared_rows / len(self.seat.roster))


@dataclass(frozen=True, eq=False)
class CohortRows(PeopleRows):
    """Some or all of a site's rows that meet `data.where`."""

    study: StudyContext
    seat: Seat
    table: Table
    as_read: Table
    _kept: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, study: StudyContext, seat: Seat, table: Table) -> CohortRows:
        """For `describe`, a column that this site cannot offer as the others do is all gaps."""
        if study.data.is_described:
            numbers = {own.name: own.unit for own in study.schema.columns if isinstance(own, NumberColumn)}
            others = [own.name for own in study.schema.columns if own.name not in numbers]
            return cls(study, seat, table.with_gaps_for(numbers, others), table)
        return cls(study, seat, table, table)

    def __len__(self) -> int:
        return len(self.table)

    def kept(self, key: Hashable, make: Callable[[], T]) -> T:
        """What several of a run's sums need is worked out once."""
        if key not in self._kept:
            self._kept[key] = make()
        found: T = self._kept[key]
        return found

    def take(self, rows: Mask) -> CohortRows:
        return self if rows.all() else replace(self, table=self.table.take(rows), _kept={})

    def numbers(self, name: str) -> Floats:
        """NaN for a gap."""
        column = self.study.column(name)
        if not isinstance(column, NumberColumn):
            problem = f"{printable(name)!r} holds levels, not numbers"
            raise InputError(f"The column {problem}.", public=problem)
        values = self.table.numbers(name)
        return np.where(np.isin(values, column.missing), np.nan, values) if column.missing else values

    def codes(self, name: str) -> Ints:
        """Each row's place in `StudyContext.levels`."""
        *named, _, _ = levels = self.study.levels(name)
        places = {class_key(level): place for place, level in enumerate(named)} | {"": len(levels) - 1}
        spellings, codes = self.table.stored.coded(self.table.find(name) or name)
        coded = Coded(spellings, codes[self.table.rows])
        return coded.mapped(lambda cell: places.get(class_key(cell), len(named)), np.int64)

    def filled(self, name: str) -> Mask:
        if isinstance(self.study.column(name), NumberColumn):
            return ~np.isnan(self.numbers(name))
        return np.asarray(self.codes(name) < len(self.study.levels(name)) - 1)

    @cached_property
    def outcome(self) -> Floats:
        """1 for the second class or for an event, or else the label's number."""
        if self.study.family == "binomial":
            return self.table.class_indices(self.study.schema.classes).astype(np.float64)
        return self._targets[:, -1]

    @property
    def time(self) -> Floats:
        return self._targets[:, 0]

    @property
    def _targets(self) -> Floats:
        assert self.table.target_values is not None
        return self.table.target_values

    @cached_property
    def person(self) -> Ints | None:
        codes = self.table.people().astype(np.int64)
        return codes if len(self) and codes.max() + 1 < len(self) else None

    @property
    def is_guarded(self) -> bool:
        return self.study.guarded
