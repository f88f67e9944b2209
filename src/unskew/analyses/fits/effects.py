"""From a fit's estimates and their covariance to what a paper prints: intervals, tests and curves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from unskew.analyses.fits.blinds import Frame, solved
from unskew.analyses.fits.design import Regressor, spline
from unskew.analyses.fits.sums import Covariance
from unskew.analyses.quantiles import roundest
from unskew.analyses.results import ChiSquared, Coefficient, EffectCurve
from unskew.analyses.study import Floats, Z

_POINTS = 41  # of a curve


@dataclass(frozen=True)
class Effects:
    """Of the live `regressors`, along the frame's axes. The outcome has this `centre` and `unit`."""

    regressors: Sequence[Regressor]
    frame: Frame
    estimates: Floats
    covariance: Covariance
    freedom: float  # of Student's t
    centre: float
    unit: float

    @property
    def _reach(self) -> float:
        return Z if math.isinf(self.freedom) else float(special.stdtrit(self.freedom, 0.975))

    def coefficients(self) -> dict[str, Coefficient]:
        """In the units of the columns and of the outcome."""
        units, reach = self.unit * self.frame.lengths, self._reach
        values = units * self.estimates + [0.0 if own.pieces else self.centre for own in self.regressors]
        ses = units * np.sqrt(np.diag(self.covariance.blocks).clip(min=1e-300))
        far = -np.abs(values / ses)
        tails = special.ndtr(far) if math.isinf(self.freedom) else special.stdtr(self.freedom, far)
        return {
            own.name: Coefficient(estimate=at, se=se, low=at - reach * se, high=at + reach * se, p=2 * tail)
            for own, at, se, tail in zip(self.regressors, values, ses, tails, strict=True)
        }

    def splines(self) -> dict[str, EffectCurve]:
        """Each between its outer knots, against a round number near the middle ones."""
        curved = (own for own in self.regressors if len(own.pieces) == 1 and own.pieces[0].knots)
        return {own.term: self._curve(own.term, own.pieces[0].knots) for own in curved}

    def _curve(self, term: str, knots: tuple[float, ...]) -> EffectCurve:
        middle, width = float(np.median(knots)), knots[-1] - knots[0]
        reference = roundest(middle - width / 10, middle + width / 10)
        at = np.append(np.linspace(knots[0], knots[-1], _POINTS), reference)
        part = [place for place, own in enumerate(self.regressors) if own.term == term]
        pieces = (self.regressors[place].pieces[0] for place in part)
        basis = np.array([spline(at, knots[own.first], knots) if own.knots else at for own in pieces]).T
        changes = (basis[:-1] - basis[-1]) * self.unit * self.frame.lengths[part]
        variances = (changes @ self.covariance.blocks[np.ix_(part, part)] * changes).sum(1)
        effect, reach = changes @ self.estimates[part], self._reach * np.sqrt(variances.clip(min=0))
        lines = {"values": at[:-1], "estimate": effect, "low": effect - reach, "high": effect + reach}
        return EffectCurve(reference=reference, **{key: own.tolist() for key, own in lines.items()})


def by_term(vector: Floats, covariance: Covariance, regressors: Sequence[Regressor]) -> dict[str, ChiSquared]:
    """That each term's part of `vector` is 0, and last that all are."""

    def test(chi2: float, freedom: int) -> ChiSquared:
        return ChiSquared(chi2=(chi2 := max(chi2, 0.0)), df=freedom, p=special.chdtrc(freedom, chi2))

    terms, found = np.array([own.term if own.pieces else "" for own in regressors]), {}
    for term in dict.fromkeys(filter(None, terms.tolist())):
        own, block = vector[part := terms == term], covariance.blocks[np.ix_(part, part)]
        found[term] = test(float(own @ solved(block, own)), len(own))
    return found | {"(all)": test(covariance.overall, int(np.count_nonzero(terms != "")))}
