"""Refit: solve for the last linear layer from sums that add up across sites, as pooled data would.

A head is [d, C], where d counts the layer's inputs and, if it has a bias, a constant 1.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_INPUTS = 4096
RIDGES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)  # times the mean diagonal
SCALES = torch.logspace(0, 5, 26, base=2, dtype=torch.float64)  # ridge scores are far flatter than logits


def class_weights(counts: Tensor) -> Tensor:
    """Each sample's weight by class, so that every class counts the same and all add up to one."""
    return torch.where(counts > 0, 1 / (counts * (counts > 0).sum()), 0.0)


def moments(inputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """[d, d + C]: the weighted sums of h hᵀ and of h onehot(y)ᵀ over inputs h [n, d]."""
    targets = torch.nn.functional.one_hot(y, len(weights)).to(inputs.dtype)
    return (inputs * weights[y, None]).T @ torch.cat([inputs, targets], 1)


def solve(summed: Tensor) -> Tensor:
    """The ridge regression's head for each of RIDGES, [R, d, C]."""
    gram, cross = summed[:, : len(summed)], summed[:, len(summed) :]
    values, vectors = torch.linalg.eigh(gram)
    ridges = summed.new_tensor(RIDGES) * gram.diagonal().mean().clamp(min=1e-12)
    heads: Tensor = vectors @ ((vectors.T @ cross) / (values.clamp(min=0) + ridges[:, None])[:, :, None])
    return heads


def trial(scores: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """[H, C + S + C] from the heads' scores [H, n, C]: hits by class, loss at each scale, rows by class."""
    onehot = torch.nn.functional.one_hot(y, scores.shape[2]).to(scores.dtype)
    hits = (scores.argmax(2) == y).to(scores.dtype) @ onehot
    losses = [
        -((scores * scale).log_softmax(2) * onehot).sum(2).clamp(min=-50) @ weights[y] for scale in SCALES
    ]
    return torch.cat([hits, torch.stack(losses, 1), onehot.sum(0).expand(len(scores), -1)], 1)


def trial_width(n_classes: int) -> int:
    return 2 * n_classes + len(SCALES)


@dataclass(frozen=True)
class HeadChoice:
    head: int  # 0 is the trained one
    scale: float
    before: float
    after: float


def judge(trials: Tensor, n_classes: int) -> HeadChoice | None:
    """The head with the best balanced accuracy, and the scale that calibrates it. None without any rows."""
    hits, losses, rows = trials.split([n_classes, len(SCALES), n_classes], 1)
    if not bool((present := rows[0] > 1e-6).any()):
        return None
    balanced = (hits[:, present] / rows[:, present]).mean(1)
    best = 1 + int(balanced[1:].argmax())
    keep = best if balanced[best] > balanced[0] + 1e-6 else 0
    return HeadChoice(keep, float(SCALES[losses[best].argmin()]), float(balanced[0]), float(balanced[best]))
