"""Scores from a noisy tally of the held-back rows, to which each row adds a vector no longer than 1.

It counts the hits and misses of each class, or for two classes their rows by the model's margin, and sums the
loss cut at MOST_LOSS.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unskew.dp.sums import Floats
from unskew.tasks.classification import Classification
from unskew.tasks.task import Task

MOST_LOSS = 5.0
_BINS, _WIDE = 16, 8.0  # few, since an empty bin has as much noise as a full one
_CELL, _LOSS = 0.97, 0.24  # how much of a row's length each part takes


def _cells(n_classes: int) -> int:
    return _BINS if n_classes == 2 else 2


def tally_length(task: Task) -> int:
    return task.width * _cells(task.width) + 1


def tally(logits: Tensor, labels: Tensor) -> Floats:
    n_classes, log_p = logits.shape[1], logits.double().log_softmax(1)
    losses = (-log_p.gather(1, labels[:, None])).nan_to_num(MOST_LOSS).clamp(0, MOST_LOSS)
    cell = ((log_p.argmax(1) == labels) & ~log_p.isnan().any(1)).long()
    if n_classes == 2:
        position = (log_p[:, 1] - log_p[:, 0]).nan_to_num(0.0).asinh() / math.asinh(_WIDE)
        cell = ((position + 1) * _BINS / 2).clamp(0, _BINS - 1).long()
    counts = (labels * _cells(n_classes) + cell).bincount(minlength=n_classes * _cells(n_classes))
    return torch.cat([_CELL * counts.double(), _LOSS * losses.sum()[None] / MOST_LOSS]).numpy()


def scores(noisy: Floats, noise: float, task: Task) -> dict[str, Any]:
    """A score is None where the noise would drown it. The interval allows for the noise and the rows."""
    assert isinstance(task, Classification)
    classes, cells = task.classes, noisy[:-1].reshape(task.width, -1) / _CELL
    misses, hits = cells.reshape(len(classes), 2, -1).sum(2).T
    if len(classes) == 2:
        misses[0], hits[0] = hits[0], misses[0]
    support, rows, blur = hits + misses, float(cells.sum()), noise / _CELL * math.sqrt(cells.shape[1])
    if rows < 3 * blur * math.sqrt(len(classes)):
        return {"accuracy": None, "balanced_accuracy": None, "recall": {}}
    recall = {c: _share(hit / n) for c, hit, n in zip(classes, hits, support, strict=True) if n > 3 * blur}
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


def _auc(negatives: Floats, positives: Floats) -> float:
    """Counts below zero stay as they are, since cutting them off would pull the result towards a half."""
    return _share(positives @ (negatives.cumsum() - negatives / 2) / (negatives.sum() * positives.sum()))


def _share(value: float) -> float:
    return min(max(float(value), 0.0), 1.0)
