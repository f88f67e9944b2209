"""The job's own loss and metrics. Like a model's code, they run only if the operator allowed them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data.samples import Batch
from unskew.errors import InputError
from unskew.models.factory import described, imported_factory
from unskew.models.spec import ModelSpec
from unskew.models.step import OwnStep
from unskew.tasks.bounded import MOST_LOSS, BoundedTally, cut
from unskew.tasks.loss import RowLoss, lengths_by_loss
from unskew.tasks.sums import WORDS, Floats, numbers, ratio, summed

log = logging.getLogger(__name__)

Terms = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # as `Task.in_own_terms`

METRIC_WORDS = 2 * WORDS  # in a tally


class Failed(InputError, RuntimeError):
    """A RuntimeError too, since that is how callers find out that vmap can't run a function."""


@dataclass(frozen=True)
class RowFunction:
    """function(outputs, targets) -> one value for each row. `role` is loss or metric."""

    role: str
    name: str
    function: Callable[..., Any]

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_whole = not targets.is_floating_point() and targets.dtype != torch.bool
        try:
            # Copies, or a function that works in place would change the rows for good.
            found = self.function(
                outputs.float().clone(), (targets.long() if is_whole else targets.float()).clone()
            )
            values = torch.as_tensor(found)
        except (Exception, SystemExit) as error:
            given = f"outputs of shape {list(outputs.shape)} and targets of shape {list(targets.shape)}"
            raise self.failure(f"failed on {given}: {described(error)}") from error
        if values.shape not in ((len(outputs),), (len(outputs), 1)):
            raise self.failure(
                f"gives shape {list(values.shape)}, not one value for each row, {[len(outputs)]}."
                ' Use reduction="none", and average over all axes but the first'
            )
        return values.reshape(-1).float()

    def failure(self, problem: str) -> Failed:
        return Failed(
            f"The {self.role} {self.name} {problem}.", public=f"the {self.role} {self.name} failed here"
        )


@dataclass(frozen=True)
class OwnLoss(RowLoss):
    function: RowFunction
    terms: Terms
    step: OwnStep | None = None

    def outputs(self, model: nn.Module, x: Batch, y: Tensor) -> Tensor:
        return self.step(model, x, y) if self.step else super().outputs(model, x, y)

    def lengths(self, outputs: Tensor, slope: Tensor) -> Tensor:
        return lengths_by_loss(outputs, slope) if self.step else super().lengths(outputs, slope)

    @property
    def hides_lengths(self) -> bool:
        return self.step is not None

    def rows(self, outputs: Tensor, y: Tensor) -> Tensor:
        losses = self.function(*self.terms(outputs, y))
        if outputs.requires_grad and torch.is_grad_enabled() and not losses.requires_grad:
            raise self.function.failure("passes no gradient to the model; look for argmax, detach or NumPy")
        return losses.to(outputs.dtype)


@dataclass(frozen=True)
class OwnCode:
    loss: RowFunction | None = None
    metrics: Mapping[str, RowFunction] = field(default_factory=dict)
    step: OwnStep | None = None  # its values then stand in for the outputs, and the functions pick theirs

    @classmethod
    def of(cls, spec: ModelSpec, allow: Sequence[str], folder: Path | None) -> OwnCode:
        def imported(role: str, name: str) -> RowFunction:
            with imported_factory(name, allow, folder, role, "outputs, targets") as function:
                return RowFunction(role, name, function)

        def column(place: int) -> RowFunction:
            return RowFunction("step", str(spec.step), lambda values, _: values[:, place])

        if spec.step:
            picked = {key: column(place) for place, key in enumerate(sorted(spec.metrics), 1)}
            return cls(column(0), picked, OwnStep.of(spec, allow, folder))
        metrics = {key: imported("metric", name) for key, name in sorted(spec.metrics.items())}
        return cls(imported("loss", spec.loss) if spec.loss else None, metrics)

    @property
    def tally_length(self) -> int:
        return METRIC_WORDS * len(self.metrics)

    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]:
        """Each metric's sum, and the number of rows for which it is finite."""
        with torch.no_grad():
            found = [metric(outputs, targets) for metric in self.metrics.values()]
        columns = [part for own in found for part in (own.nan_to_num(0.0, 0.0, 0.0), own.isfinite())]
        return summed(*columns).numpy() if columns else np.zeros(0, np.int64)

    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        return metric_scores(self.metrics, tally)

    def bounded(self, terms: Terms, loss: RowFunction | None = None) -> BoundedTally:
        """The rows, their metrics and this `loss`, cut off at ±MOST_LOSS. Each sees one row at a time."""
        functions = [*self.metrics.values(), *([loss] if loss else [])]
        length = 1 + len(functions)

        def tally(outputs: Tensor, targets: Tensor) -> Floats:
            total = torch.zeros(length, dtype=torch.float64)
            for row, target in zip(*terms(outputs, targets), strict=True):
                try:
                    values = torch.cat([each(row[None], target[None]) for each in functions]).double()
                except Failed as error:  # which would tell a server that crafted the model about this row
                    log.warning("A row is left out of the scores. %s", error)
                    continue
                total += torch.cat([values.new_ones(1), cut(values.nan_to_num(0.0) / MOST_LOSS)])
            return (total / math.sqrt(length)).numpy()

        def scores(noisy: Floats, noise: float) -> dict[str, Any]:
            if noisy[0] < 10 * noise:
                return {}
            means = (MOST_LOSS * (noisy[1:] / noisy[0]).clip(-1, 1)).tolist()
            of_loss = {"loss": means[-1], "rows": round(noisy[0] * math.sqrt(length))} if loss else {}
            return {"metrics": dict(zip(self.metrics, means, strict=False))} | of_loss

        return BoundedTally(length, tally, scores)


def metric_scores(names: Collection[str], tally: NDArray[np.int64]) -> dict[str, Any]:
    """From summed tallies, which need none of the code."""
    means = [ratio(total, rows) for total, rows in numbers(tally).reshape(-1, 2)]
    return {"metrics": dict(zip(sorted(names), means, strict=True))} if names else {}
