"""How well predictions do at one site. A score is a ratio of two sums, which also give its variance."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from unskew.analyses.fits.likelihoods import Likelihood
from unskew.analyses.study import Floats, Mask, PeopleRows
from unskew.analyses.validation.predictions import Predictions

_RISK_BINS = 256  # within which a C-index takes risks for tied


class Ratio(NamedTuple):
    """The sum of some a over that of some b, as the five sums that give it and its variance."""

    a: float
    b: float
    aa: float
    ab: float
    bb: float

    @classmethod
    def of(cls, rows: PeopleRows, a: Floats, b: Floats, counted: int = 1) -> Ratio:
        """From each row's parts. In a score of pairs, each pair is `counted` twice."""
        a, b = rows.by_person(np.column_stack([a, b])).T
        return cls(a.sum() / counted, b.sum() / counted, a @ a, a @ b, b @ b)

    @property
    def value(self) -> float:
        return self.a / self.b

    @property
    def variance(self) -> float:
        return max(self.aa - 2 * self.value * self.ab + self.value**2 * self.bb, 0) / self.b**2


def ranking(rows: Predictions) -> Ratio:
    """The AUC, the C-index, the accuracy, or else the share of the variance that is left unexplained."""
    y = rows.y
    if rows.scheme.score == "auc":
        right, pairs = _auc_pairs(rows.eta, y == 1)
    elif rows.scheme.score == "c_index":
        right, pairs = _timed_pairs(rows.eta, rows.time, y == 1)
    elif rows.scheme.score == "accuracy":
        return Ratio.of(rows, y, np.ones(len(y)))
    else:
        return Ratio.of(rows, (y - rows.expected) ** 2, (y - y.sum() / max(len(y), 1)) ** 2)
    return Ratio.of(rows, right / max(len(y), 1), pairs / max(len(y), 1), counted=2)


def transformed(ratio: Ratio, is_share: bool) -> tuple[float, float] | None:
    """The logit of a share, or else the logarithm, with its variance; None where that is infinite."""
    if ratio.b <= 0 or ratio.a <= 0 or (is_share and ratio.value >= 1) or not ratio.variance:
        return None
    value = ratio.value
    slope = value * (1 - value) if is_share else value
    return float(special.logit(value) if is_share else np.log(value)), ratio.variance / slope**2


def refitted(
    rows: PeopleRows, likelihood: Likelihood, start: float, is_linear: bool
) -> tuple[float, float] | None:
    """The one coefficient of `likelihood`, and its variance; None if it is infinite."""
    beta = np.array([start])
    with np.errstate(all="ignore"):
        for _ in range(40):
            found = likelihood.at(beta)
            if not (information := float(found.information[0, 0])) > 1e-8:
                return None
            step = found.score / information
            beta = beta + (step if is_linear else step.clip(-0.5, 0.5))
            if abs(step[0]) < 1e-7:
                break
        else:
            return None
    if rows.person is not None:
        return float(beta[0]), float(
            (rows.by_person(likelihood.row_scores(beta)) ** 2).sum()
        ) / information**2
    dispersion = likelihood.at(beta).deviance / (len(rows) - 2) if is_linear else 1.0
    return float(beta[0]), dispersion / information


def _auc_pairs(eta: Floats, event: Mask) -> tuple[Floats, Floats]:
    """For each row, its pairs with the other outcome that are in the right order, and all of them."""
    right, pairs = np.zeros(len(eta)), np.zeros(len(eta))
    for own, sign in ((event, 1), (~event, -1)):
        others, values = np.sort(sign * eta[~own]), sign * eta[own]
        right[own] = (np.searchsorted(others, values) + np.searchsorted(others, values, "right")) / 2
        pairs[own] = len(others)
    return right, pairs


def _timed_pairs(eta: Floats, time: Floats, event: Mask) -> tuple[Floats, Floats]:
    """The same, for Harrell's pairs: an event, and a row that was followed longer or censored just then."""
    moments, moment = np.unique(2 * np.unique(time, return_inverse=True)[1] + ~event, return_inverse=True)
    distinct, risk = np.unique(eta, return_inverse=True)
    risk = risk * min(_RISK_BINS, len(distinct)) // max(len(distinct), 1)

    def later(rows: Mask) -> Floats:
        return np.asarray(rows.sum() - np.bincount(moment[rows], minlength=len(moments)).cumsum(), float)

    def ended_before(rows: Mask) -> Floats:
        counts = np.bincount(moment[rows & event], minlength=len(moments))
        return np.asarray(counts.cumsum() - counts, float)

    everybody, right = np.ones(len(eta), bool), np.zeros(len(eta))
    lower, higher = np.zeros(len(moments)), ended_before(everybody)
    for rows in (risk == own for own in np.unique(risk)):
        tied_later, tied_before, at = later(rows), ended_before(rows), moment[rows]
        higher -= tied_before
        right[rows] = event[rows] * (lower + tied_later / 2)[at] + (higher + tied_before / 2)[at]
        lower += tied_later
    return right, event * later(everybody)[moment] + ended_before(everybody)[moment]
