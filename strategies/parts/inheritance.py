"""BalanceFL's loss: the labels teach the classes in a batch, and the global model teaches the others."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from unskew.data.samples import Batch, Samples, as_tensor
from unskew.errors import InputError
from unskew.models.build import placement
from unskew.models.flat import BatchLoss, FlatModel
from unskew.strategies.parts.criterion import Backprop, Criterion, Visit, head_of, needs_head
from unskew.tasks.task import logits_in_batches

if TYPE_CHECKING:
    from unskew.strategies.parts.objectives import Inherited

MOST_FEATURES = 4096  # their covariance is a square matrix, which every round factors


class Inheritance(Criterion):
    """Noise on a row's features moves its logits by the head's weights times the noise.

    So the model runs once, without noise, and the head's gradient gets the noise's share afterwards.
    """

    _taught: Tensor  # the teacher's logits for the batch
    _shift: Tensor  # what the noise adds to the logits
    _noisy_slope: Tensor

    def __init__(self, visit: Visit, part: Inherited) -> None:
        self._part, self._model, self._rng = part, visit.model, visit.rng
        self._head = head_of(visit.model.module, len(visit.counts), part.name)
        self._teacher = copy.deepcopy(visit.model.module).eval()
        self.chance_of_noise = (1 - visit.counts / visit.counts.max()).to(visit.model.device)
        values, vectors = torch.linalg.eigh(
            within_classes(self._teacher, visit.samples, visit.counts, part.name)
        )
        self._spread = ((vectors * values.clamp(min=0).sqrt()) @ vectors.T).to(self.chance_of_noise)

    def around(self, backprop: Backprop, params: Tensor, grad: Tensor) -> Backprop:
        place, dtype = _place(self._model, self._head.weight), placement(self._teacher)[1]
        weight = self._head.weight.detach().float()
        weight = weight if place is None else params[place].view(weight.shape)

        def with_noise(x: Batch, y: Tensor, loss: BatchLoss, divisor: int) -> None:
            with torch.no_grad():
                self._taught = self._teacher(as_tensor(x).to(dtype)).float()
            noisy = torch.from_numpy(self._rng.random(len(y))).to(weight) < self.chance_of_noise[y]
            normal = self._rng.standard_normal((len(y), weight.shape[1]), dtype=np.float32)
            noise = torch.from_numpy(normal).to(weight) @ self._spread * noisy[:, None]
            self._shift = noise @ weight.T
            backprop(x, y, loss, divisor)
            if place is not None:
                grad[place].view(weight.shape).addmm_(self._noisy_slope.T, noise)

        return with_noise

    def slope(self, logits: Tensor, y: Tensor, divisor: int) -> Tensor:
        with torch.enable_grad():
            clean, shift = logits.detach().requires_grad_(), self._shift.requires_grad_()
            loss = inherited_loss(self._part, clean, clean + shift, self._taught, y)
        slope, self._noisy_slope = torch.autograd.grad(loss, (clean, shift))
        return slope


def inherited_loss(part: Inherited, clean: Tensor, noisy: Tensor, taught: Tensor, y: Tensor) -> Tensor:
    """Of the logits without and with noise, and the teacher's. Each softmax is over one set of classes."""
    present, labels = y.unique(return_inverse=True)
    absent = torch.ones_like(clean[0], dtype=torch.bool).index_fill_(0, present, False)
    target = (taught[:, absent] / part.temperature).softmax(1)
    inherited = -(target * (clean[:, absent] / part.temperature).log_softmax(1)).sum(1).mean()
    log_p = clean[:, present].log_softmax(1)
    entropy = -(log_p.exp() * log_p).sum()
    learnt = torch.nn.functional.cross_entropy(noisy[:, present], labels)
    return learnt + part.weight * inherited - part.smoothing * entropy


def within_classes(module: nn.Module, samples: Samples, counts: Tensor, objective: str) -> Tensor:
    """The covariance of the last layer's inputs within each class, averaged by the classes' shares."""
    head, caught = head_of(module, len(counts), objective), list[tuple[Tensor, Tensor]]()
    if (width := head.in_features) > MOST_FEATURES:
        message = (
            f"the {objective} objective takes a last layer of at most {MOST_FEATURES:,} inputs; narrow it"
        )
        raise InputError(f"{message}.", public=message)
    n = counts.cpu().double()
    weights = torch.where(n > 1, n / n.sum() / (n - 1), 0.0)
    sums, squares = n.new_zeros(len(n), width), n.new_zeros(width, width)
    with head.register_forward_hook(lambda _, args, out: caught.append((args[0], out.clone()))):
        for rows, logits in logits_in_batches(module, samples):
            if not caught or not _same(caught[-1][1], logits):
                raise needs_head(objective)
            features, y = caught[-1][0].cpu().double(), samples.y[rows].cpu()
            caught.clear()
            sums.index_add_(0, y, features)
            squares.addmm_(features.T * weights[y], features)
    return (squares - (sums.T * weights / n.clamp(min=1)) @ sums).nan_to_num(0, 0, 0)


def _same(out: Tensor, logits: Tensor) -> bool:
    return out.shape == logits.shape and out.cpu().double().allclose(logits, equal_nan=True)


def _place(model: FlatModel, weight: Tensor) -> slice | None:
    """Where a parameter lies in the flat vector; None if it does not train."""
    start = 0
    for param in model.trainable:
        if param is weight:
            return slice(start, start + param.numel())
        start += param.numel()
    return None
