"""The sums of a fit, at the coefficients that the server asks about."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from unskew.analyses.disclosure.gates import Passed
from unskew.analyses.disclosure.overlap import Covered
from unskew.analyses.fits.blinds import Blinds, Frame, form_of
from unskew.analyses.fits.design import has_intercept
from unskew.analyses.fits.likelihoods import LINKS, Cox, Derivatives, Glm, Likelihood
from unskew.analyses.fits.screening import Limits
from unskew.analyses.statistic import FloatField
from unskew.analyses.study import CohortRows, Floats, StudyContext
from unskew.data.targets.regression import Quantity
from unskew.errors import BadMessage, InputError

T = TypeVar("T")
Shapes = list[tuple[int, ...]]

_LARGEST = 2.0**46  # that a masked sum takes from a site
_STEEP = 3.0  # the deviation of a site's linear predictors from which it looks at a step closely


class AtCoefficients(Covered[T], Generic[T]):
    """A sum over a fit's rows, at these coefficients of the standardised regressors."""

    analyses: ClassVar[tuple[str, ...]] = ("glm", "cox")

    limits: Passed[Limits]
    beta: FloatField

    @classmethod
    def at(cls, step: AtCoefficients[Any], **fields: object) -> Self:
        """At the same coefficients as `step`."""
        return cls.model_validate(
            {"clearance": step.clearance, "limits": step.limits, "beta": step.beta, **fields}
        )

    def likelihood(self, cohort: CohortRows) -> Likelihood:
        rows, gate = self.rows(cohort), self.limits.gate
        found = rows.kept(
            ("likelihood", gate.digest, self.limits.tickets.tobytes()), lambda: self._made(cohort)
        )
        if self.beta.shape != found.x.shape[1:] or not np.isfinite(self.beta).all():
            raise BadMessage("the coefficients do not fit the terms")
        return found

    def _made(self, cohort: CohortRows) -> Likelihood:
        self.limits.gate.verify(self.limits, cohort)
        rows = self.rows(cohort)
        return likelihood_of(rows, self.limits.gate.design.matrix(rows))

    def local(self, cohort: CohortRows) -> Derivatives | None:
        """None for a step that is steep, fits these rows far worse than none, and rests on two people."""
        likelihood, rows = self.likelihood(cohort), self.rows(cohort)
        with np.errstate(all="ignore"):
            found = likelihood.at(self.beta)
        if not all(np.all(np.abs(part) < _LARGEST) for part in found[:3]):
            return None
        if cohort.study.family == "gaussian" or not cohort.study.guarded or not found.weights.any():
            return found
        weights = rows.by_person(found.weights)
        is_narrow = 2 * np.partition(np.append(weights, 0), -2)[-2:].sum() > weights.sum()
        eta = likelihood.x @ self.beta if is_narrow else np.zeros(1)
        return None if eta.std() > _STEEP and found.deviance > 2 * likelihood.ignorant() else found

    def sound(self, cohort: CohortRows) -> Likelihood:
        if self.local(cohort) is None:
            raise BadMessage("the coefficients would put all the weight on one or two people")
        return self.likelihood(cohort)


def outcome_scale(study: StudyContext) -> tuple[float, float]:
    """The centre and the unit in which the fit takes its outcome."""
    target = study.schema.target
    is_scaled = study.family == "gaussian" and isinstance(target, Quantity)
    return (target.mean, target.std) if is_scaled and isinstance(target, Quantity) else (0.0, 1.0)


def likelihood_of(rows: CohortRows, x: Floats) -> Likelihood:
    study, (centre, unit) = rows.study, outcome_scale(rows.study)
    if study.family == "cox":
        return Cox(x, rows.time, rows.outcome == 1)
    if study.family == "poisson" and (rows.outcome < 0).any():
        problem = f"a Poisson outcome is a count, and {study.outcome} has negative values"
        raise InputError(
            f"{rows.table.name}: {problem}. List codes for gaps in data.missing.", public=problem
        )
    return Glm(LINKS[study.family], x, (rows.outcome - centre) / unit, study.analysis.site_effects)


class Covariance(NamedTuple):
    """Along a frame's axes, each term's block; and the chi-squared that all terms together are 0."""

    blocks: Floats
    overall: float


class Blinded(AtCoefficients[T], Generic[T]):
    """Several arrays, whose matrices travel under `Blinds` and in these `units` of the regressors."""

    units: FloatField

    def shapes(self, study: StudyContext) -> Shapes:
        raise NotImplementedError

    def arrays(self, cohort: CohortRows, frame: Frame, blinds: Blinds) -> Sequence[Floats]:
        raise NotImplementedError

    def opened(self, totals: Sequence[Floats], frame: Frame) -> T:
        raise NotImplementedError

    def frame(self, study: StudyContext) -> Frame:
        is_sound = np.isfinite(self.units).all() and self.units.min(initial=0) >= 0 and self.units.any()
        if self.units.shape != self.beta.shape or not is_sound:
            raise BadMessage("the units do not fit the terms")
        return Frame.of(self.limits.gate.design.regressors(study), self.units)

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return (sum(map(math.prod, self.shapes(study))),)

    def values(self, cohort: CohortRows) -> Floats:
        self.likelihood(cohort)
        arrays = self.arrays(cohort, self.frame(cohort.study), Blinds(cohort, self.digest))
        return np.concatenate([own.ravel() for own in arrays])

    def meaning(self, total: Floats, study: StudyContext) -> T:
        shapes = self.shapes(study)
        parts = np.split(total, np.cumsum([math.prod(own) for own in shapes])[:-1])
        return self.opened([*map(np.reshape, parts, shapes)], self.frame(study))

    @property
    def _size(self) -> int:
        return int(np.count_nonzero(self.units))

    def _tested(self, information: Floats, frame: Frame) -> Floats:
        """The information times the coefficients, and times the first regressor."""
        return np.column_stack([information @ (self.beta[frame.live] / frame.units), information[0]])

    def _wald_shapes(self, study: StudyContext, blocks: int) -> Shapes:
        size = self._size
        return [(blocks * size, (blocks + 1) * size), (size, size + 1 + has_intercept(study))]


def _wald(total: Floats) -> float:
    """With an intercept, that is left free."""
    form = form_of(total)
    return max(float(form[0, 0] - (form[0, 1] ** 2 / form[1, 1] if len(form) > 1 else 0)), 0.0)


class Point(NamedTuple):
    """The whole likelihood at the query's coefficients. `sites` have rows; `declined` would not step there.

    `diagonal` is roughly the information's. `system` is the information and then the score, blinded.
    """

    query: NewtonStep
    declined: int
    sites: int
    empty: int  # sites with nobody in the cohort
    deviance: float
    diagonal: Floats
    system: Floats
    covariance: Covariance | None


class NewtonStep(Blinded[Point]):
    """Only one that `may_be_last` gives the covariance."""

    kind = "query.newton"
    reveals = (
        "at each of about six steps, the pooled deviance, the next coefficients and roughly the diagonal"
        " of the information matrix, whose rest the sites scramble; at the last, each term's errors"
    )

    may_be_last: bool = False

    def shapes(self, study: StudyContext) -> Shapes:
        size = len(self.beta)
        return [(4,), (size,), (size, size + 1), *self._wald_shapes(study, 1) * self.may_be_last]

    def values(self, cohort: CohortRows) -> Floats:
        found = super().values(cohort)
        return found if np.abs(found).max() < _LARGEST else np.eye(1, len(found))[0]

    def arrays(self, cohort: CohortRows, frame: Frame, blinds: Blinds) -> list[Floats]:
        found, likelihood, units = self.local(cohort), self.likelihood(cohort), self.units
        own = found or likelihood.nothing()
        arrays = [
            np.array([found is None, len(likelihood.x) > 0, not len(cohort), own.deviance]),
            blinds.blurred(np.diag(own.information)),
            blinds.system(own.information * np.outer(units, units), own.score * units),
        ]
        if self.may_be_last:
            tested = self._tested(information := frame.scaled(own.information), frame)
            arrays.append(blinds.corner(information, frame))
            arrays.append(blinds.form(information, tested[:, : 1 + has_intercept(cohort.study)]))
        return arrays

    def opened(self, totals: Sequence[Floats], frame: Frame) -> Point:
        (declined, sites, empty, deviance), diagonal, system, *last = totals
        is_whole = last and not round(declined)
        covariance = Covariance(frame.corner(last[0]), _wald(last[1])) if is_whole else None
        return Point(
            self, round(declined), round(sites), round(empty), deviance, diagonal, system, covariance
        )


class Sandwich(Blinded[Covariance]):
    """The covariance from the products of each person's score."""

    kind = "query.sandwich"
    reveals = "if people have several rows, each term's errors once more, from each person's score"

    def shapes(self, study: StudyContext) -> Shapes:
        return self._wald_shapes(study, 2)

    def arrays(self, cohort: CohortRows, frame: Frame, blinds: Blinds) -> list[Floats]:
        likelihood = self.sound(cohort)
        scores = self.rows(cohort).by_person(likelihood.row_scores(self.beta))
        meat, bread = frame.scaled(scores.T @ scores), frame.scaled(likelihood.at(self.beta).information)
        return [
            blinds.corner(np.block([[-meat, bread], [bread, 0 * bread]]), frame),
            blinds.form(meat, self._tested(bread, frame)[:, : 1 + has_intercept(cohort.study)]),
        ]

    def opened(self, totals: Sequence[Floats], frame: Frame) -> Covariance:
        return Covariance(frame.corner(totals[0]), _wald(totals[1]))


class Trend(Blinded[tuple[Floats, Covariance]]):
    """The score for effects that change with time (see `Cox.trend`), and its covariance beside the fit."""

    kind = "query.trend"
    reveals = "each term's pooled score and its errors, weighted by time, to test proportional hazards"
    analyses = ("cox",)

    def shapes(self, study: StudyContext) -> Shapes:
        size = self._size
        return [(size,), (3 * size, 4 * size), (2 * size, 2 * size + 1)]

    def arrays(self, cohort: CohortRows, frame: Frame, blinds: Blinds) -> list[Floats]:
        if not isinstance(likelihood := self.sound(cohort), Cox):
            raise BadMessage("only a Cox model has hazards")
        score, *weighted = likelihood.trend(self.beta)
        plain, once, twice = map(frame.scaled, (likelihood.at(self.beta).information, *weighted))
        score, joint = score[frame.live] * frame.units, np.block([[plain, once], [once, twice]])
        border = np.vstack([0 * plain, np.eye(len(plain)) / len(cohort.seat.roster)])
        return [
            score,
            blinds.corner(np.block([[-joint, border], [border.T, 0 * plain]]), frame),
            blinds.form(joint, np.append(0 * score, score)),
        ]

    def opened(self, totals: Sequence[Floats], frame: Frame) -> tuple[Floats, Covariance]:
        return totals[0], Covariance(frame.corner(totals[1]), _wald(totals[2]))
