"""Sharing the rows of a gradient among a site's processes. Each reads the data, and takes its part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from unskew.base.rng import seed_for
from unskew.client.training.devices import Note, Peer
from unskew.client.training.sync_batchnorm import SyncBatchNorm, running_step
from unskew.client.training.trainer import Trainer
from unskew.errors import InputError


@dataclass
class SharingTrainer(Trainer):
    """At the first process. `work` tells the `peers` which run and round their rows are of."""

    peers: Sequence[Peer] = field(kw_only=True)
    work: Note = field(kw_only=True)

    def gradient(self, params: Tensor, rows: Tensor, out: Tensor, *, mean: bool, slices: int = 0) -> None:
        count = min(1 + len(self.peers), len(rows) // max(slices, 1))
        if count < 2 or (self.model.buffers and not slices):  # BatchNorm would see only a part of its batch
            return super().gradient(params, rows, out, mean=mean, slices=slices)
        by_slice = [piece.tensor_split(count) for piece in rows.tensor_split(max(slices, 1))]
        own, *others = map(torch.cat, zip(*by_slice, strict=True))
        work, buffers = self.work.model_copy(update={"slices": slices}), self.model.read_buffers()
        for peer, theirs in zip(self.peers, others, strict=False):
            peer.send(work, params=params, buffers=buffers, rows=theirs)
        with _Parts(self.peers[: count - 1]) as parts:
            if slices:
                running_step().also = parts
            super().gradient(params, own, out, mean=False, slices=slices)
            out += parts.gather().to(out)
        self.drawn[-1] = torch.cat([own, *others])
        if self.losses is not None:
            self.losses += [theirs.to(out) for theirs in parts.losses]
        left = self.train.condition(out.div_(len(rows)), params) / len(rows) if mean else 1.0
        if self.guarded:
            lengths = torch.cat([self.lengths[-1], *(theirs.to(out) for theirs in parts.lengths)])
            self.lengths[-1] = lengths * left


class _Parts:
    """The other processes while they work. However this one's work ends, they are idle afterwards."""

    def __init__(self, peers: Sequence[Peer]) -> None:
        self._busy, self._paused = list(peers), list[Peer]()
        self.lengths: list[Tensor] = []  # of their rows' gradients, under the guard
        self.losses: list[Tensor] = []

    def __enter__(self) -> _Parts:
        return self

    def gather(self) -> Tensor:
        """The sum of what they send next: BatchNorm's sums, or their gradients."""
        total = torch.zeros(())
        while self._busy:
            note, tensors = (peer := self._busy.pop(0)).receive()
            if note.kind == "failed":
                raise InputError(note.error, public=note.public)
            self._paused += [peer] * (note.kind == "sums")
            total = total + tensors["values"]
            self.lengths += [tensors["lengths"]] if "lengths" in tensors else []
            self.losses += [tensors["losses"]] if "losses" in tensors else []
        return total

    def scatter(self, total: Tensor) -> None:
        self._busy, self._paused = self._paused, []
        for peer in self._busy:
            peer.send(Note(kind="total"), values=total)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self._paused += [peer for peer in self._busy if peer.receive()[0].kind == "sums"]
            for peer in self._paused:
                peer.send(Note(kind="drop"))


def do_part(first: Peer, rank: int, trainer: Trainer, params: Tensor, rows: Tensor, slices: int) -> None:
    """At another process, whose dropout and augmentation are its own."""
    generator, out = trainer.model.generator, torch.empty_like(params)
    generator.manual_seed(seed_for(generator.initial_seed(), "process", rank))
    trainer = replace(trainer, rng=lambda name, usual=trainer.rng: usual(f"{name} {rank}"))  # type: ignore[misc]
    losses = trainer.losses = list[Tensor]()
    work = partial(trainer.gradient, params, rows, out, mean=False, slices=slices)
    if not slices:
        work()
    else:
        sums = (step := SyncBatchNorm(trainer.model, work, guarded=trainer.guarded)).start()
        while sums is not None:
            first.send(Note(kind="sums"), values=sums)
            note, tensors = first.receive()
            if note.kind != "total":
                return step.abandon()
            sums = step.resume(tensors["values"])
    lengths = {"lengths": trainer.lengths[-1]} if trainer.guarded else {}
    first.send(Note(kind="gradient"), values=out, losses=torch.cat(losses), **lengths)
