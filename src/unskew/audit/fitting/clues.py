"""How well made-up rows explain one observed gradient: all of it, or only the columns of rare inputs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from unskew.audit.fitting.network import Shapes, Signal, layers, signals, spreads
from unskew.audit.observations import Observation

SOFTNESS = (0.3, 0.06)  # of the units' gates, in deviations of their inputs, at the start and at the end
DOUBT = (0.1, 0.01)  # the share of a row's gradient that its guess is expected to get wrong, likewise
_FLOOR = 1e-3  # under each direction's share of the variance
_DRAWS = 200  # rows that show how wide the units' inputs are spread


def _between(ends: tuple[float, float], progress: float) -> float:
    return float(ends[0] * (ends[1] / ends[0]) ** progress)


class _Fit:
    def __init__(self, seen: Observation, shapes: Shapes, labels: Tensor) -> None:
        self.rows, self._slope = seen.rows, partial(seen.slope, labels=labels)
        self._weights, self._seen = layers(seen.model, shapes), layers(seen.vector, shapes)
        self._spreads: list[Tensor] = []

    def _signals(self, guesses: Tensor, progress: float) -> list[Signal]:
        softness = _between(SOFTNESS, progress)
        return signals(guesses, self._weights, self._slope, [softness * own for own in self._spreads])

    def _drawn(self, guesses: Tensor, doubt: Tensor) -> list[Signal]:
        """The signals of plausible rows: enough for a covariance, however few this gradient has."""
        draws = guesses + doubt
        self._spreads = spreads(draws[:: max(1, len(draws) // _DRAWS)], self._weights)
        laps, count = max(1, min(8, 2 * _DRAWS // len(self.rows))), len(self.rows)
        parts = [
            self._signals(guesses[self.rows] + doubt.roll(lap * count + lap, 0)[:count], 1)
            for lap in range(laps)
        ]
        return [
            Signal(torch.cat([s.inputs for s in own]), torch.cat([s.errors for s in own]) / laps**0.5)
            for own in zip(*parts, strict=True)
        ]


class _Basis(NamedTuple):
    """The axes along which wrong guesses change a layer's gradient independently (as in K-FAC)."""

    left: Tensor
    right: Tensor
    variance: Tensor  # along each pair of axes, were every guess wrong
    seen: Tensor

    @classmethod
    def of(cls, signal: Signal, seen: Tensor) -> _Basis:
        (across, left), (along, right) = _axes(signal.errors), _axes(signal.inputs)
        total = signal.inputs.square().sum(1) @ signal.errors.square().sum(1)
        return cls(left, right, total * torch.outer(across, along), left.T @ seen @ right)


def _axes(signal: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of the variance, rising, and their directions."""
    variances, axes = torch.linalg.eigh((signal.T @ signal).double().nan_to_num(0, 0, 0))
    shares = variances.clamp(min=0) / (variances.sum() + 1e-300) + _FLOOR
    return (shares / shares.sum()).float(), axes.float()


def _noise(bases: Sequence[_Basis]) -> float:
    """The variance of the noise, from the corner of the largest layer in which rows leave least."""
    seen = max((basis.seen for basis in bases), key=Tensor.numel)
    corner = seen[: max(1, seen.shape[0] // 3), : max(8, seen.shape[1] // 3)]
    return float(corner.square().mean())


class WholeGradient(_Fit):
    """Each direction counts by how little noise and wrong guesses blur it."""

    def refresh(self, guesses: Tensor, doubt: Tensor) -> None:
        self._bases = list(map(_Basis.of, self._drawn(guesses, doubt), self._seen))
        self.noise = _noise(self._bases)

    @property
    def is_noisy(self) -> bool:
        """Whether noise blurs most directions more than wrong guesses do."""
        variance = max((basis.variance for basis in self._bases), key=Tensor.numel)
        return self.noise > float(variance.median())

    def misfit(self, guesses: Tensor, progress: float) -> Tensor:
        total, doubt = torch.zeros(()), _between(DOUBT, progress)
        for (inputs, errors), basis in zip(self._signals(guesses, progress), self._bases, strict=True):
            ours = torch.linalg.multi_dot([basis.left.T, errors.T, inputs, basis.right])
            total = (
                total + ((ours - basis.seen).square() / (doubt * basis.variance + self.noise + 1e-30)).sum()
            )
        return total / 2


class RareColumns(_Fit):
    """The first layer's columns for inputs that have their `usual` value in all rows but the `holders`.

    Less that value times the bias's gradient, such a column is the sum of just those rows' errors.
    """

    def __init__(
        self, seen: Observation, shapes: Shapes, labels: Tensor, holders: Tensor, usual: Tensor
    ) -> None:
        """`holders` is [all rows, inputs], and false for the inputs that are not rare."""
        super().__init__(seen.only(holders.any(1)), shapes, labels)
        self._columns = holders[self.rows].any(0)
        self._holders, self._usual = holders[self.rows][:, self._columns], usual[self._columns]
        first = self._seen[0]
        self._target = first[:, :-1][:, self._columns] - first[:, -1:] * self._usual

    def refresh(self, guesses: Tensor, doubt: Tensor) -> None:
        drawn = self._drawn(guesses, doubt)
        shares, self._axes = _axes(drawn[0].errors)
        each = drawn[0].errors.square().sum() / len(self.rows)
        self._variance = torch.outer(each * shares, self._holders.sum(0))
        self._noise = float((self._axes.T @ self._target)[: max(1, len(shares) // 3)].square().mean())

    def misfit(self, guesses: Tensor, progress: float) -> Tensor:
        errors = self._signals(guesses, progress)[0].errors
        ours = errors.T @ ((guesses[:, self._columns] - self._usual) * self._holders)
        blur = _between(DOUBT, progress) * self._variance + self._noise + 1e-30
        return ((self._axes.T @ (ours - self._target)).square() / blur).sum() / 2
