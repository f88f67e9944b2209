"""From a job's ε and δ to the noise of each release, by the accountant of Google's `dp-accounting`.

Neighbouring data differ by adding or removing one unit. The accountant composes privacy loss distributions,
which it rounds against us. That holds for releases whose noise is fixed before the first is made.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

from unskew.dp.charges import CENSUS, NAMES_DELTA, STATISTIC

LEAST_NOISE = 0.2  # a budget that would need less is not all spent
_LARGEST = 500.0  # ε; the accountant's exponentials overflow soon after


@dataclass(frozen=True)
class Guarantee:
    """What a job promises. It alone fixes the noise of the census and of the scores."""

    epsilon: float
    delta: float = 1e-6
    colluders: int = 1
    unit: Literal["row", "group"] = "row"

    def noise(self, charge: str) -> float:
        """The deviation of a release's noise, where a unit adds at most 1."""
        whole = _noise_for(min(self.epsilon, _LARGEST), self.delta, 0.0, 1.0, 1)
        return whole if charge == "scores" else whole / math.sqrt(CENSUS.get(charge, STATISTIC).share)

    def sharers(self, sites: int) -> int:
        """Among how many the noise is shared, when a site's masks cancel only with those of `sites` - 1."""
        return max(1, sites - self.colluders)


@dataclass(frozen=True)
class Budget:
    """Training's part: `steps` sums over a sample at `rate`, after the census's `charged` releases.

    With `follows_census` the rate or the steps were chosen from the census's results. The two parts' ε are
    then added, which costs more than composing them and holds whatever the choice.
    """

    guarantee: Guarantee
    charged: tuple[str, ...]
    rate: float
    steps: int
    follows_census: bool = False

    @cached_property
    def noise(self) -> float:
        """The least multiplier, to three digits, with which the whole job keeps to its guarantee."""
        epsilon, delta, census = self._left()
        return _noise_for(epsilon, delta, census, self.rate, self.steps)

    def spent(self, steps: int) -> float:
        """The training rows' ε after this many steps."""
        epsilon, delta, census = self._left()
        used = _epsilon(epsilon, delta, census, self.rate, max(1, steps), self.noise)
        return min(self.guarantee.epsilon, _LARGEST) - epsilon + used

    def _left(self) -> tuple[float, float, float]:
        """The ε and δ that are left to compose, and 1 / σ² of the census's releases among them."""
        whole = self.guarantee
        names = NAMES_DELTA * whole.delta * sum(CENSUS.get(name, STATISTIC).names for name in self.charged)
        # A lone name's chance is added to δ, and its absence shifts the odds by as much (Gopi et al. 2020).
        epsilon, delta = min(whole.epsilon, _LARGEST) + math.log1p(-names), whole.delta - names
        census = sum(whole.noise(name) ** -2 for name in self.charged)
        if self.follows_census and census:
            return epsilon - _epsilon(epsilon, delta / 2, 0.0, 1.0, 1, census**-0.5), delta / 2, 0.0
        return epsilon, delta, census

    def summary(self, steps: int | None = None, *, scored: bool = False) -> dict[str, Any]:
        """For result.json. Held-back rows that were `scored` have spent the whole budget."""
        steps, whole = self.steps if steps is None else steps, self.guarantee
        epsilon = min(whole.epsilon, math.inf if scored else math.ceil(1e4 * self.spent(steps)) / 1e4)
        return {
            "epsilon": epsilon,
            "delta": whole.delta,
            "unit": whole.unit,
            "colluders": whole.colluders,
            "noise": self.noise,
            "rate": self.rate,
            "steps": steps,
            "census_noise": {name: whole.noise(name) for name in self.charged},
        }


@lru_cache(maxsize=256)
def _noise_for(epsilon: float, delta: float, census: float, rate: float, steps: int) -> float:
    def is_enough(noise: float) -> bool:
        return _epsilon(epsilon, delta, census, rate, steps, noise) <= epsilon

    ample = 4 * math.sqrt(steps * 2 * math.log(1.25 / delta)) * max(1 / epsilon, epsilon**-0.5)
    return _least(is_enough, max(ample, LEAST_NOISE))


def _least(is_enough: Callable[[float], bool], high: float) -> float:
    """From above, since the accountant's work grows as the noise shrinks. The result was itself tried."""
    high = _rounded(high)
    while not is_enough(high):
        high = _rounded(2 * high)
    while is_enough(low := max(_rounded(high / 2), LEAST_NOISE)):
        if (high := low) == LEAST_NOISE:
            return high
    while low < (middle := _rounded((low + high) / 2)) < high:
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


@lru_cache(maxsize=256)
def _epsilon(scale: float, delta: float, census: float, rate: float, steps: int, noise: float) -> float:
    """`scale` is about the ε that is expected, and sets the accountant's grid."""
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism  # takes a second

    grid = scale / 1000 / max(1.0, steps / 500) ** 0.5
    loss = from_gaussian_mechanism(noise, sampling_prob=rate, value_discretization_interval=grid)
    loss = loss.self_compose(steps) if steps > 1 else loss
    if census:  # Gaussian releases compose into one
        loss = loss.compose(from_gaussian_mechanism(census**-0.5, value_discretization_interval=grid))
    return float(loss.get_epsilon_for_delta(delta))
