"""Scores from a noisy tally of the held-back rows, to which each row adds a vector no longer than 1.

A score is left out where the noise would drown it. Losses and errors are cut off, so they can read too low.
"""

from __future__ import annotations

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from unskew.dp.sums import Floats
from unskew.tasks.classification import Classification
from unskew.tasks.multi_label import MultiLabel
from unskew.tasks.own import Failed, RowFunction
from unskew.tasks.regression import Regression
from unskew.tasks.task import Task

log = logging.getLogger(__name__)

MOST_LOSS = 5.0
MOST_ERROR = 3.0  # in deviations of the target
_BINS, _WIDE = 16, 8.0  # few, since an empty bin has as much noise as a full one
_CELL, _LOSS = 0.97, 0.24  # how much of a row's length each part takes

T = TypeVar("T", bound=Task)


@dataclass(frozen=True)
class Tallier(ABC, Generic[T]):
    task: T

    @property
    @abstractmethod
    def length(self) -> int: ...

    @abstractmethod
    def tally(self, outputs: Tensor, targets: Tensor) -> Floats: ...

    @abstractmethod
    def scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        """Empty if there are too few rows for this much noise."""


class OfClasses(Tallier[Classification]):
    """The hits and misses of each class, or for two their rows by the model's margin; and the loss."""

    @property
    def length(self) -> int:
        return self.task.width * (_BINS if self.task.width == 2 else 2) + 1

    def tally(self, outputs: Tensor, targets: Tensor) -> Floats:
        log_p = outputs.double().log_softmax(1)
        losses = (-log_p.gather(1, targets[:, None])).nan_to_num(MOST_LOSS).clamp(0, MOST_LOSS)
        cell = ((log_p.argmax(1) == targets) & ~log_p.isnan().any(1)).long()
        if self.task.width == 2:
            position = (log_p[:, 1] - log_p[:, 0]).nan_to_num(0.0).asinh() / math.asinh(_WIDE)
            cell = ((position + 1) * _BINS / 2).clamp(0, _BINS - 1).long()
        counts = (targets * ((self.length - 1) // self.task.width) + cell).bincount(minlength=self.length - 1)
        return torch.cat([_CELL * counts.double(), _LOSS * losses.sum()[None] / MOST_LOSS]).numpy()

    def scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        """The interval allows for the noise and for the number of rows."""
        classes, cells = self.task.classes, noisy[:-1].reshape(self.task.width, -1) / _CELL
        misses, hits = cells.reshape(len(classes), 2, -1).sum(2).T
        if len(classes) == 2:
            misses[0], hits[0] = hits[0], misses[0]
        support, rows, blur = hits + misses, float(cells.sum()), noise / _CELL * math.sqrt(cells.shape[1])
        if rows < 3 * blur * math.sqrt(len(classes)):
            return {}
        recall = {
            c: _share(hit / n) for c, hit, n in zip(classes, hits, support, strict=True) if n > 3 * blur
        }
        right = _share(hits.sum() / rows)
        noisy_part = len(classes) * blur**2 / 2 * (right**2 + (1 - right) ** 2) / rows**2
        reach = 1.96 * math.sqrt(right * (1 - right) / rows + noisy_part)
        found = {
            "accuracy": right,
            "accuracy_interval": [_share(right - reach), _share(right + reach)],
            "balanced_accuracy": sum(recall.values()) / len(recall) if recall else None,
            "recall": recall,
            "loss": MOST_LOSS * _share(noisy[-1] / _LOSS / rows),
            "confusion": None,
            "rows": round(rows),
        }
        if len(classes) == 2:
            matrix = np.array([[hits[0], misses[0]], [misses[1], hits[1]]])
            found["confusion"] = matrix.clip(0).round().astype(int).tolist()
            found["auc"] = _auc(cells[0], cells[1]) if len(recall) == 2 else None
        return found


class OfNumbers(Tallier[Regression]):
    """The rows, their errors and squared errors, and their targets and squared targets."""

    length = 5

    def tally(self, outputs: Tensor, targets: Tensor) -> Floats:
        y, error = (_cut(own[:, 0].double() / MOST_ERROR) for own in (targets, outputs - targets))
        return (torch.stack([torch.ones_like(y), error.abs(), error**2, y, y**2]).sum(1) / 5**0.5).numpy()

    def scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        if noisy[0] < 10 * noise:
            return {}
        size, square, mean, spread = (noisy[1:] / noisy[0]).tolist()
        size, square, spread, unit = (
            _share(size),
            _share(square),
            spread - mean**2,
            MOST_ERROR * self.task.target.std,
        )
        return {
            "rmse": unit * math.sqrt(square),
            "mae": unit * size,
            "r2": 1 - square / spread if spread > 3 * noise / noisy[0] else None,
            "loss": square * MOST_ERROR**2 / 2,
            "rows": round(noisy[0] * 5**0.5),
        }


class OfLabels(Tallier[MultiLabel]):
    """The rows, their loss, and for each label its hits, and its misses and false alarms together."""

    @property
    def length(self) -> int:
        return 2 + 2 * self.task.width

    def tally(self, outputs: Tensor, targets: Tensor) -> Floats:
        given = self.task.answers(outputs) >= torch.from_numpy(self.task.thresholds)
        loss = _cut(self.task.loss().rows(outputs, targets).double() / (MOST_LOSS * self.task.width))
        hits, faults = given & (targets == 1), (given != (targets == 1)) & ~targets.isnan()
        rows = torch.cat([torch.ones_like(loss)[:, None], loss[:, None], hits, faults], 1)
        return (rows.sum(0) / math.sqrt(2 + self.task.width)).numpy()

    def scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        (rows, loss), (hits, faults), width = noisy[:2], noisy[2:].reshape(2, -1), self.task.width
        if (whole := 2 * hits + faults).sum() < 10 * noise * math.sqrt(width) or rows < 3 * noise:
            return {}
        each = [_share(2 * hit / n) for hit, n in zip(hits, whole, strict=True) if n > 7 * noise]
        return {
            "micro_f1": _share(2 * hits.sum() / whole.sum()),
            "macro_f1": sum(each) / width if len(each) == width else None,
            "loss": MOST_LOSS * width * _share(loss / rows),
            "rows": round(rows * math.sqrt(2 + width)),
        }


class OfOwn(Tallier[Task]):
    """The rows, and the job's own functions of each, cut off at ±MOST_LOSS. They see one row at a time."""

    @property
    def _functions(self) -> list[RowFunction]:
        own = self.task.own
        return [*own.metrics.values(), *([own.loss] if own.loss and self.task.name == "custom" else [])]

    @property
    def length(self) -> int:
        return 1 + len(self._functions)

    def tally(self, outputs: Tensor, targets: Tensor) -> Floats:
        total = torch.zeros(self.length, dtype=torch.float64)
        for row, target in zip(*self.task.in_own_terms(outputs, targets), strict=True):
            try:
                values = torch.cat([each(row[None], target[None]) for each in self._functions]).double()
            except Failed as error:  # which would tell a server that crafted the model about this row
                log.warning("A row is left out of the scores. %s", error)
                continue
            total += torch.cat([values.new_ones(1), _cut(values.nan_to_num(0.0) / MOST_LOSS)])
        return (total / math.sqrt(self.length)).numpy()

    def scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        if noisy[0] < 10 * noise:
            return {}
        means = (MOST_LOSS * (noisy[1:] / noisy[0]).clip(-1, 1)).tolist()
        found: dict[str, Any] = {"metrics": dict(zip(self.task.own.metrics, means, strict=False))}
        if self.task.name == "custom":
            found |= {"loss": means[-1], "rows": round(noisy[0] * math.sqrt(self.length))}
        return found


@dataclass(frozen=True)
class Both(Tallier[Task]):
    """Each takes half of a row's squared length."""

    first: Tallier[Any]
    second: Tallier[Any]

    @property
    def length(self) -> int:
        return self.first.length + self.second.length

    def tally(self, outputs: Tensor, targets: Tensor) -> Floats:
        return np.append(self.first.tally(outputs, targets), self.second.tally(outputs, targets)) / math.sqrt(
            2
        )

    def scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        (first, second), noise = np.split(noisy * math.sqrt(2), [self.first.length]), noise * math.sqrt(2)
        return self.first.scores(first, noise) | self.second.scores(second, noise)


_TALLIERS: dict[str, type[Tallier[Any]]] = {
    "classification": OfClasses,
    "regression": OfNumbers,
    "multi-label": OfLabels,
}


def tallier(task: Task) -> Tallier[Any]:
    if task.name == "custom":
        return OfOwn(task)
    usual = _TALLIERS[task.name](task)
    return Both(task, usual, OfOwn(task)) if task.own.metrics else usual


def _cut(values: Tensor) -> Tensor:
    return values.nan_to_num(1.0).clamp(-1, 1)


def _auc(negatives: Floats, positives: Floats) -> float:
    """Counts below zero stay as they are, since cutting them off would pull the result towards a half."""
    return _share(positives @ (negatives.cumsum() - negatives / 2) / (negatives.sum() * positives.sum()))


def _share(value: float) -> float:
    return min(max(float(value), 0.0), 1.0)
