"""The one local training loop, and the single gradient that step-wise methods ask for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor

from unskew.client.training.sync_batchnorm import running_step
from unskew.data.samples import Batch, Samples
from unskew.models.flat import FlatModel
from unskew.strategies.parts.corrections import Correction, SharedMomentum, Steer, amplification
from unskew.strategies.parts.criterion import Criterion
from unskew.strategies.parts.curricula import Curriculum, loss_and_uncertainty
from unskew.strategies.parts.steppers import stepper
from unskew.strategies.train import Train
from unskew.tasks.loss import Loss, Noted, RowLoss
from unskew.tasks.task import outputs_in_batches

PROBED = (0.0, 0.35, 0.92, 0.06, 0.65, 0.15, 0.98, 0.02)  # ranks of the rows whose gradients are measured
UNPROBED = 1.25  # how much longer than the longest of those another's is taken to be


@dataclass
class Trainer:
    """One request's worth of training. The model's buffers are as the caller wrote them, and move with it."""

    model: FlatModel
    samples: Samples
    train: Train
    loss: RowLoss | Criterion
    rng: Callable[[str], np.random.Generator]
    guarded: bool = False
    steps: int = 0
    seen: int = 0
    drawn: list[Tensor] = field(default_factory=list)  # the rows of each gradient and step so far
    lengths: list[Tensor] = field(default_factory=list)  # if `guarded`, of what each of those rows has added
    losses: list[Tensor] | None = None  # if a list, it gets the losses of each gradient's rows

    def descend(self, params: Tensor, batches: Iterable[Tensor], rates: Iterable[float]) -> None:
        for _ in self.descent(params, batches, rates):
            pass

    def descent(
        self,
        params: Tensor,
        batches: Iterable[Tensor],
        rates: Iterable[float],
        corrections: Sequence[tuple[Correction, Steer | None]] = (),
        alone: bool = True,
    ) -> Iterator[None]:
        """Each turn is a step on a batch of row indices, in place on `params`.

        `alone` is false when other sites hold more of the first batch.
        """
        start, grad = params.clone() if corrections else params, torch.empty_like(params)
        step = stepper(self.train, params)
        fill_grad = self.model.bound(params, grad, self.lengths if self.guarded else None)
        if isinstance(self.loss, Criterion):
            fill_grad = self.loss.around(fill_grad, params, grad)
        for (x, y), lr in zip(self._load(batches), rates, strict=False):
            n = len(y)
            with self.model.batch_of(n if alone or self.steps else 0):
                fill_grad(x, y, self.loss, n)
            left = self.train.condition(grad, params)
            for correction, steer in corrections:
                if self.guarded and correction.is_plug_in:
                    self.lengths[-1] *= amplification(correction, grad, params, start, steer)
                correction.direction(grad, params, start, steer)
            if self.guarded:
                self.lengths[-1] *= lr * left * self._leverage(grad, corrections)
            step(grad, lr)
            self.steps, self.seen = self.steps + 1, self.seen + n
            yield

    def _leverage(self, grad: Tensor, corrections: Sequence[tuple[Correction, Steer | None]]) -> float:
        """How far a gradient moves the weights in the end, at a rate of 1."""
        if self.train.optimizer == "adamw":
            return math.sqrt(len(grad)) / max(float(grad.norm()), 1e-12)
        kept = math.prod(
            steer.gain for part, steer in corrections if steer and isinstance(part, SharedMomentum)
        )
        return kept / (1 - self.train.momentum)

    def measured(self, params: Tensor, sent: Tensor) -> Tensor:
        """`lengths` as those of gradients by the weights. It costs the gradient of one row, or of a few."""
        lengths, rows = torch.cat(self.lengths).nan_to_num(), torch.cat(self.drawn)
        if self.model.is_dense or not len(rows):
            return lengths
        is_vague = isinstance(self.loss, RowLoss) and self.loss.hides_lengths
        ranks = PROBED[: max(3, len(rows) // 4) if is_vague else 1]
        probed = lengths.argsort(descending=True, stable=True)[sorted({int(r * len(rows)) for r in ranks})]
        gains = torch.tensor([self._gain(params, row) for row in rows[probed.cpu(), None]]).to(lengths)
        if not (longest := (lengths[probed] * gains).max()):  # as if the rows' parts were unrelated
            return torch.full_like(lengths, float(sent.norm()) / math.sqrt(len(rows)))
        return (lengths * gains.max()).clamp(max=longest * (UNPROBED if is_vague else 1))

    def _gain(self, params: Tensor, row: Tensor) -> float:
        out, own, buffers = torch.empty_like(params), list[Tensor](), self.model.copy_buffers()
        for x, y in self.samples.pieces(row, 1, self._augmenter()):
            with self.model.batch_of(1):
                self.model.bound(params, out, own)(x, y, self.loss, 1)
        self.model.restore_buffers(buffers)
        return float((out.norm() / own[0][0]).nan_to_num(0.0, 0.0))

    def epochs(self, params: Tensor, curriculum: Curriculum, count: int) -> Iterator[Tensor]:
        """The batches of some epochs. A curriculum scores samples under `params` as they are by then."""
        rng = self.rng("batches")
        for subset in curriculum.subsets(
            self.samples.y, count, lambda: self.score(params), self.rng("ranking")
        ):
            yield from subset[torch.from_numpy(rng.permutation(len(subset)))].split(self.train.batch_size)

    def score(self, params: Tensor) -> tuple[Tensor, Tensor]:
        """Every sample's plain loss and uncertainty."""
        batches = outputs_in_batches(self.model.write(params), self.samples, self.loss.outputs)
        if not isinstance(self.loss, Loss | Criterion):  # no classes to be uncertain between
            plain = torch.cat([self.loss.rows(z, y) for _, z, y in batches])
            return plain, torch.zeros_like(plain)
        losses, doubts = zip(*(loss_and_uncertainty(z, y) for _, z, y in batches), strict=True)
        return torch.cat(losses), torch.cat(doubts)

    def gradient(self, params: Tensor, rows: Tensor, out: Tensor, *, mean: bool, slices: int = 0) -> None:
        """Fill `out` with the gradient of the rows' summed loss, or of their mean with decay and clipping.

        Where other sites hold more of the batch, all take it in the same number of `slices`, and BatchNorm
        can train on one row.
        """
        self.drawn.append(rows)
        most = min(filter(None, (self.train.micro_batch, self.samples.inputs.most_rows, len(rows))))
        pieces = slices or math.ceil(len(rows) / most)
        more, lengths = torch.empty_like(out) if pieces > 1 else out, list[Tensor]() if self.guarded else None
        loss = self.loss if self.losses is None else Noted(cast(RowLoss, self.loss), self.losses)
        for i, (x, y) in enumerate(self.samples.pieces(rows, pieces, self._augmenter())):
            if slices and i:
                running_step().next_slice()
            with self.model.batch_of(0 if slices else len(y)):
                self.model.bound(params, more if i else out, lengths)(x, y, loss, len(rows) if mean else 1)
            if i:
                out += more
        left = self.train.condition(out, params) if mean else 1.0
        if lengths:
            self.lengths.append(torch.cat(lengths) * left)

    def alone(self, start: Tensor, passes: float) -> Tensor:
        """What this site would get by itself, with a falling rate."""
        steps = math.ceil(passes * math.ceil(len(self.samples) / self.train.batch_size))
        params = start.to(self.model.device, copy=True)
        rates = (self.train.rate(step / steps) for step in range(steps))
        batches = itertools.islice(self.epochs(params, Curriculum(), math.ceil(passes)), steps)
        if not (self.train.micro_batch or self.samples.inputs.most_rows):
            self.descend(params, batches, rates)
            return params
        step, grad = stepper(self.train, params), torch.empty_like(params)
        for rows, lr in zip(batches, rates, strict=True):
            self.gradient(params, rows, grad, mean=True)
            step(grad, lr)
        return params

    def _load(self, batches: Iterable[Tensor]) -> Iterator[tuple[Batch, Tensor]]:
        ahead, due = itertools.tee(batches)
        for (x, y), rows in zip(self.samples.pairs(ahead, self._augmenter()), due, strict=False):
            self.drawn.append(rows)
            yield x, y.to(self.model.device)

    def _augmenter(self) -> np.random.Generator | None:
        return self.rng("augment") if self.samples.is_random else None
