"""A fit at a site that had no part in it, and within subgroups."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from scipy import linalg, special

from unskew.analyses.disclosure.gates import UNDER_FIVE, UNDER_TWENTY, Gate, Passed, Range, ask
from unskew.analyses.disclosure.overlap import Covered
from unskew.analyses.fits.design import has_intercept
from unskew.analyses.fits.likelihoods import Glm
from unskew.analyses.fits.newton import AtCoefficients, NewtonStep, Point, likelihood_of, outcome_scale
from unskew.analyses.fits.scores import Ratio, ranking, refitted, transformed
from unskew.analyses.results import SCORES, DecisionCurve, Interval, Performance, PooledInterval
from unskew.analyses.statistic import FloatField, Sites
from unskew.analyses.study import ENOUGH, LEAST, CohortRows, Floats, Ints, Mask, StudyContext, Z
from unskew.errors import BadMessage

if TYPE_CHECKING:
    from unskew.job.prospect import Prospect

T = TypeVar("T")

THRESHOLDS = np.arange(1, 20) / 20
_MOST_ROUNDS = 15


class Scoring(AtCoefficients[T], Generic[T]):
    """With the fit's `information`, a site takes itself out of the fit by one Newton step, at home."""

    information: FloatField

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.job.validation is not None

    def predictors(self, cohort: CohortRows) -> Floats:
        def worked_out() -> Floats:
            likelihood, beta = self.sound(cohort), self.beta
            if len(self.information) not in (0, len(beta) ** 2):
                raise BadMessage("the information does not fit the terms")
            if len(self.information):
                own, live = likelihood.at(beta), np.diag(whole := self.information.reshape(len(beta), -1)) > 0
                others = (whole - own.information) * np.outer(live, live)
                beta = linalg.pinvh(others, rtol=1e-11) @ (others @ beta - own.score)
            return likelihood.x @ beta

        return cohort.kept(("predictors", self.beta.tobytes(), self.information.tobytes()), worked_out)


def _measures(study: StudyContext) -> list[str]:
    return [SCORES[study.family], "slope", *["intercept"] * has_intercept(study)]


def _has_classes(study: StudyContext) -> tuple[int, ...]:
    """The outcomes that five people must have for a score."""
    return {"binomial": (0, 1), "cox": (1,)}.get(study.family, ())


def _scaled_outcome(rows: CohortRows) -> Floats:
    centre, unit = outcome_scale(rows.study)
    return (rows.outcome - centre) / unit


class SiteScores(Scoring[Floats]):
    """For each measure, the sums over sites that REML needs at this variance between them."""

    kind = "query.pool"
    reveals = (
        "weighted sums of the sites' own scores and calibration. With under about ten sites, these show"
        " each one's scores, but not whose they are"
    )

    variances: FloatField

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return bool(run.job.validation and run.job.validation.new_site)

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(_measures(study)), 7

    def values(self, cohort: CohortRows) -> Floats:
        eta, sums = self.predictors(cohort), np.zeros(self.shape(cohort.study))
        scores = cohort.kept(("own scores", eta.tobytes()), lambda: self._own(self.rows(cohort), eta))
        for row, found, between in zip(sums, scores, self.variances.clip(min=0), strict=False):
            if found:
                y, w = found[0], 1 / max(found[1] + between, 1e-7)
                row[:] = 1, w, w * y, w * y * y, w * w / 1e3, w * w * y / 1e3, w * w * y * y / 1e3
        return sums

    def _own(self, rows: CohortRows, eta: Floats) -> list[tuple[float, float] | None]:
        study, y = rows.study, _scaled_outcome(rows)
        if rows.people() < ENOUGH or any(rows.people(y == value) < LEAST for value in _has_classes(study)):
            return []
        is_linear, slope = study.family == "gaussian", likelihood_of(rows, eta[:, None])
        score = transformed(ranking(rows, eta, y, slope.expected(eta)), bool(_has_classes(study)))
        if not isinstance(slope, Glm):
            return [score, refitted(rows, slope, 1.0, is_linear)]
        found = [score, refitted(rows, replace(slope, own_intercept=True), 1.0, is_linear)]
        return [*found, refitted(rows, replace(slope, x=np.ones((len(y), 1)), offset=eta), 0.0, is_linear)]


def new_site(sites: Sites, step: NewtonStep, information: Floats) -> dict[str, PooledInterval | None]:
    """By random effects: REML, with Hartung and Knapp's interval. None for what under three sites have."""
    names = _measures(sites.study)
    variances = np.zeros(len(names))
    for _ in range(_MOST_ROUNDS):
        count, w, wy, wyy, *squared = sites.sum(
            SiteScores.at(step, information=information, variances=variances)
        ).T
        (ww, wwy, wwyy), used = np.array(squared) * 1e3, variances
        enough = count > 2.5
        mean = wy / (w := np.where(enough, w, 1.0))
        change = np.where(enough, (wwyy - 2 * mean * wwy + mean**2 * ww - w) / ww.clip(min=1e-300) + 1 / w, 0)
        variances = (variances + change).clip(min=0)
        if (np.abs(variances - used) <= 1e-3 * (used + 1 / w)).all():
            break
    spread = (wyy - mean * wy).clip(min=0) / ((count - 1).clip(min=1) * w)
    found = zip(names, enough, count.round(), mean, spread, used, strict=True)
    return {name: _pooled(_back(name, sites.study), *own) if fine else None for name, fine, *own in found}


def _back(measure: str, study: StudyContext) -> Callable[[float], float]:
    """From the scale on which it is pooled."""
    if measure in ("slope", "intercept"):
        return lambda value: value * (outcome_scale(study)[1] if measure == "intercept" else 1)
    return (lambda value: -math.expm1(min(value, 50))) if measure == "r2" else special.expit


def _interval(mean: float, reach: float, back: Callable[[float], float]) -> tuple[float, float]:
    low, high = sorted(float(back(mean + side * reach)) for side in (-1, 1))
    return low, high


def _pooled(
    back: Callable[[float], float], count: float, mean: float, spread: float, between: float
) -> PooledInterval:
    low, high = _interval(mean, special.stdtrit(count - 1, 0.975) * math.sqrt(spread), back)
    reach = special.stdtrit(count - 2, 0.975) * math.sqrt(between + spread)
    return PooledInterval(
        estimate=back(mean), low=low, high=high, range=_interval(mean, reach, back), sites=int(count)
    )


def _subgroups(study: StudyContext) -> list[tuple[str, int]]:
    """Everybody, and then each level of each column."""
    names = study.validation.subgroups if study.validation else ()
    return [("", 0), *((name, code) for name in names for code in range(len(study.levels(name)) - 2))]


def _masks(rows: CohortRows) -> Iterator[Mask]:
    return (
        rows.codes(name) == code if name else np.ones(len(rows), bool)
        for name, code in _subgroups(rows.study)
    )


class SubgroupSizes(Covered[Ints], Gate):
    kind = "query.subgroup_sizes"
    analyses = ("glm", "cox")

    def barred(self, study: StudyContext) -> list[Range]:
        return [UNDER_TWENTY, *[UNDER_FIVE] * len(_has_classes(study))] * len(_subgroups(study))

    def counts(self, cohort: CohortRows) -> list[int]:
        rows = self.rows(cohort)
        outcomes = [True, *(rows.outcome == value for value in _has_classes(cohort.study))]
        return [rows.people(mask & outcome) for mask in _masks(rows) for outcome in outcomes]


class Performances(Scoring[Floats]):
    """With noise, each subgroup's rows, two ratios, and for a decision curve what each threshold finds."""

    kind = "query.performances"
    reveals = (
        "with noise, the pooled scores, and observed and expected outcomes, of everybody and of each"
        " subgroup of twenty people"
    )

    sizes: Passed[SubgroupSizes]

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(_subgroups(study)), 11 + 2 * len(THRESHOLDS) * (study.family == "binomial")

    def values(self, cohort: CohortRows) -> Floats:
        rows, eta = self.rows(cohort), self.predictors(cohort)
        expected, y = self.likelihood(cohort).expected(eta), _scaled_outcome(rows)
        sums, noise = np.zeros((2, *self.shape(cohort.study)))
        passed = self.sizes.checked(cohort).reshape(len(sums), -1).min(1)
        for index, mask in enumerate(_masks(rows)):
            if passed[index]:
                own = rows.take(mask)
                ratios = [
                    *ranking(own, eta[mask], y[mask], expected[mask]),
                    *Ratio.of(own, y[mask], expected[mask]),
                ]
                flagged = expected[mask] > THRESHOLDS[:, None][: (sums.shape[1] - 11) // 2]
                sums[index] = len(own), *ratios, *flagged @ y[mask], *flagged.sum(1)
                noise[index] = 1.0
                noise[index, 1:11] = 0.5 * np.abs(ratios) / max(len(own), 1)  # half of what a row adds
                noise[index, 6] = max(noise[index, 6], 1.0)
        return rows.noised(sums, noise)


def performances(
    sites: Sites, step: NewtonStep, information: Floats
) -> tuple[Performance | None, dict[str, dict[str, Performance | None]], DecisionCurve | None]:
    """Of everybody, by subgroup, and for a binomial fit everybody's decision curve."""
    study, sizes = sites.study, ask(sites, SubgroupSizes(clearance=step.clearance))
    sums = sites.sum(Performances.at(step, information=information, sizes=sizes))
    passed = sizes.cells.reshape(len(sums), -1).min(1)
    overall, *rest = (
        _performance(own, study) if fine else None for own, fine in zip(sums, passed, strict=True)
    )
    subgroups: dict[str, dict[str, Performance | None]] = {}
    for (name, code), found in zip(_subgroups(study)[1:], rest, strict=True):
        subgroups.setdefault(name, {})[study.levels(name)[code]] = found
    return overall, subgroups, _decisions(sums[0]) if overall and study.family == "binomial" else None


def _performance(sums: Floats, study: StudyContext) -> Performance:
    def estimate(ratio: Ratio, is_share: bool, back: Callable[[float], float]) -> Interval | None:
        if not (found := transformed(ratio, is_share)):
            return None
        low, high = _interval(found[0], Z * math.sqrt(found[1]), back)
        return Interval(estimate=back(found[0]), low=low, high=high)

    return Performance(
        about_rows=5 * round(sums[0] / 5),
        score=estimate(Ratio(*sums[1:6]), bool(_has_classes(study)), _back(SCORES[study.family], study)),
        observed_over_expected=None
        if study.family == "gaussian"
        else estimate(Ratio(*sums[6:11]), False, math.exp),
    )


def _decisions(sums: Floats) -> DecisionCurve:
    rows, events, (found, flagged), odds = (
        sums[0],
        sums[6],
        sums[11:].reshape(2, -1),
        THRESHOLDS / (1 - THRESHOLDS),
    )
    model, everybody = (found - (flagged - found) * odds) / rows, (events - (rows - events) * odds) / rows
    return DecisionCurve(
        thresholds=THRESHOLDS.tolist(), model=model.round(4).tolist(), everybody=everybody.round(4).tolist()
    )


def validate(sites: Sites, step: NewtonStep, point: Point, live: Mask) -> dict[str, Any]:
    """The fields of a Fit that [validation] asks for."""
    if not (wanted := sites.study.validation):
        return {}
    information = point.information * np.outer(live, live) if wanted.new_site else np.zeros(0)
    found = dict(
        zip(
            ("performance", "subgroups", "decision_curve"),
            performances(sites, step, information),
            strict=True,
        )
    )
    return found | {"new_site": new_site(sites, step, information) if wanted.new_site else None}
