"""One site's part of a likelihood: its deviance, score and information, and each row's part of the score."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from unskew.analyses.study import Floats, Ints, Mask

_BLOCK = 4096  # rows that fit a cache


class Derivatives(NamedTuple):
    """At some coefficients. `weights` say how much of the information each row carries."""

    deviance: float
    score: Floats
    information: Floats
    weights: Floats


class LinkFunction(NamedTuple):
    """A canonical one. `deviance` takes the outcomes and the linear predictors."""

    mean: Callable[[Floats], Floats]
    inverse: Callable[[float], float]
    variance: Callable[[Floats], Floats]
    deviance: Callable[[Floats, Floats], float]


LINKS = {
    "gaussian": LinkFunction(
        lambda eta: eta, float, np.ones_like, lambda y, eta: float((y - eta) @ (y - eta))
    ),
    "binomial": LinkFunction(
        special.expit,
        special.logit,
        lambda mean: mean * (1 - mean),
        lambda y, eta: -2 * float(special.log_expit((2 * y - 1) * eta).sum()),
    ),
    "poisson": LinkFunction(
        np.exp,
        np.log,
        lambda mean: mean,
        lambda y, eta: 2 * float((special.xlogy(y, y) - y * eta - y + np.exp(eta)).sum()),
    ),
}


class Likelihood(ABC):
    x: Floats

    @abstractmethod
    def at(self, beta: Floats) -> Derivatives: ...

    @abstractmethod
    def row_scores(self, beta: Floats) -> Floats:
        """[rows, coefficients], which add up to the score."""

    @abstractmethod
    def expected(self, eta: Floats) -> Floats:
        """Each row's mean outcome, with this site's own intercept or hazard if the model has one."""

    @abstractmethod
    def ignorant(self) -> float:
        """The deviance of a model that knows nothing of the terms."""

    def nothing(self) -> Derivatives:
        size = self.x.shape[1]
        return Derivatives(0.0, np.zeros(size), np.zeros((size, size)), np.zeros(len(self.x)))


@dataclass(frozen=True)
class Glm(Likelihood):
    """With `own_intercept` it is the profile likelihood: the site solves for its intercept, and keeps it."""

    link: LinkFunction
    x: Floats
    y: Floats
    own_intercept: bool = False
    offset: Floats | float = 0.0

    def at(self, beta: Floats) -> Derivatives:
        if not self._is_informative:
            return self.nothing()
        eta = self._shifted(self.x @ beta + self.offset)
        weights = self.link.variance(mean := self.link.mean(eta))
        information = weighted_products(self.x, weights, self._centre(weights))
        return Derivatives(self.link.deviance(self.y, eta), (self.y - mean) @ self.x, information, weights)

    def row_scores(self, beta: Floats) -> Floats:
        if not self._is_informative:
            return np.zeros_like(self.x)
        mean = self.expected(self.x @ beta + self.offset)
        return (self.x - self._centre(self.link.variance(mean))) * (self.y - mean)[:, None]

    def expected(self, eta: Floats) -> Floats:
        return self.link.mean(self._shifted(eta)) if self._is_informative else self.y

    def ignorant(self) -> float:
        level = self.link.inverse((self.y.sum() + 0.5) / (len(self.y) + 1))
        return self.link.deviance(self.y, np.full(len(self.y), level)) + len(self.y)

    def shift(self, eta: Floats) -> float:
        """The intercept with which the mean prediction is the mean outcome, which must have a finite one."""
        shift = self.link.inverse(self.y.mean()) - eta.mean()
        if self.link is LINKS["poisson"]:
            return float(np.log(self.y.sum()) - special.logsumexp(eta))
        reach = 4.0
        for _ in range(100 * (self.link is LINKS["binomial"])):
            mean = self.link.mean(eta + shift)
            step = float(
                np.clip((self.y - mean).sum() / max(self.link.variance(mean).sum(), 1e-300), -reach, reach)
            )
            shift, reach = shift + step, reach * 0.9
            if abs(step) < 1e-8:  # Newton's error is the square of that
                break
        return float(shift)

    @cached_property
    def _is_informative(self) -> bool:
        """Outcomes that are all alike put a site's intercept at infinity, where its rows tell nothing."""
        with np.errstate(divide="ignore"):
            return bool(len(self.y)) and not (
                self.own_intercept and np.isinf(self.link.inverse(self.y.mean()))
            )

    def _shifted(self, eta: Floats) -> Floats:
        return eta + self.shift(eta) if self.own_intercept else eta

    def _centre(self, weights: Floats) -> Floats | float:
        return weights @ self.x / weights.sum() if self.own_intercept else 0.0


def weighted_products(x: Floats, weights: Floats, centre: Floats | float = 0.0) -> Floats:
    """The sum over rows of weight * (x - centre)(x - centre)'. No weight is negative."""
    total, roots = np.zeros((x.shape[1],) * 2), np.sqrt(weights)[:, None]
    for start in range(0, len(x), _BLOCK):
        block = (x[start : start + _BLOCK] - centre) * roots[start : start + _BLOCK]
        total += block.T @ block
    return total


class RiskSets(NamedTuple):
    """At some coefficients: each row's `risk`, and for each event its risk set's `total` and mean row."""

    log_risk: Floats
    risk: Floats
    total: Floats
    mean: Floats


class Cox(Likelihood):
    """The partial likelihood of one stratum, with Efron's rule for ties. It works in order of time."""

    def __init__(self, x: Floats, time: Floats, event: Mask) -> None:
        self._order = np.argsort(time, kind="stable")
        self.x, self._time, self._event = x, time[self._order], event[self._order]
        self._sorted = np.ascontiguousarray(x[self._order]) - x.sum(0) / max(len(x), 1)
        ended = self._time[self._event]
        self._from: Ints = np.searchsorted(self._time, ended)  # the first row at risk at each event
        self._until: Ints = np.searchsorted(ended, self._time, "right")  # the events that each row outlasts
        self._first, self._after = np.searchsorted(ended, ended), np.searchsorted(ended, ended, "right")
        self._gone = (np.arange(len(ended)) - self._first) / (self._after - self._first)  # of the tied events

    def at(self, beta: Floats) -> Derivatives:
        if not self._event.any():
            return self.nothing()
        sets, ones = self._sets(self._sorted @ beta), np.ones(len(self._gone))
        deviance = -2 * float(sets.log_risk[self._event].sum() - np.log(sets.total).sum())
        score, information = self._weighted(sets, ones)
        return Derivatives(
            deviance, score, information, self._in_place(sets.risk * self._exposure(ones / sets.total))
        )

    def trend(self, beta: Floats) -> tuple[Floats, Floats, Floats]:
        """The score for effects that grow with g(t), and the information weighted by g and by its square.

        g is the share of the stratum that has had the event by then, after Kaplan and Meier.
        """
        if not self._event.any():
            return self.nothing().score, self.nothing().information, self.nothing().information
        at_risk = len(self._time) - self._from - (np.arange(len(self._from)) - self._first)
        g = 1 - np.append(1, np.cumprod(1 - 1 / at_risk))[self._first]
        sets = self._sets(self._sorted @ beta)
        return (*self._weighted(sets, g), self._weighted(sets, g**2)[1])

    def row_scores(self, beta: Floats) -> Floats:
        if not self._event.any():
            return np.zeros_like(self.x)
        sets = self._sets(self._sorted @ beta)
        compensated = self._sorted * self._exposure(1 / sets.total)[:, None]
        scores = -sets.risk[:, None] * (compensated - self._exposure(sets.mean / sets.total[:, None]))
        tied = (self._after - self._first)[:, None]
        scores[self._event] += self._sorted[self._event] - self._among_ties(sets.mean) / tied
        return self._in_place(scores)

    def expected(self, eta: Floats) -> Floats:
        if not self._event.any():
            return np.zeros(len(eta))
        sets = self._sets(eta[self._order])
        return self._in_place(sets.risk * self._exposure(1 / sets.total))

    def ignorant(self) -> float:
        return self.at(np.zeros(self.x.shape[1])).deviance + len(self.x)

    def _sets(self, eta: Floats) -> RiskSets:
        log_risk = eta - eta.max()
        risk = np.exp(log_risk)
        weighted = np.column_stack([risk, risk[:, None] * self._sorted])
        sums = weighted[::-1].cumsum(0)[::-1][self._from]
        sums -= self._gone[:, None] * self._among_ties(weighted[self._event])
        return RiskSets(log_risk, risk, sums[:, 0], sums[:, 1:] / sums[:, :1])

    def _weighted(self, sets: RiskSets, g: Floats) -> tuple[Floats, Floats]:
        """The score and the information, with each event weighted by `g`."""
        weights = (sets.risk * self._exposure(g / sets.total)).clip(min=0)
        information = weighted_products(self._sorted, weights) - weighted_products(sets.mean, g)
        return g @ (self._sorted[self._event] - sets.mean), information

    def _exposure(self, values: Floats) -> Floats:
        """For each row, the sum of `values` [events, ...] over the events for which it is at risk."""
        sums = np.concatenate([np.zeros_like(values[:1]), values.cumsum(0)])[self._until]
        sums[self._event] -= self._among_ties((values.T * self._gone).T)
        return sums

    def _among_ties(self, values: Floats) -> Floats:
        """For each event, the sum of `values` [events, ...] over those at its time."""
        starts, tie = np.unique(self._first, return_inverse=True)
        return values if len(starts) == len(values) else np.add.reduceat(values, starts)[tie]

    def _in_place(self, values: Floats) -> Floats:
        """From the order of time to that of `x`."""
        placed = np.empty_like(values)
        placed[self._order] = values
        return placed
