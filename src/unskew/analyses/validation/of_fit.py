"""Validating a fit. A site can take itself out of one at home, by a Newton step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from unskew.analyses.fits.blinds import Blinds, sketch, steadied
from unskew.analyses.fits.sums import AtCoefficients, NewtonStep, outcome_scale
from unskew.analyses.results import Validation
from unskew.analyses.statistic import FloatField, Sites
from unskew.analyses.study import CohortRows, Floats, StudyContext
from unskew.analyses.validation.measures import Measure, disclosures
from unskew.analyses.validation.predictions import Predictions, columns_of
from unskew.analyses.validation.run import validate
from unskew.analyses.validation.scheme import Scheme
from unskew.errors import BadMessage

if TYPE_CHECKING:
    from unskew.job.prospect import Prospect


class Sketch(AtCoefficients[Floats]):
    """The information, near enough for a site to leave itself out. The server gets it under a pad."""

    kind = "query.sketch"
    reveals = "nothing of the noised information matrix that it passes on, which is under the sites' pad"

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return super().is_asked(run) and bool(run.job.validation and run.job.validation.new_site)

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(self.beta), len(self.beta)

    def values(self, cohort: CohortRows) -> Floats:
        return self.own(cohort) + self.pad(cohort) / len(cohort.seat.roster)

    def own(self, cohort: CohortRows) -> Floats:
        likelihood, regressors = self.sound(cohort), self.limits.gate.design.regressors(cohort.study)
        return sketch(likelihood.at(self.beta), likelihood.x, self.rows(cohort), regressors)

    def pad(self, cohort: CohortRows) -> Floats:
        return Blinds(cohort, f"{self.limits.gate.digest} {self.beta.tobytes().hex()}").pad(len(self.beta))


class FitMeasure(AtCoefficients[Floats]):
    """With the total of `Sketch` as its `information`, of the fit without this site.

    A regressor whose unit is 0 repeats earlier ones.
    """

    kind = "query.fit_measure"

    measure: Measure
    information: FloatField
    units: FloatField

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return super().is_asked(run) and run.job.validation is not None

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        return disclosures(run.job.validation) if run.job.validation else ()

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return self.measure.shape(Scheme.of_fit(study))

    def values(self, cohort: CohortRows) -> Floats:
        key = "predictions", self.beta.tobytes(), self.information.tobytes(), self.units.tobytes()
        return self.measure.values(self.rows(cohort).kept(key, lambda: self._predictions(cohort)))

    def _predictions(self, cohort: CohortRows) -> Predictions:
        likelihood, rows, scheme = self.sound(cohort), self.rows(cohort), Scheme.of_fit(cohort.study)
        eta, (centre, unit) = likelihood.x @ self._coefficients(cohort), outcome_scale(cohort.study)
        y, time = (rows.outcome - centre) / unit, rows.time if scheme.family == "cox" else 0 * eta
        return Predictions(
            scheme, rows.seat, columns_of(scheme, rows.table, eta, y, likelihood.expected(eta), time)
        )

    def _coefficients(self, cohort: CohortRows) -> Floats:
        beta = self.beta
        if not len(self.information):
            return beta
        if len(self.information) != len(beta) ** 2 or len(self.units) != len(beta):
            raise BadMessage("the information does not fit the terms")
        asked, live = Sketch.at(self), np.outer(self.units > 0, self.units > 0)
        others = (self.information.reshape(live.shape) - asked.pad(cohort) - asked.own(cohort)) * live
        if cohort.study.guarded:
            others = steadied(others, self.limits.gate.design.regressors(cohort.study))
        score = self.likelihood(cohort).at(beta).score
        return np.asarray(linalg.pinvh(others, rtol=1e-11) @ (others @ beta - score))


def validate_fit(sites: Sites, step: NewtonStep) -> Validation:
    scheme, information = Scheme.of_fit(sites.study), np.zeros(0)
    if scheme.new_site:
        information = sites.sum(Sketch.at(step))

    def ask(measure: Measure) -> Floats:
        return sites.sum(FitMeasure.at(step, measure=measure, information=information, units=step.units))

    return validate(ask, scheme, "left-out" if scheme.new_site else "fitted")
