"""The server's side of `glm` and `cox`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import linalg, special

from unskew.analyses.disclosure.releases import Cover
from unskew.analyses.fits.design import Predictor, Regressor, has_intercept
from unskew.analyses.fits.likelihoods import LINKS
from unskew.analyses.fits.newton import (
    AtCoefficients,
    Meat,
    NewtonStep,
    Point,
    Trend,
    maximise,
    outcome_scale,
)
from unskew.analyses.fits.settling import settle
from unskew.analyses.fits.validation import validate
from unskew.analyses.results import ChiSquared, Coefficient, FitResult
from unskew.analyses.statistic import Sites
from unskew.analyses.study import CohortRows, Floats, Mask, StudyContext, Z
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


class Errors(NamedTuple):
    """The covariance of the standardised coefficients, and for Student's t its degrees of freedom."""

    covariance: Floats
    freedom: float


def fit(sites: Sites, earlier: Sequence[Cover]) -> tuple[FitResult, Predictor]:
    study, (limits, heads, events) = sites.study, settle(sites, earlier)
    flow, people = heads.flow, heads.people
    design, level = limits.gate.design, _level(study, events / flow.analysed)
    regressors = design.regressors(study)
    step = NewtonStep(
        clearance=limits.gate.clearance, limits=limits, beta=_start(study, regressors, level, flow.analysed)
    )
    point, live = maximise(sites, step, regressors)
    step = step.model_copy(update={"beta": point.beta})
    meat = sites.sum(Meat.at(step)) if people < flow.analysed else None
    errors = _errors(point, live, meat, flow.analysed, people, study)
    aliased = [own.name for own, is_live in zip(regressors, live, strict=True) if not is_live]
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
        clusters=None if meat is None else people,
        coefficients=_coefficients(point.beta, errors, live, regressors, study),
        reference={name: study.levels(name)[codes[0]] for name, codes in design.levels.items()},
        knots={name: list(knots) for name, knots in design.knots.items()},
        tests=_by_term(point.beta, errors.covariance, live, regressors),
        deviance=point.deviance * outcome_scale(study)[1] ** 2,
        proportional_hazards=_hazards(sites.sum(Trend.at(step)), point, live, regressors)
        if study.family == "cox"
        else None,
        **validate(sites, step, point, live),
    )
    anchor = 0.0 if has_intercept(study) else float(sites.sum(Anchor.at(step, level=level))[0])
    return found, Predictor(design=design, beta=tuple(point.beta.tolist()), anchor=anchor)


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


def _inverse(matrix: Floats, live: Mask) -> Floats:
    """Of the part that is live, with zeros elsewhere."""
    inverse, part = np.zeros_like(matrix), matrix[np.ix_(live, live)]
    scale = np.outer(root := np.sqrt(np.diag(part).clip(min=1e-300)), root)
    inverse[np.ix_(live, live)] = linalg.pinvh(part / scale, rtol=1e-15) / scale
    return inverse


def _errors(
    point: Point, live: Mask, meat: Floats | None, rows: int, people: int, study: StudyContext
) -> Errors:
    bread = _inverse(point.information, live)
    freedom = max(rows - live.sum() - point.sites * study.analysis.site_effects, 1)
    if meat is not None:
        correction = 1.0 if study.family == "cox" else people / (people - 1) * (rows - 1) / freedom
        return Errors(correction * bread @ meat @ bread, math.inf)
    if study.family == "gaussian":
        return Errors(bread * point.deviance / freedom, freedom)
    return Errors(bread, math.inf)


def _coefficients(
    beta: Floats, errors: Errors, live: Mask, regressors: Sequence[Regressor], study: StudyContext
) -> dict[str, Coefficient]:
    """In the units of the columns and of the outcome."""
    (centre, unit), undo = outcome_scale(study), np.diag([1 / own.scale for own in regressors])
    if has_intercept(study):
        undo[0, 1:] = [-own.centre / own.scale for own in regressors[1:]]
    estimates = unit * undo @ beta + [0.0 if own.pieces else centre for own in regressors]
    ses = unit * np.sqrt(np.diag(undo @ errors.covariance @ undo.T).clip(min=1e-300))
    is_normal = math.isinf(errors.freedom)
    reach = Z if is_normal else special.stdtrit(errors.freedom, 0.975)
    found = {own.name: Coefficient() for own in regressors}
    for index in np.flatnonzero(live).tolist():
        estimate, se = estimates[index], ses[index]
        tail = (
            special.ndtr(-abs(estimate / se))
            if is_normal
            else special.stdtr(errors.freedom, -abs(estimate / se))
        )
        found[regressors[index].name] = Coefficient(
            estimate=estimate, se=se, low=estimate - reach * se, high=estimate + reach * se, p=2 * tail
        )
    return found


def _test(vector: Floats, covariance: Floats, part: Mask) -> ChiSquared:
    chi2 = max(float(vector @ _inverse(covariance, part) @ vector), 0.0)
    return ChiSquared(chi2=chi2, df=int(part.sum()), p=special.chdtrc(part.sum(), chi2))


def _by_term(
    vector: Floats, covariance: Floats, live: Mask, regressors: Sequence[Regressor]
) -> dict[str, ChiSquared]:
    """That each term's part of `vector` is 0, and last that all are."""
    terms = np.array([own.term if own.pieces else "" for own in regressors])
    parts = {term: live & (terms == term) for term in terms.tolist() if term} | {
        "(all)": live & (terms != "")
    }
    return {term: _test(vector, covariance, part) for term, part in parts.items() if part.any()}


def _hazards(
    trend: Floats, point: Point, live: Mask, regressors: Sequence[Regressor]
) -> dict[str, ChiSquared]:
    """The score test of Grambsch and Therneau."""
    once, twice = trend[1:].reshape(2, len(live), -1)
    return _by_term(trend[0], twice - once @ _inverse(point.information, live) @ once, live, regressors)


def _aliased(names: Sequence[str], study: StudyContext) -> str:
    why = "" if has_intercept(study) else ", or constant within every site"
    return f"{listed(names)} cannot be estimated: it is aliased, that is a sum of earlier terms{why}."
