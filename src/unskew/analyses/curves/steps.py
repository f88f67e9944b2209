"""The sums behind survival curves: events and people at risk, in steps of time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from unskew.analyses import quantiles
from unskew.analyses.disclosure.gates import FEW, UNDER_FIVE, Gate, Passed, Range, require
from unskew.analyses.disclosure.overlap import Covered, Selection
from unskew.analyses.statistic import FloatField
from unskew.analyses.study import CohortRows, Floats, Ints, Mask, StudyContext
from unskew.errors import BadMessage

T = TypeVar("T")
Grid = tuple[float, ...]  # the ends of one group's steps

NOISE = 1.0  # people, on the numbers at risk


class Steps(NamedTuple):
    """One group's rows, with each one's step, which is len(grid) after the last, and its place in that."""

    rows: CohortRows
    step: Ints
    position: Floats
    event: Mask

    @classmethod
    def of(cls, rows: CohortRows, grid: Grid) -> Steps:
        edges = np.array([0.0, *grid, np.inf])
        if (np.diff(edges[1:]) <= 0).any() or edges[1] < 0:
            raise BadMessage("the times of a curve are out of order")
        step = np.searchsorted(grid, rows.time)
        start, width = edges[step], np.diff(edges)[step]
        position = np.divide(rows.time - start, width, out=np.ones(len(rows)), where=width > 0)
        return cls(rows, step, position, rows.outcome == 1)


def groups_of(rows: CohortRows, selection: Selection) -> list[CohortRows]:
    places, count = selection.places(rows), max(len(selection.groups), 1)
    return rows.kept("groups", lambda: [rows.take(places == place) for place in range(count)])


class EventRanks(Covered[Floats]):
    kind = "query.event_ranks"
    reveals = "with noise, how many events have happened by round times"
    analyses = ("kaplan-meier",)

    groups: tuple[int, ...]  # of each search
    probes: FloatField

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(self.groups), quantiles.PROBES

    def values(self, cohort: CohortRows) -> Floats:
        rows = self.rows(cohort)
        times = [np.sort(own.time[own.outcome == 1]) for own in groups_of(rows, self.selection)]
        series = [times[group % len(times)] for group in self.groups]
        return quantiles.ranks(rows, series, self.probes.reshape(self.shape(cohort.study)))


class StepSizes(Covered[Ints], Gate):
    """For each group's steps and the time after them: a few events? Then: any? Then: a few censored?"""

    kind = "query.step_sizes"
    analyses = ("kaplan-meier",)

    grids: tuple[Grid, ...]

    @property
    def cells(self) -> int:
        return sum(len(grid) + 1 for grid in self.grids)

    def barred(self, study: StudyContext) -> list[Range]:
        return [FEW] * self.cells + [UNDER_FIVE] * self.cells + [FEW] * self.cells

    def steps(self, cohort: CohortRows) -> Iterator[tuple[Steps, int]]:
        if len(groups := groups_of(self.rows(cohort), self.selection)) != len(self.grids):
            raise BadMessage("the curves are not those of the groups")
        return ((Steps.of(own, grid), len(grid) + 1) for own, grid in zip(groups, self.grids, strict=True))

    def counts(self, cohort: CohortRows) -> Ints:
        events, censored = [], []
        for (rows, step, _, event), count in self.steps(cohort):
            events.append(rows.people_by(np.where(event, step, -1), count))
            censored.append(rows.people_by(np.where(event, -1, step), count))
        return np.concatenate([*events, *events, *censored])

    def by_group(self, values: np.ndarray) -> list[np.ndarray]:
        """From [..., cells]."""
        return np.split(values, list(accumulate(len(grid) + 1 for grid in self.grids))[:-1], axis=-1)


class _OnGrid(Covered[T], Generic[T]):
    reveals = (
        "for each group and each step of time with five events or more, the pooled events, their mean time"
        " and the number at risk, which has noise if a step has one to four censored people"
    )
    analyses = ("kaplan-meier",)

    sizes: Passed[StepSizes]

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return 2, self.sizes.gate.cells

    def checked(self, cohort: CohortRows) -> Iterator[tuple[Steps, int, Mask]]:
        gate = self.sizes.gate
        for (steps, count), passed in zip(
            gate.steps(cohort), gate.by_group(self.sizes.checked(cohort).reshape(3, -1)), strict=True
        ):
            require(passed[1, :-1])
            yield steps, count, passed


class Events(_OnGrid[Floats]):
    """In each step, the events and the sum of their positions."""

    kind = "query.events"

    def values(self, cohort: CohortRows) -> Floats:
        found = []
        for (_, step, position, event), count, _ in self.checked(cohort):
            within = event & (step < count - 1)
            found.append([np.bincount(step, within * weights, count) for weights in (1.0, position)])
        return np.hstack(found)


class AtRisk(_OnGrid[Floats]):
    """For each step, those who outlast it, and those whom its events were drawn from.

    A row that is censored at the position u in a step counts for u ** `lateness` of its events. A group's
    numbers carry noise, unless none of its steps has just a few censored people.
    """

    kind = "query.at_risk"

    lateness: FloatField

    def values(self, cohort: CohortRows) -> Floats:
        found, noise = [], []
        exponents = self.sizes.gate.by_group(self.lateness.clip(0.05, 1e3))
        for ((_, step, position, event), count, passed), own in zip(
            self.checked(cohort), exponents, strict=True
        ):
            later = len(step) - np.bincount(step, minlength=count).cumsum()
            exposed = later + np.bincount(step, np.where(event, 1.0, position ** own[step]), count)
            found.append(np.array([later, exposed]) * (np.arange(count) < count - 1))
            noise.append(np.full(count, NOISE * (not passed[2].all())))
        return self.rows(cohort).noised(np.hstack(found), np.concatenate(noise))


class LogRank(Covered[Floats]):
    """Observed less expected events by group, and their hypergeometric covariance, within each site."""

    kind = "query.log_rank"
    reveals = "each group's pooled events less those expected, and their covariance"
    analyses = ("kaplan-meier",)

    sizes: Passed[StepSizes]

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(self.selection.groups) + 1, len(self.selection.groups)

    def values(self, cohort: CohortRows) -> Floats:
        require(self.sizes.checked(cohort).reshape(3, -1)[1].any())
        rows, count = self.rows(cohort), len(self.selection.groups)
        times, at = np.unique(rows.time, return_inverse=True)
        cells = at * count + self.selection.places(rows)
        events, leaving = (
            np.bincount(cells, weights, len(times) * count).reshape(-1, count)
            for weights in (rows.outcome, None)
        )
        at_risk = leaving[::-1].cumsum(0)[::-1]
        ended, total = events.sum(1), at_risk.sum(1)
        shares, weight = at_risk / total[:, None], ended * (total - ended) / (total - 1).clip(min=1)
        covariance = np.diag(weight @ shares) - (shares.T * weight) @ shares
        return np.vstack([events.sum(0) - ended @ shares, covariance])
