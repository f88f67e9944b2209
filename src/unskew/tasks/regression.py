"""Regression: one number for each row, by least squares.

A tally has sums of the errors and of the targets. For the report follow the same for each bin of the
prediction, and a histogram of the errors. All are in deviations of the target.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.data.targets.regression import Quantity
from unskew.tasks.bounded import BoundedTally, cut, share
from unskew.tasks.loss import RowLoss
from unskew.tasks.sums import (
    WORDS,
    AsinhBins,
    Floats,
    Table,
    grouped,
    numbers,
    ratio,
    sections,
    summed,
    summed_by,
    table,
)
from unskew.tasks.task import ExtraColumns, Graph, Output, OutputColumn, Task

PREDICTED, ERRORS = AsinhBins(48, 0.3, 10.0), AsinhBins(96, 0.02, 20.0)
SECTIONS = (7 * WORDS, PREDICTED.count * 4 * WORDS, ERRORS.count)
_LOST = 1000.0  # the error of a row whose output is not finite
_BARS = 24
_FAR = 100.0  # deviations from zero, beyond which float32 would round a prediction noticeably
_ONNX_DOUBLE = 11
_MOST_ERROR = 3.0  # in a bounded tally


class SquaredError(RowLoss):
    def rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y)[:, 0].square() / 2

    def slope(self, outputs: Tensor, y: Tensor, divisor: int) -> Tensor:
        return (outputs - y) / divisor

    def longest_slope(self, width: int, reach: float) -> float:
        return reach


def bent(outputs: Tensor, bend: tuple[float, float, float] | None) -> Tensor:
    if bend is None:
        return outputs
    rate, low, high = bend
    within = outputs.clamp(low, high)
    return (rate * within).expm1() / rate + (rate * within).exp() * (outputs - within)


@dataclass(frozen=True)
class Regression(Task):
    target: Quantity

    name = "regression"

    @property
    def width(self) -> int:
        return 1

    def loss(self) -> RowLoss:
        return SquaredError()

    def in_own_terms(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.answers(outputs), self.unscaled(targets)

    def calibrated(self, outputs: Tensor) -> Tensor:
        return super().calibrated(bent(outputs, self.calibration.bend if self.calibration else None))

    @property
    def tally_length(self) -> int:
        return sum(SECTIONS)

    @property
    def routine_length(self) -> int:
        return SECTIONS[0]

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        y, lost = targets[:, 0].double(), ~outputs[:, 0].isfinite()
        predicted = torch.where(lost, y - _LOST, self.calibrated(outputs)[:, 0])
        one, error = torch.ones_like(y), y - predicted
        parts = [
            summed(one, lost, error**2, error.abs(), y, y**2, y.abs()),
            summed_by(PREDICTED.of(predicted), PREDICTED.count, one, predicted, error, error**2),
            ERRORS.of(error).bincount(minlength=ERRORS.count),
        ]
        return torch.cat(parts).numpy()

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        rows, lost, squares, sizes, total, target_squares, _ = numbers(*sections(tally, SECTIONS[0]))
        if rows < 1:
            return self.unscored() | {"loss": None, "rows": 0, "non_finite": 0}
        spread = target_squares - total**2 / rows
        unexplained = ratio(squares, spread) if spread > 1e-8 * rows else None
        return {
            "rmse": self.target.std * math.sqrt(max(squares, 0) / rows),
            "mae": self.target.std * float(sizes / rows),
            "r2": None if unexplained is None else 1 - unexplained,
            "loss": float(squares / rows / 2),
            "rows": int(rows),
            "non_finite": int(lost),
        }

    def short_scores(self, tally: NDArray[np.int64]) -> dict[str, Any] | None:
        found = super().short_scores(tally)
        return found and found | {"rmse": self.target.std * math.sqrt(2 * found["loss"])}

    def trivial(self, tally: NDArray[np.int64]) -> dict[str, float | None]:
        """Of the training rows' mean, whose errors are the targets."""
        found = self.scores(tally[: SECTIONS[0]].reshape(-1, WORDS)[[0, 1, 5, 6, 4, 5, 6]].ravel())
        return {key: found[key] for key in self.unscored()}

    def tables(self, tally: NDArray[np.int64]) -> dict[str, Table]:
        _, by_prediction, errors = sections(tally, *SECTIONS)
        counts, *sums = numbers(by_prediction).reshape(-1, 4).T
        if counts.min() < 0 or not (counts.any() and errors.any()):
            return {}
        rows, *sums = grouped(counts, 10, *sums)
        predicted, error, squares = (each / rows for each in sums)
        mean, std, below = self.target.mean, self.target.std, np.append(0, errors.cumsum()) / errors.sum()
        spread = np.sqrt((squares - error**2).clip(min=0))
        low, high = ERRORS.edges[np.searchsorted(below, (0.01, 0.99)) - (1, 0)]
        edges = np.linspace(low, high, _BARS + 1)
        shares = np.diff(np.interp(edges, ERRORS.edges, below))
        return {
            "residuals": table(
                rows=rows, predicted=mean + std * predicted, mean=std * error, sd=std * spread
            ),
            "errors": table(low=std * edges[:-1], high=std * edges[1:], share=shares),
        }

    def _bounded(self) -> BoundedTally:
        """The rows, their errors and squared errors, and their targets and squared targets."""
        return BoundedTally(5, self._bounded_batch, self._noisy_scores)

    def _bounded_batch(self, outputs: Tensor, targets: Tensor) -> Floats:
        y, error = (cut(own[:, 0].double() / _MOST_ERROR) for own in (targets, outputs - targets))
        return (torch.stack([torch.ones_like(y), error.abs(), error**2, y, y**2]).sum(1) / 5**0.5).numpy()

    def _noisy_scores(self, noisy: Floats, noise: float) -> dict[str, Any]:
        if noisy[0] < 10 * noise:
            return {}
        size, square, mean, spread = (noisy[1:] / noisy[0]).tolist()
        size, square, spread = share(size), share(square), spread - mean**2
        unit = _MOST_ERROR * self.target.std
        return {
            "rmse": unit * math.sqrt(square),
            "mae": unit * size,
            "r2": 1 - square / spread if spread > 3 * noise / noisy[0] else None,
            "loss": square * _MOST_ERROR**2 / 2,
            "rows": round(noisy[0] * 5**0.5),
        }

    def answers(self, outputs: Tensor) -> Tensor:
        return self.unscaled(self.calibrated(outputs))

    def unscaled(self, values: Tensor) -> Tensor:
        return values * self.target.std + self.target.mean

    def columns(self, answers: NDArray[np.float64], asked: ExtraColumns) -> list[OutputColumn]:
        digits = 7 + max(0, int(math.log10(abs(self.target.mean) / self.target.std + 1)))
        return [OutputColumn("prediction", answers[:, 0], f".{digits}g")]

    def tail(self, graph: Graph, outputs: str) -> list[Output]:
        if self.calibration and self.calibration.bend:
            outputs = _bent_node(graph, outputs, self.calibration.bend)
        flat = graph.op("Reshape", self._calibrated_node(graph, outputs), graph.constant([-1], np.int64))
        dtype: type = np.float32
        if abs(self.target.mean) > _FAR * self.target.std:
            flat, dtype = graph.op("Cast", flat, to=_ONNX_DOUBLE), np.float64
        scaled = graph.op("Mul", flat, graph.constant(self.target.std, dtype))
        return [Output("prediction", graph.op("Add", scaled, graph.constant(self.target.mean, dtype)), dtype)]


def _bent_node(graph: Graph, outputs: str, bend: tuple[float, float, float]) -> str:
    rate, low, high, one = (graph.constant(value, np.float32) for value in (*bend, 1))
    within = graph.op("Clip", outputs, low, high)
    slope = graph.op("Exp", graph.op("Mul", within, rate))
    beyond = graph.op("Mul", slope, graph.op("Sub", outputs, within))
    return graph.op("Add", graph.op("Div", graph.op("Sub", slope, one), rate), beyond)
