"""A task that the job's own loss defines, or its own step. Outputs and targets have any shape."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.data.targets.custom import Anything
from unskew.errors import InputError
from unskew.tasks.bounded import BoundedTally
from unskew.tasks.loss import RowLoss
from unskew.tasks.own import OwnLoss
from unskew.tasks.sums import MAX_LOSS, WORDS, numbers, ratio, summed
from unskew.tasks.task import ExtraColumns, Graph, Output, OutputColumn, Task

MOST_COLUMNS = 1000  # of outputs that `predict` prints
_MILLION = 10**6


@dataclass(frozen=True)
class Custom(Task):
    """A tally has the rows, those whose loss is not finite, and the summed loss."""

    target: Anything

    name = "custom"

    @property
    def width(self) -> int:
        return self.target.width

    def loss(self) -> RowLoss:
        assert self.own.loss is not None
        return OwnLoss(self.own.loss, self.in_own_terms, self.own.step)

    @property
    def tally_length(self) -> int:
        return 3 * WORDS

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        losses = self.loss().rows(outputs, targets)
        lost = ~losses.isfinite()
        return summed(torch.ones_like(losses), lost, losses.masked_fill(lost, MAX_LOSS)).numpy()

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        rows, lost, loss = numbers(tally)
        return {"loss": ratio(loss, rows), "rows": int(max(rows, 0)), "non_finite": int(max(lost, 0))}

    def short_tally(self, tally: NDArray[np.int64]) -> NDArray[np.int64]:
        """Counted from -MAX_LOSS, since such a loss may be negative."""
        found = self.scores(tally)
        loss = min(max(found["loss"] or 0, -MAX_LOSS), MAX_LOSS) + MAX_LOSS
        return np.array([round(loss * found["rows"] * _MILLION), found["rows"]], dtype=np.int64)

    def short_scores(self, tally: NDArray[np.int64]) -> dict[str, Any] | None:
        found = super().short_scores(tally)
        return found and found | {"loss": found["loss"] - MAX_LOSS}

    def bounded_tally(self) -> BoundedTally:
        return self.own.bounded(self.in_own_terms, self.own.loss)

    def predictions(self, answers: NDArray[np.float64]) -> NDArray[Any]:
        return answers

    def columns(self, answers: NDArray[np.float64], asked: ExtraColumns) -> list[OutputColumn]:
        if answers.ndim > 2 or math.prod(answers.shape[1:]) > MOST_COLUMNS:
            raise InputError(
                f"Each row's outputs have the shape {list(answers.shape[1:])}, which suits no CSV file;"
                " add --out FILE.npz."
            )
        flat = answers.reshape(len(answers), -1)
        return [OutputColumn(f"output_{number}", values, ".7g") for number, values in enumerate(flat.T)]

    def tail(self, graph: Graph, outputs: str) -> list[Output]:
        return [Output("outputs", outputs, shape=None)]
