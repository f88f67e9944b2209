"""Comparing models on validation rows, from one sum for each model.

The rows' losses are added in a few buckets. These are the same for every model, so the spread of two models'
differences shows how much of the gap between them is chance.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import nn

from unskew.data.holdout import BUCKETS, buckets, by_content, content_keys, is_repetitive
from unskew.data.raw import RawData
from unskew.data.schema import Schema
from unskew.tasks.loss import RowLoss
from unskew.tasks.sums import MAX_LOSS
from unskew.tasks.task import logits_in_batches

LENGTH = 3 * BUCKETS
_UNIT = 1e-6


def validation_split(rows: RawData, share: float, seed: int) -> tuple[RawData, RawData]:
    """The same validation rows as trees have. A site keeps all its rows for training rather than none."""
    validates = by_content(content_keys(rows), share, seed)
    validates &= ~validates.all()
    return rows.take(~validates), rows.take(validates)


def verdict_sums(
    model: nn.Module, loss: RowLoss, schema: Schema, rows: RawData, validation: RawData
) -> NDArray[np.int64]:
    """By bucket: the validation rows' loss, their number, and the number of all `rows`."""
    samples, places = schema.encode(validation), buckets(content_keys(validation))
    losses = np.zeros(BUCKETS, np.int64)
    for some, outputs in logits_in_batches(model, samples):
        own = loss.rows(outputs, samples.y[some]).nan_to_num(MAX_LOSS).clamp(-MAX_LOSS, MAX_LOSS)
        np.add.at(losses, places[some.numpy()], (own / _UNIT).round().long().numpy())
    counts = (np.bincount(own, minlength=BUCKETS) for own in (places, buckets(rows.fingerprints())))
    return np.concatenate([losses, *counts])


@dataclass(frozen=True)
class Verdict:
    sums: list[int]

    def _part(self, index: int) -> NDArray[np.int64]:
        return np.array(self.sums[index * BUCKETS : (index + 1) * BUCKETS])

    @property
    def rows(self) -> int:
        return int(self._part(1).sum())

    @property
    def loss(self) -> float:
        return float(self._part(0).sum() * _UNIT / max(self.rows, 1))

    @property
    def is_repetitive(self) -> bool:
        return is_repetitive(self._part(2))

    def error_against(self, other: Verdict) -> float:
        """The standard error of the difference between the two mean losses."""
        counts = np.minimum(self._part(1), other._part(1)).clip(min=0)
        ours, theirs = (own._part(0) * _UNIT / own._part(1).clip(min=1) for own in (self, other))
        if (used := np.count_nonzero(counts)) < 2:
            return math.inf
        strays = counts * (ours - theirs - np.average(ours - theirs, weights=counts))
        return float(math.sqrt(strays @ strays * used / (used - 1)) / counts.sum())


def favourite(verdicts: Mapping[str, Verdict]) -> str:
    """The model of least loss; or the first, and simplest, if it is within a standard error of that."""
    simplest, best = next(iter(verdicts)), min(verdicts, key=lambda name: verdicts[name].loss)
    gap = verdicts[simplest].loss - verdicts[best].loss
    return simplest if gap <= verdicts[simplest].error_against(verdicts[best]) else best
