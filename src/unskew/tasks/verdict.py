"""Comparing models on validation rows, from one sum for each model.

The rows' losses are added in a few buckets. These are the same for every model, so the spread of two models'
differences shows how much of the gap between them is chance.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.census.guarded.figures import UNIT, Blur
from unskew.data.holdout import BUCKETS, buckets, by_content, content_keys, is_repetitive
from unskew.data.raw import RawData
from unskew.data.schema import Schema
from unskew.tasks import task_of
from unskew.tasks.loss import RowLoss
from unskew.tasks.sums import MAX_LOSS
from unskew.tasks.task import logits_in_batches

SCALES = (1.0, 0.7, 0.5, 0.3)  # of the outputs. Calibration will mend a model that is only too sure
LENGTH = (2 + len(SCALES)) * BUCKETS
_UNIT = 1e-6
_TRIFLE = 1e-3  # of a mean loss; a trivial predictor's is around a half


def validation_split(rows: RawData, share: float, seed: int) -> tuple[RawData, RawData]:
    """The same validation rows as trees have. A site keeps all its rows for training rather than none."""
    validates = by_content(content_keys(rows), share, seed)
    validates &= ~validates.all()
    return rows.take(~validates), rows.take(validates)


def verdict_sums(
    model: nn.Module, loss: RowLoss, start: Tensor, schema: Schema, rows: RawData, validation: RawData
) -> NDArray[np.int64]:
    """By bucket: the number of validation rows and of all `rows`, and the former's loss at each scale.

    A scale draws the outputs toward `start`, those of the trivial predictor.
    """
    samples, places = schema.encode(validation), buckets(content_keys(validation))
    scales = SCALES if task_of(schema).shifts() else [1.0] * len(SCALES)
    losses = np.zeros((len(SCALES), BUCKETS), np.int64)
    for some, outputs in logits_in_batches(model, samples):
        for sums, scale in zip(losses, scales, strict=True):
            own = loss.rows(start + scale * (outputs - start), samples.y[some])
            own = own.nan_to_num(MAX_LOSS).clamp(-MAX_LOSS, MAX_LOSS)
            np.add.at(sums, places[some.numpy()], (own / _UNIT).round().long().numpy())
    counts = (np.bincount(own, minlength=BUCKETS) for own in (places, buckets(rows.fingerprints())))
    return np.concatenate([*counts, *losses])


def folded(sums: NDArray[np.int64], count: int, blur: Blur, start: Tensor) -> NDArray[np.int64]:
    """With the validation rows in at most `count` buckets, and noise on the counts of all rows.

    Followed down to a scale of 0, a bucket's losses count its classes. So they get a person's worth of noise,
    which is the same for every model and scale, and changes no comparison.
    """
    count, table = 2 ** int(math.log2(min(max(count, 1), BUCKETS))), sums.reshape(-1, BUCKETS)
    found = np.zeros_like(table)
    found[:, :count] = table.reshape(len(table), -1, count).sum(1)
    found[1] = np.rint(np.array(blur.counts("buckets", table[1], 0.5)) / UNIT)
    worth = blur.person * max(1.0, float(start.max() - start.min()))
    found[2:, :count] += np.rint(blur.normal("losses", table[0], count) * worth / _UNIT).astype(np.int64)
    return found.ravel()


class Verdict:
    def __init__(self, sums: Sequence[int]) -> None:
        self._counts, self._all_counts, *losses = np.reshape(sums, (-1, BUCKETS))
        self._losses = min(losses, key=np.sum) * _UNIT
        self.rows = int(self._counts.sum())
        self.loss = float(self._losses.sum() / max(self.rows, 1))

    @property
    def is_repetitive(self) -> bool:
        return is_repetitive(self._all_counts)

    def error_against(self, other: Verdict) -> float:
        """The standard error of the difference between the two mean losses."""
        counts = np.minimum(self._counts, other._counts).clip(min=0)
        ours, theirs = (own._losses / own._counts.clip(min=1) for own in (self, other))
        if (used := np.count_nonzero(counts)) < 2:
            return math.inf
        strays = counts * (ours - theirs - np.average(ours - theirs, weights=counts))
        return float(math.sqrt(strays @ strays * used / (used - 1)) / counts.sum())


def favourite(verdicts: Mapping[str, Verdict]) -> str:
    """The model of least loss; or the first, and simplest, if it is within a standard error of that."""
    simplest, best = next(iter(verdicts)), min(verdicts, key=lambda name: verdicts[name].loss)
    gap = verdicts[simplest].loss - verdicts[best].loss
    return simplest if gap <= max(_TRIFLE, verdicts[simplest].error_against(verdicts[best])) else best


def cannot_catch_up(before: Verdict, now: Verdict, strides: float, rival: Verdict) -> bool:
    """Whether a model whose gains only shrink is sure to lose, with so many `strides` like its last to go."""
    hope = min(before.loss, now.loss) - strides * max(0.0, before.loss - now.loss)
    return hope - rival.loss > max(_TRIFLE, now.error_against(rival))
