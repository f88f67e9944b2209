"""Classification: one of some classes for each row.

A tally is one int64 vector: the summed loss in millionths, the number of rows with a non-finite output,
the rows of each class, the confusion matrix (only its diagonal above `MOST_CONFUSED` classes), and for two
classes a histogram of the model's margin on each class's rows. For the report follow the summed squared
error of the probabilities, and by bin of confidence the rows, their summed confidence and their hits.

The model's own outputs decide the class, and calibration changes only the probabilities. So a lift that
training gave a rare class shows as a threshold below a half.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.tasks import binary
from unskew.tasks.binary import wilson
from unskew.tasks.bounded import MOST_LOSS, BoundedTally, share
from unskew.tasks.loss import Loss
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
    summed_by,
)
from unskew.tasks.task import ExtraColumns, Graph, Output, OutputColumn, Task

MOST_CONFUSED = 100  # a full matrix of 1,000 classes would be 8 MB from each site at each evaluation
_LOSS_UNIT = 1e-6
_EVEN = 0.05  # with a threshold further from a half, the predicted class is often not the likelier

# A young model's margins lie near zero. At 100, a probability would long since have rounded to 1.
MARGINS = AsinhBins(4096, 0.05, 100.0)
CONFIDENCES = 50
FOR_REPORT = (WORDS, 3 * CONFIDENCES * WORDS)

# Of a bounded tally.
_BINS, _WIDE = 16, 8.0  # few, since an empty bin has as much noise as a full one
_CELL, _LOSS = 0.97, 0.24  # how much of a row's length each part takes


@dataclass(frozen=True)
class Classification(Task):
    classes: Sequence[str]
    counts: Sequence[int] | None = None

    name = "classification"
    gives_probabilities = True

    @property
    def width(self) -> int:
        return len(self.classes)

    def loss(self) -> Loss:
        return Loss()

    def start(self) -> Tensor:
        """The log of each class's share. One with no rows counts as the rarest."""
        counts = torch.tensor(self.counts or [1] * self.width, dtype=torch.float64)
        return (counts.clamp(min=counts[counts > 0].min()) / counts.sum()).log()

    def shifts(self) -> tuple[Tensor, Tensor]:
        """Of two classes the margin moves freely. Of more, all move toward or away from their shares."""
        if self.width == 2:
            return torch.tensor([0.0, 1.0]).double(), torch.linspace(-6, 6, 49, dtype=torch.float64)
        return self.start() - self.start().mean(), torch.linspace(-1.5, 1.5, 7, dtype=torch.float64)

    @property
    def _leaning(self) -> NDArray[np.float64]:
        """The probabilities [C] at which all classes tie."""
        if self.calibration and (threshold := self.calibration.threshold) is not None:
            return np.array([1 - threshold, threshold])
        return self.answers(torch.zeros(1, self.width, dtype=torch.float64))[0].numpy()

    @property
    def threshold(self) -> float:
        """Of two classes, the second's probability from which it is predicted."""
        return float(self._leaning[1])

    def decided(self, logits: Tensor) -> Tensor:
        if self.calibration and (threshold := self.calibration.threshold) is not None:
            return (self.answers(logits)[:, 1] >= threshold).long()
        return logits.argmax(1)

    @property
    def tally_length(self) -> int:
        return self.routine_length + sum(FOR_REPORT)

    @property
    def routine_length(self) -> int:
        return sum(routine_sections(self.width))

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        outputs, targets = outputs[targets >= 0], targets[targets >= 0]
        chances, guess = self.answers(outputs).nan_to_num(0.0), self.decided(outputs)
        truth, confidence = (chances.gather(1, own[:, None])[:, 0] for own in (targets, guess))
        errors = (chances.square().sum(1) - 2 * truth + 1) / (2 if self.width == 2 else 1)
        bins = (confidence * CONFIDENCES).long().clamp(max=CONFIDENCES - 1)
        by_confidence = summed_by(bins, CONFIDENCES, torch.ones_like(truth), confidence, guess == targets)
        return np.concatenate([tally_logits(outputs, targets, guess), summed(errors), by_confidence])

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        found, errors = (
            scores(tally[: self.routine_length], self.classes),
            tally[self.routine_length :][:WORDS],
        )
        found["brier"] = ratio(numbers(errors)[0], found["rows"]) if len(errors) else None
        return found | self.cutoff()

    def cutoff(self) -> dict[str, float]:
        return {"threshold": self.threshold} if self.width == 2 else {}

    def averaged(self, scores: Collection[Mapping[str, Any]]) -> dict[str, Any]:
        return {"accuracy_interval": None}

    def unscored(self) -> dict[str, Any]:
        return {"accuracy": None, "balanced_accuracy": None, "recall": {}}

    def short_tally(self, tally: NDArray[np.int64]) -> NDArray[np.int64]:
        found = self.scores(tally)
        return np.array([round((found["accuracy"] or 0) * found["rows"]), found["rows"]], dtype=np.int64)

    def short_scores(self, tally: NDArray[np.int64]) -> dict[str, Any] | None:
        hits, rows = map(int, tally)
        if not 0 <= hits <= rows > 0:
            return None
        return {"accuracy": hits / rows, "accuracy_interval": wilson(hits, rows), "rows": rows}

    def trivial(self, tally: NDArray[np.int64]) -> dict[str, float | None]:
        """Of giving every row the training rows' shares, and so their commonest class."""
        support, shares = sections(tally, 2, self.width)[1], self.start().softmax(0).numpy()
        errors = support @ (shares @ shares - 2 * shares + 1) / (2 if self.width == 2 else 1)
        return {
            "accuracy": ratio(support[shares.argmax()], support.sum()),
            "balanced_accuracy": ratio(float(support[shares.argmax()] > 0), int(np.count_nonzero(support))),
            "auc": 0.5,
            "brier": ratio(errors, support.sum()),
        }

    def tables(self, tally: NDArray[np.int64]) -> dict[str, Table]:
        _, _, matrix, margins, _, by_confidence = sections(tally, *routine_sections(self.width), *FOR_REPORT)
        if self.width == 2:
            logits = torch.from_numpy(np.outer(MARGINS.centres, (0, 1)))
            risks = self.answers(logits)[:, 1].numpy()
            negatives, positives = (
                binary.agreeing(own, risks >= self.threshold, *decided)
                for own, decided in zip(margins.reshape(2, -1), matrix.reshape(2, 2), strict=True)
            )
            return binary.curves(negatives, positives, risks, self.threshold)
        rows, confidence, hits = numbers(by_confidence).clip(min=0).reshape(-1, 3).T
        return {"calibration": binary.reliability(rows, confidence, hits)} if rows.any() else {}

    @property
    def _cells(self) -> int:
        return _BINS if self.width == 2 else 2

    def _bounded(self) -> BoundedTally:
        """The hits and misses of each class, or for two their rows by the model's margin; and the loss."""
        return BoundedTally(self.width * self._cells + 1, self._bounded_batch, self._noisy_scores)

    def _bounded_batch(self, outputs: Tensor, targets: Tensor) -> Floats:
        log_p = outputs.double().log_softmax(1)
        losses = (-log_p.gather(1, targets[:, None])).nan_to_num(MOST_LOSS).clamp(0, MOST_LOSS)
        cell = ((log_p.argmax(1) == targets) & ~log_p.isnan().any(1)).long()
        if self.width == 2:
            position = (log_p[:, 1] - log_p[:, 0]).nan_to_num(0.0).asinh() / math.asinh(_WIDE)
            cell = ((position + 1) * _BINS / 2).clamp(0, _BINS - 1).long()
        counts = (targets * self._cells + cell).bincount(minlength=self.width * self._cells)
        return torch.cat([_CELL * counts.double(), _LOSS * losses.sum()[None] / MOST_LOSS]).numpy()

    def _noisy_scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        """The interval allows for the noise and for the number of rows."""
        classes, cells = self.classes, noisy[:-1].reshape(self.width, -1) / _CELL
        misses, hits = cells.reshape(len(classes), 2, -1).sum(2).T
        if len(classes) == 2:
            misses[0], hits[0] = hits[0], misses[0]
        support, rows, blur = hits + misses, float(cells.sum()), noise / _CELL * math.sqrt(cells.shape[1])
        if rows < 3 * blur * math.sqrt(len(classes)):
            return {}
        recall = {c: share(hit / n) for c, hit, n in zip(classes, hits, support, strict=True) if n > 3 * blur}
        right = share(hits.sum() / rows)
        noisy_part = len(classes) * blur**2 / 2 * (right**2 + (1 - right) ** 2) / rows**2
        reach = 1.96 * math.sqrt(right * (1 - right) / rows + noisy_part)
        found = {
            "accuracy": right,
            "accuracy_interval": [share(right - reach), share(right + reach)],
            "balanced_accuracy": sum(recall.values()) / len(recall) if recall else None,
            "recall": recall,
            "loss": MOST_LOSS * share(noisy[-1] / _LOSS / rows),
            "confusion": None,
            "rows": round(rows),
        }
        if len(classes) == 2:
            matrix = np.array([[hits[0], misses[0]], [misses[1], hits[1]]])
            found["confusion"] = matrix.clip(0).round().astype(int).tolist()
            found["auc"] = _noisy_auc(*cells) if len(recall) == 2 else None
        return found

    @property
    def names(self) -> dict[str, Sequence[Any]]:
        return {"classes": self.classes}

    def answers(self, outputs: Tensor) -> Tensor:
        return self.calibrated(outputs).softmax(1)

    def _chosen(self, answers: NDArray[np.float64]) -> NDArray[np.intp]:
        if self.calibration and (threshold := self.calibration.threshold) is not None:
            return (answers[:, 1] >= threshold).astype(np.intp)
        return np.asarray((answers / self._leaning).argmax(axis=1))

    def predictions(self, answers: NDArray[np.float64]) -> NDArray[np.str_]:
        return np.where(np.isnan(answers).any(axis=1), "", np.array(self.classes)[self._chosen(answers)])

    def columns(self, answers: NDArray[np.float64], asked: ExtraColumns) -> list[OutputColumn]:
        confidence = answers[np.arange(len(answers)), self._chosen(answers)]
        shares = [
            OutputColumn(f"p_{name}", own, ".6f") for name, own in zip(self.classes, answers.T, strict=True)
        ]
        prediction = OutputColumn("prediction", self.predictions(answers))
        if self.width == 2 and abs(self.threshold - 0.5) > _EVEN and not asked.proba:
            return [
                prediction,
                shares[1],
                OutputColumn("threshold", np.full(len(answers), self.threshold), ".6f"),
            ]
        return [prediction, OutputColumn("confidence", confidence, ".6f"), *shares * asked.proba]

    def tail(self, graph: Graph, outputs: str) -> list[Output]:
        chances = graph.op("Softmax", self._calibrated_node(graph, outputs), axis=1)
        if self.calibration and self.calibration.threshold is not None:
            outputs = graph.op("Mul", chances, graph.constant(self._leaning[::-1], np.float32))
        best = graph.op("ArgMax", outputs, axis=1, keepdims=0)
        names = graph.op("Gather", graph.constant(list(self.classes), object), best)
        return [Output("prediction", names, object), Output("probabilities", chances, shape=(self.width,))]


def tally_logits(logits: Tensor, labels: Tensor, guess: Tensor | None = None) -> NDArray[np.int64]:
    """The routine tally of logits [n, C] against labels [n]. Unlabelled rows (-1) count for nothing."""
    n_classes = logits.shape[1]
    guess = (logits.argmax(1) if guess is None else guess)[labels >= 0]
    log_p, labels = logits[labels >= 0].double().log_softmax(1), labels[labels >= 0]
    sound = ~log_p.isnan().any(1)
    losses = (-log_p.gather(1, labels[:, None])).nan_to_num(MAX_LOSS).clamp(0, MAX_LOSS)
    truth, guess = labels[sound], guess[sound]
    parts = [
        torch.stack([(losses / _LOSS_UNIT).round().long().sum(), (~sound).sum()]),
        labels.bincount(minlength=n_classes),
        (truth * n_classes + guess).bincount(minlength=n_classes**2)
        if n_classes <= MOST_CONFUSED
        else truth[truth == guess].bincount(minlength=n_classes),
    ]
    if n_classes == 2:
        bins = MARGINS.of(torch.where(sound, log_p[:, 1] - log_p[:, 0], 0.0))
        parts.append((labels * MARGINS.count + bins).bincount(minlength=2 * MARGINS.count))
    return torch.cat(parts).numpy()


def scores(vector: NDArray[np.int64] | Sequence[int], classes: Sequence[str]) -> dict[str, Any]:
    """What a tally, or a sum of tallies, says. Fit for JSON: a score that no row supports is None.

    `recall` and `balanced_accuracy` cover the classes that have rows. `confusion[i][j]` counts rows of
    class i taken for class j. `auc`, for two classes only, takes the second as positive.
    """
    n_classes = len(classes)
    (loss, non_finite), support, cells, bins = sections(np.asarray(vector), *routine_sections(n_classes))
    matrix = cells.reshape(n_classes, n_classes) if n_classes <= MOST_CONFUSED else None
    hits = np.minimum(cells if matrix is None else matrix.diagonal(), support)
    rows = float(support.sum())
    recall = {name: float(hit / n) for name, hit, n in zip(classes, hits, support, strict=True) if n}
    return {
        "accuracy": float(hits.sum()) / rows if rows else None,
        "accuracy_interval": wilson(float(hits.sum()), rows),
        "balanced_accuracy": sum(recall.values()) / len(recall) if recall else None,
        "recall": recall,
        **({"auc": binary.auc(*bins.reshape(2, -1))} if n_classes == 2 else {}),
        "loss": float(loss) * _LOSS_UNIT / rows if rows else None,
        "confusion": None if matrix is None else [[int(cell) for cell in row] for row in matrix.tolist()],
        "rows": int(rows),
        "non_finite": int(non_finite),
    }


def _noisy_auc(negatives: Floats, positives: Floats) -> float:
    """Counts below zero stay as they are, since cutting them off would pull the result towards a half."""
    return share(positives @ (negatives.cumsum() - negatives / 2) / (negatives.sum() * positives.sum()))


def routine_sections(n_classes: int) -> tuple[int, int, int, int]:
    cells = n_classes**2 if n_classes <= MOST_CONFUSED else n_classes
    return 2, n_classes, cells, 2 * MARGINS.count if n_classes == 2 else 0
