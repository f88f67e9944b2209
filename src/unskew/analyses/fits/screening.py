"""What must hold before a fit's first sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import ClassVar, NamedTuple

import numpy as np

from unskew.analyses.disclosure.gates import FEW, UNDER_FIVE, Gate, Passed, Range, nobody, require
from unskew.analyses.disclosure.overlap import CohortHeadcount, Covered, Heads, Overlap, Selection
from unskew.analyses.fits.design import FitDesign, Regressor
from unskew.analyses.quantiles import ranks
from unskew.analyses.statistic import Statistic
from unskew.analyses.study import LEAST, RUNGS, CohortRows, Floats, Ints, Mask, StudyContext
from unskew.analyses.terms import Factor
from unskew.base.text import listed
from unskew.data.names import name_key
from unskew.data.schema import CategoryColumn, NumberColumn
from unskew.data.targets.regression import Quantity
from unskew.errors import BadMessage, InputError

ROWS_A_PARAMETER = 10
MOST_PARAMETERS = 300
_FAR = 32  # times a distance from the centre that five people pass
PROBES = np.sinh(np.linspace(-3, 3, 41)) * 0.35  # for the knots, in the census's deviations
_MERGE = "Merge levels in data.derive, or list the rare ones in data.missing."


class Check(NamedTuple):
    """Cells of a gate. If any fails, the fit stops with `problem`; without one, they only inform."""

    barred: Range
    cells: int
    people: Callable[[CohortRows], Ints | list[int] | int]
    problem: str = ""


class Checks(Covered[Ints], Gate):
    analyses = ("glm", "cox")

    def checks(self, study: StudyContext) -> dict[tuple[str, ...], Check]:
        raise NotImplementedError

    def barred(self, study: StudyContext) -> list[Range]:
        return [check.barred for check in self.checks(study).values() for _ in range(check.cells)]

    def counts(self, cohort: CohortRows) -> Ints:
        rows = self.rows(cohort)
        return np.concatenate([np.ravel(check.people(rows)) for check in self.checks(cohort.study).values()])

    def outcomes(self, passed: Mask, study: StudyContext) -> dict[tuple[str, ...], Mask]:
        checks = self.checks(study)
        return dict(
            zip(checks, np.split(passed, np.cumsum([c.cells for c in checks.values()])), strict=False)
        )

    def problems(self, passed: Mask, study: StudyContext) -> list[str]:
        found = zip(self.checks(study).values(), self.outcomes(passed, study).values(), strict=True)
        return [check.problem for check, cells in found if check.problem and not cells.all()]


class Number(NamedTuple):
    """A term's column of numbers, or the outcome."""

    name: str
    centre: float
    scale: float
    is_outcome: bool = False

    def distances(self, rows: CohortRows) -> Floats:
        """With their signs, in the census's deviations."""
        return ((rows.outcome if self.is_outcome else rows.numbers(self.name)) - self.centre) / self.scale

    def sides(self, rows: CohortRows) -> list[int]:
        above = self.distances(rows) > 0
        return [rows.people(above), rows.people(~above)]

    def beyond_rungs(self, rows: CohortRows) -> Ints:
        return np.asarray((self._farthest(rows)[:, None] > RUNGS).sum(0))

    def has_beyond(self, distance: float, rows: CohortRows) -> int:
        return int(self._farthest(rows).max() > distance)

    def _farthest(self, rows: CohortRows) -> Floats:
        """The distances of the five people who lie farthest out."""

        def found() -> Floats:
            each = np.zeros(LEAST + len(rows))
            np.maximum.at(each, rows.table.people(), np.abs(self.distances(rows)))
            return np.partition(each, -LEAST)[-LEAST:]

        return rows.kept(("farthest", self), found)


def _having(outcome: int, rows: CohortRows) -> int:
    return rows.people(rows.outcome == outcome)


def _numbers(study: StudyContext) -> list[Number]:
    columns = map(study.column, study.analysis.columns)
    found = [Number(own.name, own.mean, own.std) for own in columns if isinstance(own, NumberColumn)]
    if isinstance(target := study.schema.target, Quantity):
        found.append(Number(study.outcome, target.mean, target.std, is_outcome=True))
    return found


def categories_of(study: StudyContext, names: tuple[str, ...] | None = None) -> list[str]:
    columns = map(study.column, study.analysis.columns if names is None else names)
    return [column.name for column in columns if isinstance(column, CategoryColumn)]


def splines_of(study: StudyContext) -> list[Factor]:
    return list(dict.fromkeys(factor for term in study.analysis.parsed for factor in term if factor.knots))


def _crossed(names: list[str], study: StudyContext, barred: Range, problem: str = "") -> Check:
    sizes = [len(study.levels(name)) for name in names]
    if (cells := math.prod(sizes)) > 10 * MOST_PARAMETERS:
        raise refusal(f"{listed(names)} come to more than {MOST_PARAMETERS} parameters. {_MERGE}")

    def count(rows: CohortRows) -> Ints:
        return rows.people_by(np.ravel_multi_index([rows.codes(name) for name in names], sizes), cells)

    return Check(barred, cells, count, problem)


class Screen(Checks):
    """Five people behind each outcome and each level, and on both sides of each number's centre."""

    kind = "query.screen"

    def checks(self, study: StudyContext) -> dict[tuple[str, ...], Check]:
        return dict(self._checks(study))

    def _checks(self, study: StudyContext) -> Iterator[tuple[tuple[str, ...], Check]]:
        for value in {"binomial": (0, 1), "cox": (1,)}.get(study.family, ()):
            what = (
                "the event" if study.family == "cox" else f"{study.outcome} = {study.schema.classes[value]}"
            )
            yield (
                ("outcome", what),
                Check(UNDER_FIVE, 1, partial(_having, value), f"fewer than five people have {what}."),
            )
        for name in categories_of(study):
            yield ("used", name), _crossed([name], study, UNDER_FIVE)
        for term in study.analysis.parsed:
            for size in (1, 2, 3):
                for names in combinations(categories_of(study, tuple(f.column for f in term)), size):
                    problem = f"a level of {':'.join(names)} has fewer than five people. {_MERGE}"
                    yield ("few", *names), _crossed(list(names), study, FEW, problem)
        for number in _numbers(study):
            problem = f"all but a few people lie on one side of the mean of {number.name}. {_FEW_VALUES}"
            yield ("sides", number.name), Check(FEW, 2, number.sides, problem)
            yield ("rungs", number.name), Check(UNDER_FIVE, len(RUNGS), number.beyond_rungs)
        if study.family == "binomial" and len(study.analysis.columns) == 1:
            yield from _as_table(study.analysis.columns[0], study)


def _as_table(name: str, study: StudyContext) -> Iterator[tuple[tuple[str, ...], Check]]:
    """On one column of levels, or of two numbers, a logistic fit is its table against the outcome."""
    column = study.column(name)
    if isinstance(column, NumberColumn):
        share = column.mean % 1
        if abs(column.std**2 - share * (1 - share)) > 0.3 * column.std**2:
            return
    cells = 2 * (2 if isinstance(column, NumberColumn) else len(study.levels(name)))

    def count(rows: CohortRows) -> Ints:
        codes = rows.numbers(name) > column.mean if isinstance(column, NumberColumn) else rows.codes(name)
        return rows.people_by(2 * codes + (rows.outcome == 1), cells)

    problem = (
        f"in a level of {name}, one to four people have one of the outcomes, and a fit on that column alone"
        f" would give their number. {_MERGE}"
    )
    yield ("table", name), Check(FEW, cells, count, problem)


_FEW_VALUES = (
    "If a value such as 999 means a gap, list it in data.missing; else take a logarithm or a cap in"
    " data.derive, or leave the term out."
)


class OverlapAndScreen(Statistic[tuple[Passed[Overlap], Passed[Screen]]]):
    """Both gates in one exchange. Neither opens a figure."""

    kind = "query.overlap_and_screen"
    analyses = ("glm", "cox")
    reveals: ClassVar[str] = Gate.reveals
    is_whole = True

    overlap: Overlap

    @property
    def _screen(self) -> Screen:
        return Screen(clearance=Passed[Overlap](gate=self.overlap, tickets=np.zeros(0, np.int64)))

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return (self.overlap.shape(study)[0] + self._screen.shape(study)[0],)

    def values(self, cohort: CohortRows) -> Ints:
        return np.append(self.overlap.values(cohort), self._screen.values(cohort))

    def meaning(self, total: Ints, study: StudyContext) -> tuple[Passed[Overlap], Passed[Screen]]:
        (first, second), screen = np.split(total, self.overlap.shape(study)), self._screen
        return (
            Passed[Overlap](gate=self.overlap, tickets=self.overlap.meaning(first, study)),
            Passed[Screen](gate=screen, tickets=screen.meaning(second, study)),
        )


def _require_screen(screen: Passed[Screen], selection: Selection, cohort: CohortRows) -> None:
    require(
        screen.gate.selection == selection and not screen.gate.problems(screen.checked(cohort), cohort.study)
    )


class TermProfile(Covered[tuple[Heads, Floats]]):
    """The `CohortHeadcount`; about how many events, where splines' values lie; the levels' order."""

    kind = "query.profile"
    reveals = (
        "the order of each term's levels by size; with noise, the number of events and where a spline's"
        " values lie"
    )
    analyses = ("glm", "cox")

    screen: Passed[Screen]

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        levels = sum(len(study.levels(name)) for name in categories_of(study))
        return (self._headcount.shape(study)[0] + 1 + len(splines_of(study)) * len(PROBES) + levels,)

    def values(self, cohort: CohortRows) -> Floats:
        rows, study = self.rows(cohort), cohort.study
        _require_screen(self.screen, self.selection, cohort)
        events = rows.noised(np.array([rows.outcome.sum() * (study.family in ("binomial", "cox"))]), 2.0)
        splines = [
            ranks(rows, [np.sort(rows.numbers(f.column))], probes_of(f, study)[None])[0]
            for f in splines_of(study)
        ]
        return np.concatenate(
            [
                self._headcount.values(cohort),
                events,
                *splines,
                *(self._order(rows, name) for name in categories_of(study)),
            ]
        )

    def meaning(self, total: Floats, study: StudyContext) -> tuple[Heads, Floats]:
        heads, rest = np.split(total, self._headcount.shape(study))
        return self._headcount.meaning(heads.round().astype(np.int64), study), rest

    @property
    def _headcount(self) -> CohortHeadcount:
        return CohortHeadcount(clearance=self.clearance)

    def _order(self, rows: CohortRows, name: str) -> Floats:
        """The levels' counts, moved and scaled by the sites' secret. A dither hides their common divisor."""
        secret, size = rows.seat.shared(f"order of {name}"), len(rows.study.levels(name))
        stretch, offset, *dither = secret.words("blinds", 2 + size) / 2.0**64
        blinds = 1e6 * offset + (np.array(dither) / 2 - np.arange(size)) / (size + 1)  # ties go to the first
        counts = np.bincount(rows.codes(name), minlength=size)
        return np.asarray(2 ** (12 * stretch - 6) * (counts + blinds / len(rows.seat.roster)))


class Limits(Checks):
    """Ten people a parameter; nobody far from all others; and no regressor that sets a few people apart."""

    kind = "query.limits"

    screen: Passed[Screen]
    design: FitDesign
    sites: int

    def checks(self, study: StudyContext) -> dict[tuple[str, ...], Check]:
        regressors = self.design.regressors(study)
        if (size := len(regressors)) > MOST_PARAMETERS:
            raise refusal(f"it has {size:,} parameters, and the limit is {MOST_PARAMETERS}. {_MERGE}")
        least = ROWS_A_PARAMETER * size
        problem = f"it has {size} parameters, which need ten rows each, {least:,} people. Use fewer terms."
        checks: dict[tuple[str, ...], Check] = {
            ("rows",): Check((0, least - 1), 1, CohortRows.people, problem)
        }
        found = self.screen.gate.outcomes(self.screen.cells, study)
        for number in _numbers(study):
            far = _FAR * RUNGS[found["rungs", number.name]].max(initial=0)
            problem = f"one to four people have values of {number.name} far from all others. {_FEW_VALUES}"
            checks["far", number.name] = Check(
                nobody(self.sites), 1, partial(number.has_beyond, far), problem
            )
        for index, own in enumerate(regressors):
            problem = (
                f"{own.name} is, for all but a few people, the same as 0 or as an earlier term. Leave it out."
            )
            checks["apart", own.name] = Check(
                FEW, 1 + 2 * index, partial(self._apart, regressors, index), problem
            )
        return checks

    def _apart(self, regressors: list[Regressor], index: int, rows: CohortRows) -> Ints:
        """The people for whom a regressor is not 0, not each earlier one, and not 1 less each earlier one."""
        matrix, centre, scale = self.design.matrix(rows), *np.array([own[3:] for own in regressors]).T

        def differs(raw: Floats) -> Mask:
            others = np.hstack([np.zeros((len(raw), 1)), raw[:, :index], 1 - raw[:, :index]])
            return np.asarray(
                np.abs(others - raw[:, index, None]) > 1e-9 * (scale[index] + abs(centre[index]))
            )

        counts = np.zeros(1 + 2 * index, np.int64)
        for stop in (256, 8192, len(rows)):  # most are settled by the first few rows
            if (counts < LEAST).any():
                head = rows.take(np.arange(len(rows)) < stop)
                apart = differs(matrix[:stop, : index + 1] * scale[: index + 1] + centre[: index + 1])
                counts = np.array([head.people(column) for column in apart.T])
        return counts

    def verify(self, passed: Passed[Limits], cohort: CohortRows) -> None:
        """At a site, before any sum of the fit."""
        if self.sites != len(cohort.seat.roster):
            raise BadMessage("the server has miscounted the sites")
        _require_screen(self.screen, self.selection, cohort)
        require(not self.problems(passed.checked(cohort), cohort.study))


def probes_of(factor: Factor, study: StudyContext) -> Floats:
    number = next(own for own in _numbers(study) if name_key(own.name) == name_key(factor.column))
    return np.asarray(number.centre + number.scale * PROBES)


def refusal(problem: str) -> InputError:
    return InputError(message := f"The fit is refused: {problem}", public=message)
