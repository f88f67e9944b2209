"""Validating a fit. A site can take itself out of one at home, by a Newton step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from unskew.analyses.fits.blinds import sketch
from unskew.analyses.fits.design import has_intercept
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
    """The information, near enough for a site to leave itself out, and too rough to show a person."""

    kind = "query.sketch"
    reveals = "the information matrix, with the noise of rows that the sites have made up"

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return super().is_asked(run) and bool(run.job.validation and run.job.validation.new_site)

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return len(self.beta), len(self.beta)

    def values(self, cohort: CohortRows) -> Floats:
        return sketch(self.sound(cohort).at(self.beta), self.rows(cohort), has_intercept(cohort.study))


class FitMeasure(AtCoefficients[Floats]):
    """With the total of `Sketch` as its `information`, of the fit without this site."""

    kind = "query.fit_measure"

    measure: Measure
    information: FloatField

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return super().is_asked(run) and run.job.validation is not None

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        return disclosures(run.job.validation) if run.job.validation else ()

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return self.measure.shape(Scheme.of_fit(study))

    def values(self, cohort: CohortRows) -> Floats:
        key = "predictions", self.beta.tobytes(), self.information.tobytes()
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
        if len(self.information) != len(beta) ** 2:
            raise BadMessage("the information does not fit the terms")
        live = np.diag(whole := self.information.reshape(len(beta), -1)) > 0
        others = (whole - Sketch.at(self).values(cohort)) * np.outer(live, live)
        score = self.likelihood(cohort).at(beta).score
        return np.asarray(linalg.pinvh(others, rtol=1e-11) @ (others @ beta - score))


def validate_fit(sites: Sites, step: NewtonStep) -> Validation:
    scheme, information = Scheme.of_fit(sites.study), np.zeros(0)
    if scheme.new_site:
        information = sites.sum(Sketch.at(step)) * np.outer(live := step.units > 0, live)

    def ask(measure: Measure) -> Floats:
        return sites.sum(FitMeasure.at(step, measure=measure, information=information))

    return validate(ask, scheme, "left-out" if scheme.new_site else "fitted")
