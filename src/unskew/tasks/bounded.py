"""Tallies under differential privacy: each row adds a vector no longer than 1, and the sum has noise.

A score is left out where the noise would drown it. Losses and errors are cut off, so they can read too low.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from unskew.tasks.sums import Floats

MOST_LOSS = 5.0


@dataclass(frozen=True)
class BoundedTally:
    """`tally` takes outputs and targets. `scores` takes the noisy sum and the noise's deviation, and is empty
    if there are too few rows for that much noise."""

    length: int
    tally: Callable[[Tensor, Tensor], Floats]
    scores: Callable[[Floats, float], dict[str, Any]]

    def beside(self, other: BoundedTally) -> BoundedTally:
        """Each takes half of a row's squared length."""

        def tally(outputs: Tensor, targets: Tensor) -> Floats:
            return np.append(self.tally(outputs, targets), other.tally(outputs, targets)) / math.sqrt(2)

        def scores(noisy: Floats, noise: float) -> dict[str, Any]:
            (first, second), noise = np.split(noisy * math.sqrt(2), [self.length]), noise * math.sqrt(2)
            return self.scores(first, noise) | other.scores(second, noise)

        return BoundedTally(self.length + other.length, tally, scores)


def cut(values: Tensor) -> Tensor:
    return values.nan_to_num(1.0).clamp(-1, 1)


def share(value: float) -> float:
    return min(max(float(value), 0.0), 1.0)
