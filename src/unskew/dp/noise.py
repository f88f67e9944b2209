"""A site's secret randomness, and noise as whole numbers that add up under masks.

Every site adds a Gaussian of GRAIN whole steps and then rounds; a release sets only how large the signal is
beside it. So no request can make one site's share smaller than another counts on.

Rounding costs no privacy here. By Poisson summation, the total of rounded Gaussians is distributed as the
total of the unrounded ones plus uniform noise, rounded, up to a factor of 1 ± 2 exp(-π² GRAIN²) for each site
and value. That is 1 ± 6e-39; Kairouz et al. (2021) have the same term for discrete Gaussians.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from unskew.dp.budget import Guarantee
from unskew.secagg.handshake import masks_with
from unskew.secagg.masks import Mask, derive_key

GRAIN = 3.0


@dataclass(frozen=True)
class Secret:
    """Draws from AES-256 in counter mode. Each draw names its purpose, and the same name draws the same."""

    key: bytes

    def branch(self, purpose: str) -> Secret:
        return Secret(derive_key(self.key, b"differential privacy", purpose.encode()))

    def words(self, purpose: str, count: int) -> NDArray[np.uint64]:
        words = np.zeros(count, np.uint64)
        Mask(self.branch(purpose).key, adds=True).apply(words)
        return words

    def coins(self, purpose: str, count: int, chance: float) -> NDArray[np.bool_]:
        """Independent, each true with at most this chance."""
        return self.words(purpose, count) >> np.uint64(11) < math.floor(chance * 2**53)

    def normal(self, purpose: str, count: int) -> NDArray[np.float64]:
        """By Box and Muller, from 62 bits each, which reach 9.3 deviations."""
        bits = self.words(purpose, 2 * math.ceil(count / 2)) >> np.uint64(2)
        radius, angle = torch.from_numpy(bits.view(np.int64)).double().view(2, -1)
        radius.add_(0.5).mul_(2.0**-62).log_().mul_(-2).sqrt_()
        angle.mul_(2 * math.pi * 2.0**-62)
        return torch.cat([angle.cos().mul_(radius), angle.sin_().mul_(radius)])[:count].numpy()

    def seed(self, purpose: str) -> int:
        """For generators on which the guarantee does not rest, as long as no other row can steer them."""
        return int(self.words(purpose, 1)[0] >> np.uint64(1))


def step_value(noise: float, sharers: int) -> float:
    """What one whole step stands for, so that the shares of `sharers` sites add up to this deviation."""
    return noise / (GRAIN * math.sqrt(sharers))


def noised(signal: NDArray[Any], noise: float, sharers: int, secret: Secret) -> NDArray[np.int64]:
    """One site's part, in whole steps."""
    steps = secret.normal("noise", len(signal))
    steps *= GRAIN
    steps += np.multiply(signal, 1 / step_value(noise, sharers), dtype=np.float64)
    return np.rint(steps, out=steps).astype(np.int64)


def opened(
    totals: ArrayLike, charge: str, guarantee: Guarantee, sites: int
) -> tuple[NDArray[np.float64], float]:
    """A release's noisy sums, from the total of the sites' whole steps, and the deviation of their noise."""
    noise, sharers = guarantee.noise(charge), guarantee.sharers(masks_with(sites))
    return np.array(totals, float) * step_value(noise, sharers), noise * math.sqrt(sites / sharers)
