"""A site's secret randomness."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from unskew.secagg.masks import Mask, derive_key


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

    def rough_normal(self, purpose: str, count: int) -> NDArray[np.float32]:
        """From 16 bits each, which reach 4.3 deviations. Much faster, for noise that no proof rests on."""
        return _quantiles()[self.words(purpose, math.ceil(count / 4)).view(np.uint16)[:count]]

    def seed(self, purpose: str) -> int:
        """For generators on which the guarantee does not rest, as long as no other row can steer them."""
        return int(self.words(purpose, 1)[0] >> np.uint64(1))


@cache
def _quantiles() -> NDArray[np.float32]:
    levels = (torch.arange(2**16, dtype=torch.float64) + 0.5) / 2**16
    return np.asarray(torch.special.ndtri(levels), np.float32)
