"""Fed-GraB's loss: sigmoids, whose slopes a controller evens out between a class's rows and the others."""

from __future__ import annotations

import torch
from torch import Tensor

from unskew.strategies.parts.criterion import Criterion, Visit, head_of

GAINS = (10.0, 0.01, 0.1)  # proportional, integral, derivative
MOST_SIGNAL = 100.0


class Balancer(Criterion):
    """Its memory [3, C] is each class's balance, the sum of its errors, and its last error."""

    def __init__(self, visit: Visit, name: str) -> None:
        n_classes, self._rng = len(visit.counts), visit.rng
        norms = head_of(visit.model.module, n_classes, name).weight.detach().float().norm(dim=1)
        self.chance_shut = norms / norms.sum() if norms.any() else torch.full_like(norms, 1 / n_classes)
        self.memory = (
            norms.new_zeros(3, n_classes) if visit.memory is None else visit.memory.to(norms).clone()
        )

    def slope(self, logits: Tensor, y: Tensor, divisor: int) -> Tensor:
        assert self.memory is not None
        balance, errors, last = self.memory
        error = -balance
        errors += error
        signal = GAINS[0] * error + GAINS[1] * errors + GAINS[2] * (error - last)
        last.copy_(error)
        is_open = torch.from_numpy(self._rng.random(len(balance))).to(logits) >= self.chance_shut
        hot = torch.zeros_like(logits).scatter_(1, y[:, None], 1.0)
        factor = 10 / (1 + 9 * ((1 - 2 * hot) * signal.clamp(-MOST_SIGNAL, MOST_SIGNAL) / 2).exp())
        slope = (logits.sigmoid() - hot) / divisor * torch.where(is_open, factor, 1.0)
        balance -= slope.sum(0) * is_open
        return slope
