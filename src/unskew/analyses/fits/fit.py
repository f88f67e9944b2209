"""The server's side of `glm` and `cox`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special

from unskew.analyses.disclosure.overlap import Heads
from unskew.analyses.disclosure.releases import Cover
from unskew.analyses.fits.design import Predictor, Regressor, has_intercept
from unskew.analyses.fits.effects import Effects, by_term
from unskew.analyses.fits.likelihoods import LINKS
from unskew.analyses.fits.newton import maximise
from unskew.analyses.fits.settling import settle
from unskew.analyses.fits.sums import (
    AtCoefficients,
    Covariance,
    NewtonStep,
    Point,
    Sandwich,
    Trend,
    outcome_scale,
)
from unskew.analyses.results import Coefficient, FitResult
from unskew.analyses.statistic import Sites
from unskew.analyses.study import CohortRows, Floats, StudyContext
from unskew.base.text import listed
from unskew.data.targets.regression import Quantity
from unskew.data.targets.survival import EventTime

if TYPE_CHECKING:
    from unskew.job.prospect import Prospect

_SHIFTS = np.linspace(-10, 10, 81)


class Anchor(AtCoefficients[Floats]):
    """With noise: the outcomes' sum, and the predictions' at each of some intercepts for all sites."""

    kind = "query.anchor"
    reveals = "with noise, the pooled outcome and predictions, which set a level for the coordinator's model"

    level: float

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return super().is_asked(run) and bool(
            (own := run.job.analysis) and (own.site_effects or own.is_survival)
        )

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return (1 + len(_SHIFTS),)

    def values(self, cohort: CohortRows) -> Floats:
        rows, study = self.rows(cohort), cohort.study
        eta, (centre, unit) = self.sound(cohort).x @ self.beta + self.level, outcome_scale(study)
        if isinstance(target := study.schema.target, EventTime):
            eta = eta + np.log(target.expected(rows.time).clip(min=1e-12))
        mean = LINKS["poisson" if study.family == "cox" else study.family].mean
        most = math.log(10 * max(1.0, math.exp(self.level))) + 5 if mean is np.exp else np.inf
        sums = [
            ((rows.outcome - centre) / unit).sum(),
            *(mean(np.minimum(eta + s, most)).sum() for s in _SHIFTS),
        ]
        return rows.noised(
            np.array(sums), max(1.0, math.exp(self.level)) if study.family == "poisson" else 1.0
        )

    def meaning(self, total: Floats, study: StudyContext) -> Floats:
        return self.level + np.interp(total[:1], np.sort(total[1:]), _SHIFTS)


class Fitted(NamedTuple):
    """`step` is at the estimate, for the sums that follow."""

    result: FitResult
    predictor: Predictor
    step: NewtonStep
    sites: int  # that have rows in it


def fit(sites: Sites, earlier: Sequence[Cover]) -> Fitted:
    study, (limits, heads, events) = sites.study, settle(sites, earlier)
    flow, design = heads.flow, limits.gate.design
    regressors, level = design.regressors(study), _level(study, events / flow.analysed)
    start = _start(study, regressors, level, flow.analysed)
    first = NewtonStep(clearance=limits.gate.clearance, limits=limits, beta=start, units=np.ones(len(start)))
    beta, point = maximise(sites, first, regressors)
    step, frame = point.query.model_copy(update={"beta": beta}), point.query.frame(study)
    kept = [regressors[at] for at in np.flatnonzero(frame.live)]
    estimates = beta[frame.live] / frame.units @ frame.axes
    effects = Effects(kept, frame, estimates, *_errors(sites, point, heads), *outcome_scale(study))
    aliased = [own.name for own in regressors if own not in kept]
    found = FitResult(
        analysis="cox" if study.family == "cox" else "glm",
        family=study.family,
        outcome=study.outcome + (f" = {study.schema.classes[1]}" if study.family == "binomial" else ""),
        site_effects=not has_intercept(study),
        sites=sites.names,
        rows=flow.analysed,
        flow=flow,
        notes=[_aliased(aliased, study)] if aliased else [],
        about_events=5 * max(round(events / 5), 1) if study.family in ("binomial", "cox") else None,
        clusters=heads.people if heads.people < flow.analysed else None,
        coefficients={own.name: Coefficient() for own in regressors} | effects.coefficients(),
        reference={name: study.levels(name)[codes[0]] for name, codes in design.levels.items()},
        knots={name: list(knots) for name, knots in design.knots.items()},
        splines=effects.splines(),
        tests=by_term(estimates, effects.covariance, kept),
        deviance=point.deviance * outcome_scale(study)[1] ** 2,
        proportional_hazards=by_term(*sites.sum(Trend.at(step, units=step.units)), kept)
        if study.family == "cox"
        else None,
    )
    anchor = 0.0 if has_intercept(study) else float(sites.sum(Anchor.at(step, level=level))[0])
    return Fitted(
        found,
        Predictor(design=design, beta=tuple(beta.tolist()), anchor=anchor),
        step,
        point.sites + point.empty,
    )


def _level(study: StudyContext, rate: float) -> float:
    """About the linear predictor of a model without terms."""
    if study.family == "binomial":
        return float(special.logit(np.clip(rate, 1e-4, 1 - 1e-4)))
    target = study.schema.target
    is_count = study.family == "poisson" and isinstance(target, Quantity)
    return math.log(max(target.mean, target.std / 10)) if is_count and isinstance(target, Quantity) else 0.0


def _start(study: StudyContext, regressors: Sequence[Regressor], level: float, rows: int) -> Floats:
    """A Cox model starts away from 0, where its sums would be those of any other with one of its terms."""
    if study.family == "cox":
        return np.random.default_rng(rows).normal(0, 0.2 / math.sqrt(len(regressors)), len(regressors))
    return np.array([0.0 if own.pieces else level for own in regressors])


def _errors(sites: Sites, point: Point, heads: Heads) -> tuple[Covariance, float]:
    """And for Student's t the degrees of freedom."""
    study, step, rows, people = sites.study, point.query, heads.flow.analysed, heads.people
    freedom = max(rows - int(np.count_nonzero(step.units)) - point.sites * study.analysis.site_effects, 1)
    assert point.covariance
    (blocks, overall), is_linear = point.covariance, study.family == "gaussian"
    factor = max(point.deviance, 1e-30) / freedom if is_linear else 1.0
    if people < rows:
        (blocks, overall), is_linear = sites.sum(Sandwich.at(step, units=step.units)), False
        factor = 1.0 if study.family == "cox" else people / (people - 1) * (rows - 1) / freedom
    return Covariance(blocks * factor, overall / factor), freedom if is_linear else math.inf


def _aliased(names: Sequence[str], study: StudyContext) -> str:
    why = "" if has_intercept(study) else ", or constant within every site"
    return f"{listed(names)} cannot be estimated: it is aliased, that is a sum of earlier terms{why}."
