"""Newton's method over summed scores and information, and the sums that follow it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
from scipy import linalg

from unskew.analyses.disclosure.gates import Passed
from unskew.analyses.disclosure.overlap import Covered
from unskew.analyses.fits.design import Regressor
from unskew.analyses.fits.likelihoods import LINKS, Cox, Derivatives, Glm, Likelihood
from unskew.analyses.fits.screening import Limits
from unskew.analyses.statistic import FloatField, Sites
from unskew.analyses.study import CohortRows, Floats, Mask, StudyContext
from unskew.base.text import listed
from unskew.data.targets.regression import Quantity
from unskew.errors import BadMessage, InputError

T = TypeVar("T")

MOST_STEPS = 40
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


class Point(NamedTuple):
    """The whole likelihood at `beta`. `sites` have rows; `declined` would not take the step."""

    beta: Floats
    declined: int
    sites: int
    deviance: float
    score: Floats
    information: Floats


class NewtonStep(AtCoefficients[Point]):
    kind = "query.newton"
    reveals = (
        "at each of about six steps, the pooled deviance, score and information matrix. The matrix holds"
        " each two-way table of the terms' levels, small cells too; it is not stored"
    )

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return (3 + len(self.beta) * (len(self.beta) + 1),)

    def values(self, cohort: CohortRows) -> Floats:
        found, likelihood = self.local(cohort), self.likelihood(cohort)
        own = found or likelihood.nothing()
        head = [found is None, len(likelihood.x) > 0, own.deviance]
        return np.concatenate([head, own.score, own.information.ravel()])

    def meaning(self, total: Floats, study: StudyContext) -> Point:
        score, information = np.split(total[3:], [size := len(self.beta)])
        return Point(
            self.beta, round(total[0]), round(total[1]), total[2], score, information.reshape(size, size)
        )


class Meat(AtCoefficients[Floats]):
    """The middle of the sandwich: the products of each person's score."""

    kind = "query.meat"
    reveals = "if people have several rows, the pooled products of each person's score"

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(self.beta), len(self.beta)

    def values(self, cohort: CohortRows) -> Floats:
        scores = self.rows(cohort).by_person(self.sound(cohort).row_scores(self.beta))
        return scores.T @ scores


class Trend(AtCoefficients[Floats]):
    """See `Cox.trend`."""

    kind = "query.trend"
    reveals = "the score and information once more, weighted by time, to test proportional hazards"
    analyses = ("cox",)

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return 1 + 2 * len(self.beta), len(self.beta)

    def values(self, cohort: CohortRows) -> Floats:
        if not isinstance(likelihood := self.sound(cohort), Cox):
            raise BadMessage("only a Cox model has hazards")
        return np.vstack(likelihood.trend(self.beta))


def maximise(sites: Sites, first: NewtonStep, regressors: Sequence[Regressor]) -> tuple[Point, Mask]:
    """The maximum, and which coefficients it has: the others repeat earlier ones, and stay at 0."""
    point = sites.sum(first)
    if point.declined:
        raise _stopped(
            "a site could not take its first step. Check the terms for values far from all others."
        )
    live = _independent(point.information)
    if not live[[bool(own.pieces) for own in regressors]].any():
        names = listed(own.name for own in regressors if own.pieces)
        raise _stopped(
            f"nothing can be estimated, since {names or 'each term'} is constant within every site."
        )
    step, beta = np.zeros(len(live)), np.zeros(len(live))
    beta[live] = point.beta[live] + _solved(point, live, point.information[:, ~live] @ point.beta[~live])
    point, is_indicator, lagging = (
        point._replace(beta=beta),
        [own.is_indicator for own in regressors],
        live & False,
    )
    damped, is_linear = 1.0, sites.study.family == "gaussian"
    last: Point | None = None
    for _ in range(MOST_STEPS):
        before, step = step, np.zeros(len(live))
        step[live] = _solved(point, live, point.score)
        if np.abs(step).max() < 1e-7 or step @ point.score < 1e-15:
            return point._replace(beta=point.beta + step), live
        # Towards infinity the steps stay as long as they were, while what they gain dwindles.
        runaway = (np.abs(step) > 0.3) & (np.abs(step) > 0.6 * np.abs(before)) & (step @ point.score < 0.05)
        if (runaway & lagging).any() and damped == 1:
            raise _separated(
                [own for own, runs in zip(regressors, runaway, strict=True) if runs], sites.study
            )
        reach = 1.0 if is_linear else min(1.0, 4 / np.abs(step[is_indicator]).max(initial=1.0))
        move = _bent(step, point, last, live) if last and damped == reach == 1 else damped * reach * step
        tried = sites.sum(first.model_copy(update={"beta": point.beta + move}))
        if tried.declined or tried.deviance > point.deviance + 1e-9 * (1 + abs(point.deviance)):
            damped /= 3
        else:
            last, point, damped, lagging = point, tried, 1.0, runaway
    raise _stopped(
        "it does not converge. One or two people may carry it at some site: look for values far from all"
        " others, or for terms that nearly separate the outcomes."
    )


def _bent(step: Floats, point: Point, last: Point, live: Mask) -> Floats:
    """Newton's step, if along each axis the information goes on changing exponentially, as since `last`.

    That saves an exchange or two, most of all for a rare level with a large effect.
    """
    now, before = (own.information[np.ix_(live, live)] for own in (point, last))
    try:
        ratios, axes = linalg.eigh(before, now)
    except linalg.LinAlgError:
        return step
    ahead, behind = (own[live] @ now @ axes for own in (step, point.beta - last.beta))
    share = np.divide(ahead, behind, out=np.zeros(len(ahead)), where=np.abs(ahead) < np.abs(behind))
    change = (-np.log(ratios.clip(min=1e-9)) * share).clip(-0.6, 0.6)
    stretch = np.divide(np.log1p(change), change, out=np.ones(len(change)), where=change != 0)
    bent = step.copy()
    bent[live] += axes @ (ahead * (stretch - 1))
    return bent


def _solved(point: Point, live: Mask, vector: Floats) -> Floats:
    information = point.information[np.ix_(live, live)]
    scale = np.sqrt(np.diag(information)).clip(min=1e-150)
    return np.asarray(
        linalg.pinvh(information / np.outer(scale, scale), rtol=1e-15) @ (vector[live] / scale) / scale
    )


def _independent(information: Floats) -> Mask:
    """Which regressors are not, to within rounding, sums of earlier ones."""
    rest, own = information.copy(), np.diag(information)
    live = own > 1e-11 * max(own.max(initial=0), 1)
    for index in range(len(own)):
        live[index] &= rest[index, index] > 1e-10 * own[index]
        if live[index]:
            rest -= np.outer(rest[index], rest[index]) / rest[index, index]
    return live


def _separated(regressors: Sequence[Regressor], study: StudyContext) -> InputError:
    names = listed(own.name for own in regressors if own.pieces)
    return _stopped(
        f"there is separation. By {names}, {study.outcome} can be told for certain in some rows, so the"
        " estimate is infinite. Merge such levels in data.derive, or leave the term out."
    )


def _stopped(problem: str) -> InputError:
    return InputError(message := f"The fit has stopped: {problem}", public=message)
