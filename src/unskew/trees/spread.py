"""How large gradients and Hessians are, and what follows for their rounding and for the least node."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unskew.trees import sums
from unskew.trees.queries import IN_SPREAD
from unskew.trees.sums import FINE, Floats, Ints

LEAST_IN_NODE = 10  # people of the sample, were each as uncertain as can be
CROWD = 5.0  # and their squared gradients must be expected to add up to this many of the largest
CUT_OFF = 0.01  # the share of the gradients' summed size that may lie beyond their reach
_USUAL_BLUR = 1.5  # with a row a person


def rows_a_person(blur: float) -> float:
    return max(1.0, blur / _USUAL_BLUR)


@dataclass(frozen=True)
class GradientSpread:
    """Each output's sums from `SiteSums.spread`. `blur` is the noise that hides one person, in rows."""

    reaches: Floats
    sums: Ints
    blur: float = 0.0

    @property
    def _floor(self) -> float:
        """Below this, a sum is mostly noise."""
        return max(1.0, 2 * IN_SPREAD * self.blur / FINE)

    @property
    def hessians(self) -> Floats:
        return np.asarray(np.maximum(self.sums[:, 1, 1], self._floor) * FINE * self.reaches[:, 1])

    @property
    def noise(self) -> Floats:
        """The squared gradient that goes with a unit of Hessian, which is what a split at random gains."""
        squares = np.maximum(self.sums[:, 0, 3], self._floor) * FINE * self.reaches[:, 0] ** 2
        return np.asarray(squares / self.hessians)

    @property
    def crowd(self) -> Floats:
        """The Hessian of a node in which no row's gradient stands out."""
        return CROWD * self.reaches[:, 0] ** 2 / self.noise

    @property
    def least(self) -> Floats:
        """The Hessian that each child of a split must have."""
        return np.maximum(LEAST_IN_NODE * rows_a_person(self.blur) * self.reaches[:, 1], self.crowd)

    def open(self) -> list[int]:
        return np.flatnonzero(sums.SAMPLED * self.hessians >= 2 * self.least).tolist()

    def adapted(self, most_crowd: float = np.inf) -> Floats:
        """Reaches that cut off about CUT_OFF of the values' summed size, or what `most_crowd` takes."""
        size = np.maximum(self.sums[..., 2], self._floor)
        half, whole, double = (self.sums[..., at] / size for at in range(3))
        cut_off = np.maximum(CUT_OFF, 1.5 * self._floor / size) if self.blur else CUT_OFF
        factors = np.select(
            [double - whole > cut_off, double - half < cut_off, double - whole < cut_off / 2],
            [np.minimum(2, 1 + 3 * (double - whole)), 0.5, 0.95],
            1,
        )
        factors[:, 0] = np.minimum(factors[:, 0], np.maximum(0.25, np.sqrt(most_crowd / self.crowd)))
        return np.asarray((self.reaches * factors).clip(1e-4, 1e4).astype(np.float32), np.float64)
