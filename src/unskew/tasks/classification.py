"""Classification: one of some classes for each row.

A tally is one int64 vector: the summed loss in millionths, the number of rows with a non-finite output,
the rows of each class, the confusion matrix (only its diagonal above `MOST_CONFUSED` classes), and for two
classes a histogram of the model's margin on each class's rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.tasks.loss import Loss
from unskew.tasks.task import Task

MOST_CONFUSED = 100  # a full matrix of 1,000 classes would be 8 MB from each site at each evaluation
MAX_LOSS = 1000.0  # of one row; a row with a non-finite output counts as this, and as wrong
_LOSS_UNIT = 1e-6
_Z = 1.959963984540054  # 95%

# Bins are even in asinh(margin / _FINE): fine near zero, where a young model's margins lie, and of
# constant relative width (0.4%) out to _WIDE, where a probability would long since have rounded to 1.
_BINS = 4096
_FINE = 0.05
_WIDE = 100.0


@dataclass(frozen=True)
class Classification(Task):
    classes: Sequence[str]

    @property
    def width(self) -> int:
        return len(self.classes)

    @property
    def tally_length(self) -> int:
        return sum(_sections(self.width))

    def loss(self) -> Loss:
        return Loss()

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        return tally_logits(outputs, targets)

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        return scores(tally, self.classes)

    def short_tally(self, tally: NDArray[np.int64]) -> NDArray[np.int64]:
        found = self.scores(tally)
        return np.array([round((found["accuracy"] or 0) * found["rows"]), found["rows"]], dtype=np.int64)

    def short_scores(self, tally: NDArray[np.int64]) -> dict[str, Any] | None:
        hits, rows = map(int, tally)
        if not 0 <= hits <= rows > 0:
            return None
        return {"accuracy": hits / rows, "accuracy_interval": wilson(hits, rows), "rows": rows}

    def answers(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)


def tally_logits(logits: Tensor, labels: Tensor) -> NDArray[np.int64]:
    """The tally of logits [n, C] against labels [n]. Unlabelled rows (-1) count for nothing."""
    n_classes = logits.shape[1]
    log_p, labels = logits[labels >= 0].double().log_softmax(1), labels[labels >= 0]
    sound = ~log_p.isnan().any(1)
    losses = (-log_p.gather(1, labels[:, None])).nan_to_num(MAX_LOSS).clamp(0, MAX_LOSS)
    truth, guess = labels[sound], log_p[sound].argmax(1)
    parts = [
        torch.stack([(losses / _LOSS_UNIT).round().long().sum(), (~sound).sum()]),
        labels.bincount(minlength=n_classes),
        (truth * n_classes + guess).bincount(minlength=n_classes**2)
        if n_classes <= MOST_CONFUSED
        else truth[truth == guess].bincount(minlength=n_classes),
    ]
    if n_classes == 2:
        margin = torch.where(sound, log_p[:, 1] - log_p[:, 0], 0.0).clamp(-_WIDE, _WIDE)
        position = (margin / _FINE).asinh() / math.asinh(_WIDE / _FINE)
        bins = ((position + 1) * _BINS / 2).long().clamp(0, _BINS - 1)
        parts.append((labels * _BINS + bins).bincount(minlength=2 * _BINS))
    return torch.cat(parts).numpy()


def scores(vector: NDArray[np.int64] | Sequence[int], classes: Sequence[str]) -> dict[str, Any]:
    """What a tally, or a sum of tallies, says. Fit for JSON: a score that no row supports is None.

    `recall` and `balanced_accuracy` cover the classes that have rows. `confusion[i][j]` counts rows of
    class i taken for class j. `auc`, for two classes only, takes the second as positive.
    """
    n_classes = len(classes)
    # A lying site can put anything into a sum. Floats, floored at zero, keep the arithmetic below defined.
    numbers = np.asarray(vector, dtype=np.float64).clip(min=0)
    (loss, non_finite), support, cells, bins = np.split(numbers, np.cumsum(_sections(n_classes))[:-1])
    matrix = cells.reshape(n_classes, n_classes) if n_classes <= MOST_CONFUSED else None
    hits = np.minimum(cells if matrix is None else matrix.diagonal(), support)
    rows = float(support.sum())
    recall = {name: float(hit / n) for name, hit, n in zip(classes, hits, support, strict=True) if n}
    return {
        "accuracy": float(hits.sum()) / rows if rows else None,
        "accuracy_interval": wilson(float(hits.sum()), rows),
        "balanced_accuracy": sum(recall.values()) / len(recall) if recall else None,
        "recall": recall,
        **({"auc": _auc(*bins.reshape(2, _BINS))} if n_classes == 2 else {}),
        "loss": float(loss) * _LOSS_UNIT / rows if rows else None,
        "confusion": None if matrix is None else [[int(cell) for cell in row] for row in matrix.tolist()],
        "rows": int(rows),
        "non_finite": int(non_finite),
    }


def wilson(hits: float, rows: float) -> list[float]:
    """The 95% score interval of a proportion (Wilson 1927), which stays honest for few rows."""
    if not rows:
        return [0.0, 1.0]
    centre = (hits + _Z**2 / 2) / (rows + _Z**2)
    reach = _Z * math.sqrt(hits * (rows - hits) / rows + _Z**2 / 4) / (rows + _Z**2)
    share = hits / rows
    return [max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))]


def _auc(negatives: NDArray[np.float64], positives: NDArray[np.float64]) -> float | None:
    """The chance that a positive row outscores a negative one; two in the same bin count as half."""
    pairs = negatives.sum() * positives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else None


def _sections(n_classes: int) -> tuple[int, int, int, int]:
    cells = n_classes**2 if n_classes <= MOST_CONFUSED else n_classes
    return 2, n_classes, cells, 2 * _BINS if n_classes == 2 else 0
