"""Multi-label classification: a yes or no for each label. An output moves the log-odds of its base rate.

A tally has the summed loss, then for each label its confusion matrix, and a histogram of the outputs on
the rows without and with it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from unskew.data.targets.multi_label import Flags
from unskew.tasks import binary
from unskew.tasks.bounded import MOST_LOSS, BoundedTally, cut, share
from unskew.tasks.loss import RowLoss
from unskew.tasks.sums import (
    MAX_LOSS,
    WORDS,
    AsinhBins,
    Floats,
    Table,
    numbers,
    ratio,
    sections,
    summed,
    table,
)
from unskew.tasks.task import ExtraColumns, Graph, Output, OutputColumn, Task

HIGHEST_THRESHOLD = 0.35  # the best one for F1 is half of the F1 that it reaches


@dataclass(frozen=True)
class LabelLoss(RowLoss):
    """The labels' cross-entropies, added up. One that is unknown (NaN) counts for nothing."""

    base: Tensor

    def rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        logits, flags = outputs + self.base.to(outputs), y.nan_to_num(0.0).to(outputs)
        return (binary_cross_entropy_with_logits(logits, flags, reduction="none") * ~y.isnan()).sum(1)

    def slope(self, outputs: Tensor, y: Tensor, divisor: int) -> Tensor:
        return torch.where(y.isnan(), 0.0, (outputs + self.base.to(outputs)).sigmoid() - y) / divisor

    def curvature(self, outputs: Tensor, y: Tensor) -> Tensor:
        chances = (outputs + self.base.to(outputs)).sigmoid()
        return chances * (1 - chances) * ~y.isnan()

    def longest_slope(self, width: int, reach: float) -> float:
        return float(width**0.5)


@dataclass(frozen=True)
class MultiLabel(Task):
    target: Flags

    name = "multi-label"
    gives_probabilities = True

    @property
    def width(self) -> int:
        return len(self.target.labels)

    @cached_property
    def _base(self) -> Tensor:
        return torch.from_numpy(self.target.rates).logit()

    @cached_property
    def thresholds(self) -> Floats:
        """At a half, a rare label would never be given. So it gets the root of its base rate's odds."""
        if self.calibration and self.calibration.threshold is not None:
            return np.full(self.width, self.calibration.threshold)
        return (self._base / 2).sigmoid().clamp(max=HIGHEST_THRESHOLD).numpy().round(4)

    def loss(self) -> RowLoss:
        return LabelLoss(self._base)

    def in_own_terms(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs + self._base.to(outputs), targets

    def imbalance(self) -> float:
        return float(self._base.abs().max())

    def shifts(self) -> tuple[Tensor, Tensor]:
        """A larger scale raises a rare label's mean, lowers a common one's, and leaves an even one's."""
        return 1 - 2 * self._base.sigmoid(), torch.linspace(-2, 2, 9, dtype=torch.float64)

    @property
    def bins(self) -> AsinhBins:
        return AsinhBins(min(256, 2**15 // self.width), 0.1, 20.0)

    @property
    def lengths(self) -> tuple[int, int, int]:
        return 3 * WORDS, 4 * self.width, 2 * self.width * self.bins.count

    @property
    def tally_length(self) -> int:
        return sum(self.lengths)

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        lost, known, bins = outputs.isnan().any(1), ~targets.isnan(), self.bins
        losses = self.loss().rows(self.calibrated(outputs), targets).nan_to_num(MAX_LOSS).clamp(0, MAX_LOSS)
        given = self.answers(outputs) >= torch.from_numpy(self.thresholds)
        kinds = 2 * torch.arange(self.width) + targets.nan_to_num(0.0).long()
        parts = [
            summed(torch.ones_like(losses), lost, losses),
            (2 * kinds + given)[known].bincount(minlength=self.lengths[1]),
            (bins.count * kinds + bins.of(outputs.nan_to_num(0.0)))[known].bincount(
                minlength=self.lengths[2]
            ),
        ]
        return torch.cat(parts).numpy()

    def _opened(self, tally: NDArray[np.int64]) -> tuple[Floats, Floats, Floats]:
        """The sums; counts [label, truth, given]; and counts [label, truth, bin]."""
        head, cells, bins = sections(tally, *self.lengths)
        return numbers(head), cells.reshape(-1, 2, 2), bins.reshape(self.width, 2, -1)

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        (rows, lost, loss), cells, bins = self._opened(tally)
        labels = {
            name: {
                "threshold": float(threshold),
                "precision": ratio(own[1, 1], own[:, 1].sum()),
                "recall": ratio(own[1, 1], own[1].sum()),
                "f1": _f1(own),
                "auc": binary.auc(*histogram),
                "rows": int(own[1].sum()),
            }
            for name, threshold, own, histogram in zip(
                self.target.labels, self.thresholds, cells, bins, strict=True
            )
        }
        return _both_f1(cells) | {
            "auc": _mean([own["auc"] for own in labels.values()]),
            "by_label": labels,
            "loss": ratio(loss, rows),
            "rows": max(int(rows), 0),
            "non_finite": int(lost),
        }

    def trivial(self, tally: NDArray[np.int64]) -> dict[str, float | None]:
        """Of giving every row each label's base rate."""
        always = self.target.rates >= self.thresholds
        given = np.column_stack([~always, always])[:, None]
        return _both_f1(self._opened(tally)[1].sum(2, keepdims=True) * given) | {"auc": 0.5}

    def tables(self, tally: NDArray[np.int64]) -> dict[str, Table]:
        """Curves over all labels at once, and each label's scores."""
        risks = self.answers(torch.from_numpy(self.bins.centres)[:, None]).numpy().T.ravel()
        order = risks.argsort()
        negatives, positives = self._opened(tally)[2].transpose(1, 0, 2).reshape(2, -1)[:, order]
        each = list(self.scores(tally)["by_label"].values())
        labels = table(**{key: np.array([own[key] for own in each], float) for key in each[0]})
        return binary.curves(negatives, positives, risks[order]) | {"labels": labels}

    def _bounded(self) -> BoundedTally:
        """The rows, their loss, and for each label its hits, and its misses and false alarms together."""
        return BoundedTally(2 + 2 * self.width, self._bounded_batch, self._noisy_scores)

    def _bounded_batch(self, outputs: Tensor, targets: Tensor) -> Floats:
        given = self.answers(outputs) >= torch.from_numpy(self.thresholds)
        loss = cut(self.loss().rows(outputs, targets).double() / (MOST_LOSS * self.width))
        hits, faults = given & (targets == 1), (given != (targets == 1)) & ~targets.isnan()
        rows = torch.cat([torch.ones_like(loss)[:, None], loss[:, None], hits, faults], 1)
        return (rows.sum(0) / math.sqrt(2 + self.width)).numpy()

    def _noisy_scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        (rows, loss), (hits, faults), width = noisy[:2], noisy[2:].reshape(2, -1), self.width
        if (whole := 2 * hits + faults).sum() < 10 * noise * math.sqrt(width) or rows < 3 * noise:
            return {}
        each = [share(2 * hit / n) for hit, n in zip(hits, whole, strict=True) if n > 7 * noise]
        return {
            "micro_f1": share(2 * hits.sum() / whole.sum()),
            "macro_f1": sum(each) / width if len(each) == width else None,
            "loss": MOST_LOSS * width * share(loss / rows),
            "rows": round(rows * math.sqrt(2 + width)),
        }

    @property
    def names(self) -> dict[str, Any]:
        return {"labels": self.target.labels}

    def answers(self, outputs: Tensor) -> Tensor:
        return (self.calibrated(outputs) + self._base).sigmoid()

    def predictions(self, answers: NDArray[np.float64]) -> NDArray[Any]:
        return (answers >= self.thresholds).astype(np.int64)

    def columns(self, answers: NDArray[np.float64], asked: ExtraColumns) -> list[OutputColumn]:
        each = zip(self.target.labels, answers.T, self.predictions(answers).T, strict=True)
        return [
            c
            for name, p, given in each
            for c in (OutputColumn(f"p_{name}", p, ".6f"), OutputColumn(name, given, "d"))
        ]

    def tail(self, graph: Graph, outputs: str) -> list[Output]:
        logits = graph.op(
            "Add", self._calibrated_node(graph, outputs), graph.constant(self._base.numpy(), np.float32)
        )
        chances = graph.op("Sigmoid", logits)
        given = graph.op("GreaterOrEqual", chances, graph.constant(self.thresholds, np.float32))
        flags = graph.op("Where", given, graph.constant(1, np.int64), graph.constant(0, np.int64))
        shape = (self.width,)
        return [Output("prediction", flags, np.int64, shape), Output("probabilities", chances, shape=shape)]


def _f1(cells: Floats) -> float | None:
    return ratio(2 * cells[1, 1], cells[1].sum() + cells[:, 1].sum())


def _both_f1(cells: Floats) -> dict[str, Any]:
    return {"micro_f1": _f1(cells.sum(0)), "macro_f1": _mean([_f1(own) for own in cells])}


def _mean(scores: list[Any]) -> float | None:
    known = [score for score in scores if score is not None]
    return ratio(sum(known), len(known))
