"""What an attacker knows of rows like the ones that it is after."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from unskew.audit.population import Population

_RIDGE = 0.005  # of the mean variance
_CROWDED = 0.1  # an input's least value is taken for its limit if this share of the rows have it


@dataclass(frozen=True)
class Prior:
    """A Gaussian about each row's class, within limits. An input that `is_binary` lies on one of them."""

    centres: Tensor  # [rows, inputs]
    covariance: Tensor
    low: Tensor
    high: Tensor
    is_binary: Tensor
    known: int  # the rows that it was taken from

    @classmethod
    def of(cls, population: Population, site: str | None, flags: Tensor) -> Prior:
        """From rows that are not attacked: the others, and a site's own. `flags` are inputs of 0 or 1."""
        own = ~population.unknown_to(site)
        rows = torch.cat([population.others, population.rows[own]])
        labels = torch.cat([population.other_labels, population.labels[own], population.labels])
        classes = labels if labels.ndim == 1 and not labels.is_floating_point() else torch.zeros(len(labels))
        theirs, wanted = classes.long().split([len(rows), len(population.rows)])
        sums = rows.mean(0).repeat(int(classes.max()) + 1, 1).index_add_(0, theirs, rows)
        means = sums / (1 + torch.bincount(theirs, minlength=len(sums)))[:, None]
        low, high = _limit(rows).where(~flags, 0.0), (-_limit(-rows)).where(~flags, 1.0)
        is_binary = ((rows == low) | (rows == high)).all(0) & (low < high)
        covariance = _scatter(rows - means[theirs])
        weight = rows.shape[1] / (rows.shape[1] + 10 * len(rows))  # few rows span too few directions
        covariance = covariance.lerp((covariance.diag() + 0.1 * covariance.diag().mean()).diag(), weight)
        return cls(means[wanted], covariance, low, high, is_binary, len(rows))

    @cached_property
    def _axes(self) -> tuple[Tensor, Tensor]:
        variances, axes = torch.linalg.eigh(self.covariance.double())
        return (variances.clamp(min=0) + _RIDGE * variances.mean() + 1e-9).float(), axes.float()

    def power(self, exponent: float) -> Tensor:
        """Of the covariance."""
        variances, axes = self._axes
        return axes * variances**exponent @ axes.T

    def noise(self, rows: int, generator: torch.Generator) -> Tensor:
        variances, axes = self._axes
        return torch.randn(rows, len(axes), generator=generator) * variances.sqrt() @ axes.T

    def confined(self, guesses: Tensor, pull: float) -> Tensor:
        """Within the limits, and binary inputs moved this share of the way to the nearer one."""
        guesses = guesses.clamp(self.low, self.high)
        nearer = torch.where(guesses - self.low > self.high - guesses, self.high, self.low)
        return guesses.lerp(nearer.where(self.is_binary, guesses), pull)


def _limit(rows: Tensor) -> Tensor:
    least = rows.amin(0)
    holders = (rows == least).sum(0)
    return least.where((holders >= max(3, _CROWDED * len(rows))) & (holders < len(rows)), -torch.inf)


def _scatter(deviations: Tensor) -> Tensor:
    """No row counts for more than twice a usual one, so that an outlier does not stand for all."""
    lengths = deviations.norm(dim=1, keepdim=True) + 1e-9
    deviations = deviations * (2 * lengths.median() / lengths).clamp(max=1)
    return deviations.T @ deviations / len(deviations)
