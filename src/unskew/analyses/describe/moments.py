"""Means and deviations, opened only where enough people stand behind them and no two make up most of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unskew.analyses import quantiles
from unskew.analyses.describe.counts import CellSizes, variables
from unskew.analyses.disclosure.gates import (
    FEW,
    UNDER_FIVE,
    UNDER_TWENTY,
    Gate,
    Passed,
    Range,
    ask,
    nobody,
    require,
)
from unskew.analyses.disclosure.overlap import Covered, Overlap, Selection
from unskew.analyses.statistic import FloatField, Sites
from unskew.analyses.study import RUNGS, CohortRows, Floats, Ints, Mask, StudyContext
from unskew.data.schema import NumberColumn
from unskew.errors import BadMessage

_NO_CROWD = (0, 2)  # at one value
_BLUR = 0.15  # of the capped sums, as a share
_NOISE = np.array([2.0, 0.5, 0.5])  # on a count that is withheld, and in deviations on the sums beside it


class Series(NamedTuple):
    """A column's numbers in some `groups`, or in all if there are none. It may be mostly `usual` values."""

    column: str
    groups: tuple[int, ...] = ()
    centre: float = 0.0
    usual: tuple[float, ...] = ()
    ordinary: float = 0.0  # a distance from the centre at which nobody stands out, however few they are

    def mask(self, rows: CohortRows, selection: Selection) -> Mask:
        filled = rows.kept(("filled", self.column), lambda: rows.filled(self.column))
        return filled & np.isin(selection.places(rows), self.groups) if self.groups else filled

    def part(self, rows: CohortRows, selection: Selection) -> tuple[CohortRows, Floats]:
        """Its rows, and their numbers."""
        own = rows.take(self.mask(rows, selection))
        return own, own.numbers(self.column)

    def powers(self, rows: CohortRows, selection: Selection) -> Floats:
        """[people, 2]: each one's distances from the centre, and their squares."""
        own, numbers = self.part(rows, selection)
        return own.by_person(np.abs(numbers - self.centre)[:, None] ** np.array([1, 2]))


class Ranks(Covered[Floats]):
    kind = "query.ranks"
    reveals = "with noise, how many rows lie below round numbers near each column's quartiles"
    analyses = ("describe",)

    series: tuple[Series, ...]
    probes: FloatField

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(self.series), quantiles.PROBES

    def values(self, cohort: CohortRows) -> Floats:
        rows = self.rows(cohort)
        ordered = [
            rows.kept(("sorted", own[:2]), lambda own=own: np.sort(own.part(rows, self.selection)[1]))  # type: ignore[misc]
            for own in self.series
        ]
        return quantiles.ranks(rows, ordered, self.probes.reshape(self.shape(cohort.study)))


class SpreadGate(Covered[Ints], Gate):
    """For each series: five people, twenty; five beyond each rung; and who has each usual value or not."""

    kind = "query.spread"
    analyses = ("describe",)

    series: tuple[Series, ...]

    def barred(self, study: StudyContext) -> list[Range]:
        fixed = [UNDER_FIVE, UNDER_TWENTY, *[UNDER_FIVE] * len(RUNGS)]
        return [cell for own in self.series for cell in (*fixed, *[FEW, _NO_CROWD] * len(own.usual))]

    def counts(self, cohort: CohortRows) -> list[int]:
        rows, found = self.rows(cohort), []
        for series in self.series:
            (own, numbers), distances = series.part(rows, self.selection), series.powers(rows, self.selection)
            beyond = (distances[:, :1] > RUNGS * _scale(cohort.study, series)).sum(0)
            found += [own.people()] * 2 + [*beyond]
            found += [
                own.people(side) for value in series.usual for side in (numbers != value, numbers == value)
            ]
        return found

    def verdicts(self, passed: Mask, study: StudyContext) -> tuple[Mask, Floats]:
        """[series, 2] whether a mean and an sd may go on; and a distance that fewer than five people pass."""
        cells = self._parts(passed)
        sized = np.array([people & (usual[::2] | ~usual[1::2]).all() for people, _, usual in cells])
        caps = [4 * RUNGS[rungs].max(initial=0) for _, rungs, _ in cells]
        return sized, np.array(caps) * [_scale(study, own) for own in self.series]

    def twenty(self, passed: Mask) -> list[bool]:
        return [bool(people[1]) for people, _, _ in self._parts(passed)]

    def _parts(self, passed: Mask) -> list[list[Mask]]:
        stops = np.cumsum([2 + len(RUNGS) + 2 * len(own.usual) for own in self.series])[:-1]
        return [np.split(own, [2, 2 + len(RUNGS)]) for own in np.split(passed, stops)]


class Capped(Covered[Floats]):
    """Roughly the sums of distances and of their squares, in units of the cap, at which each is cut off."""

    kind = "query.capped"
    reveals = "roughly, how widely each column's numbers spread"
    analyses = ("describe",)

    spread: Passed[SpreadGate]

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(self.spread.gate.series), 2

    def values(self, cohort: CohortRows) -> Floats:
        gate, rows = self.spread.gate, self.rows(cohort)
        caps, sums = (
            gate.verdicts(self.spread.checked(cohort), cohort.study)[1],
            np.zeros(self.shape(cohort.study)),
        )
        for index in np.flatnonzero(caps):
            powers = gate.series[index].powers(rows, self.selection)
            sums[index] = np.minimum(powers / caps[index] ** np.array([1, 2]), 1).sum(0)
        blur = cohort.seat.shared(self.digest).normal("blur", sums.size).reshape(sums.shape)
        return np.asarray(sums * np.exp(_BLUR * blur.clip(-2, 2)))


class Dominance(Covered[Ints], Gate):
    """For each series and power, whether nobody adds more than half of the capped sum, which is in `sums`."""

    kind = "query.dominance"
    analyses = ("describe",)

    spread: Passed[SpreadGate]
    sums: FloatField
    sites: int

    def barred(self, study: StudyContext) -> list[Range]:
        return [nobody(self.sites)] * len(self.sums)

    def counts(self, cohort: CohortRows) -> Ints:
        if self.sites != len(cohort.seat.roster):
            raise BadMessage("the server has miscounted the sites")
        rows, series = self.rows(cohort), self.spread.gate.series
        largest = np.array([own.powers(rows, self.selection).max(0, initial=0) for own in series])
        return (largest > self.sums.reshape(-1, 2) / 2).astype(np.int64)

    def sound(self, passed: Mask, spread: Mask, study: StudyContext) -> Mask:
        """[series, 2]: whether its mean and its sd may be opened."""
        sized = self.spread.gate.verdicts(spread, study)[0]
        return np.logical_and.accumulate(sized & passed.reshape(-1, 2), axis=1)


def screened(sites: Sites, clearance: Passed[Overlap], series: Sequence[Series]) -> Passed[Dominance]:
    spread = ask(sites, SpreadGate(clearance=clearance, series=tuple(series)))
    caps = spread.gate.verdicts(spread.cells, sites.study)[1]
    sums = sites.sum(Capped(clearance=clearance, spread=spread)) * caps[:, None] ** np.array([1, 2])
    sums[:, 0] = np.maximum(sums[:, 0], [2 * own.ordinary for own in series])
    return ask(sites, Dominance(clearance=clearance, spread=spread, sums=sums, sites=len(sites.names)))


class MomentSums(Covered[Floats]):
    """For each series, its rows and its sums of `units` from the centre, to as many powers as `opened` says.

    Beside everybody's, the groups that are not opened must together be one of the sound series of `rest`.
    Where the series' gaps are withheld, all three carry noise, or a mean would give the count away.
    """

    kind = "query.moments"
    reveals = (
        "pooled means of five people or more and deviations of twenty or more, by group, unless two people"
        " make up most of one"
    )
    analyses = ("describe",)

    cells: Passed[CellSizes]
    screen: Passed[Dominance]
    rest: Passed[Dominance] | None
    opened: tuple[int, ...]
    units: FloatField

    @property
    def series(self) -> tuple[Series, ...]:
        return self.screen.gate.spread.gate.series

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(self.series), 3

    def values(self, cohort: CohortRows) -> Floats:
        asked = np.arange(1, 3) <= np.array(self.opened).reshape(-1, 1)
        require(_sound(self.screen, cohort)[asked])
        self._check_rest(asked, cohort)
        rows, sums = self.rows(cohort), np.zeros(self.shape(cohort.study))
        for index, series in enumerate(self.series):
            distances = (series.part(rows, self.selection)[1] - series.centre) / self.units[index]
            sums[index] = len(distances), distances.sum(), distances @ distances
        wanted, rough = np.hstack([asked[:, :1], asked]), self.rough(self.cells.checked(cohort), cohort.study)
        return rows.noised(sums * wanted, _NOISE * wanted * rough[:, None])

    def rough(self, cells: Mask, study: StudyContext) -> Mask:
        hidden = self.cells.gate.hidden(cells, study)
        filled = {column.name: own.start for column, own in variables(study)}
        return np.array([hidden[1 + min(own.groups, default=-1), filled[own.column]] for own in self.series])

    def _check_rest(self, asked: Mask, cohort: CohortRows) -> None:
        if any(len(own.groups) > 1 for own in self.series):
            raise BadMessage("the server asked for the mean of several groups together")
        unions = self.rest.gate.spread.gate.series if self.rest else ()
        sound = _sound(self.rest, cohort) if self.rest else np.zeros((0, 2), bool)
        nonempty = filled_groups(self.cells.gate, self.cells.checked(cohort), cohort.study)
        for power in range(2):
            shown = {own[:2] for own, is_asked in zip(self.series, asked[:, power], strict=True) if is_asked}
            proven = {own[:2] for own, fine in zip(unions, sound[:, power], strict=True) if fine}
            for column in (column for column, groups in shown if not groups):
                rest = tuple(group for group in nonempty[column] if (column, (group,)) not in shown)
                require(rest in ((), nonempty[column]) or (column, rest) in proven)


def filled_groups(gate: CellSizes, passed: Mask, study: StudyContext) -> dict[str, tuple[int, ...]]:
    """By column of numbers, the groups in which anybody has one."""
    rows, width = gate.table_shape(study)
    cells = passed.reshape(2 * rows + 1, width)
    anybody = ~cells[1:rows] | cells[rows + 1 : 2 * rows]
    return {c.name: tuple(np.flatnonzero(anybody[:, own.start]).tolist()) for c, own in variables(study)}


def sound(screen: Passed[Dominance], study: StudyContext) -> Mask:
    return screen.gate.sound(screen.cells, screen.gate.spread.cells, study)


def _sound(screen: Passed[Dominance], cohort: CohortRows) -> Mask:
    return screen.gate.sound(screen.checked(cohort), screen.gate.spread.checked(cohort), cohort.study)


def _scale(study: StudyContext, series: Series) -> float:
    column = study.column(series.column)
    return column.std if isinstance(column, NumberColumn) else 1.0
