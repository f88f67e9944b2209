"""Noise as whole numbers that add up under masks.

Every site adds a Gaussian of GRAIN whole steps and then rounds; a release sets only how large the signal is
beside it. So no request can make one site's share smaller than another counts on.

Rounding costs no privacy here. By Poisson summation, the total of rounded Gaussians is distributed as the
total of the unrounded ones plus uniform noise, rounded, up to a factor of 1 ± 2 exp(-π² GRAIN²) for each site
and value. That is 1 ± 6e-39; Kairouz et al. (2021) have the same term for discrete Gaussians.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unskew.dp.budget import Guarantee
from unskew.secagg.handshake import masks_with
from unskew.secagg.secret import Secret

GRAIN = 3.0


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
