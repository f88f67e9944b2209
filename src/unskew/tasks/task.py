"""What every task provides. Its scores come from tallies: integer sums that add up across sites."""

from __future__ import annotations

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data.samples import Batch, Samples, as_tensor
from unskew.data.schema import Calibration
from unskew.errors import InputError
from unskew.models.build import placement
from unskew.models.checks.size import room_for
from unskew.tasks.bounded import BoundedTally
from unskew.tasks.loss import RowLoss
from unskew.tasks.measures import MEASURES
from unskew.tasks.own import OwnCode, OwnLoss
from unskew.tasks.sums import MAX_LOSS, Table

_MILLION = 10**6


class ExtraColumns(NamedTuple):
    """What `predict` is to add to its usual columns."""

    proba: bool = False
    at: Sequence[float] = ()


class OutputColumn(NamedTuple):
    """One of `predict`'s. Numbers are written in the format `form`; text has none."""

    name: str
    values: NDArray[Any]
    form: str = ""


class Graph(Protocol):
    """A piece of an ONNX graph under construction. Both methods return the name of their value."""

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str: ...

    def constant(self, value: Any, dtype: Any) -> str: ...


class Output(NamedTuple):
    """One of an exported model's: the graph's `value`, of this NumPy type and of this shape for each row."""

    name: str
    value: str
    dtype: type = np.float32
    shape: tuple[int, ...] | None = ()  # None: as the model gives it


@dataclass(frozen=True)
class Task(ABC):
    calibration: Calibration | None = field(default=None, kw_only=True)
    own: OwnCode = field(default_factory=OwnCode, kw_only=True)

    name: ClassVar[str]
    gives_probabilities: ClassVar[bool] = False  # whether `answers` are

    # Training

    @property
    @abstractmethod
    def width(self) -> int:
        """How many outputs the model has."""

    @abstractmethod
    def loss(self) -> RowLoss: ...

    def training_loss(self) -> RowLoss:
        """The job's own, if it has one. The scores' `loss` stays the task's."""
        return OwnLoss(self.own.loss, self.in_own_terms, self.own.step) if self.own.loss else self.loss()

    def in_own_terms(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """As the job's own loss and metrics get them."""
        return outputs, targets

    def start(self) -> Tensor:
        """The outputs [width] of the trivial predictor, which ignores the inputs."""
        return torch.zeros(self.width, dtype=torch.float64)

    def imbalance(self) -> float:
        """The log of how many times commoner one answer is than another."""
        return float(self.start().max() - self.start().min())

    def shifts(self) -> tuple[Tensor, Tensor] | None:
        """The direction [width] in which calibration may move the outputs, and how far to try; or None."""
        return None

    def calibrated(self, outputs: Tensor) -> Tensor:
        if self.calibration is None:
            return outputs
        return outputs * self.calibration.scale + outputs.new_tensor(self.calibration.shift)

    # Scoring

    @property
    @abstractmethod
    def tally_length(self) -> int: ...

    @property
    def routine_length(self) -> int:
        """How much of a tally is summed at every evaluation. The rest is summed once, for the report."""
        return self.tally_length

    @abstractmethod
    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]: ...

    @abstractmethod
    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]:
        """Of a whole tally or its routine part. Fit for JSON: a score that no row supports is None."""

    def unscored(self) -> dict[str, Any]:
        return dict.fromkeys(measure.key for measure in MEASURES[self.name])

    def averaged(self, scores: Collection[Mapping[str, Any]]) -> dict[str, Any]:
        """Over several models. The sum of their tallies would rank one's risks against another's."""
        known = {m.key: [own[m.key] for own in scores if own[m.key] is not None] for m in MEASURES[self.name]}
        return {key: statistics.fmean(found) if found else None for key, found in known.items()}

    def cutoff(self) -> dict[str, float]:
        """What is said beside the scores of where the model's answer changes."""
        return {}

    def short_tally(self, tally: NDArray[np.int64]) -> NDArray[np.int64]:
        """One score's sum and the rows: all that may be summed while some sites are missing."""
        found = self.scores(tally)
        total = min(max(found["loss"] or 0, 0), MAX_LOSS) * found["rows"]
        return np.array([round(total * _MILLION), found["rows"]], dtype=np.int64)

    def short_scores(self, tally: NDArray[np.int64]) -> dict[str, Any] | None:
        """None if no honest sites could have summed to this."""
        total, rows = map(int, tally)
        return {"loss": total / _MILLION / rows, "rows": rows} if total >= 0 < rows else None

    def trivial(self, tally: NDArray[np.int64]) -> dict[str, float | None]:
        """The scores that the trivial predictor would get on the rows of a whole tally."""
        return {}

    def tables(self, tally: NDArray[np.int64]) -> dict[str, Table]:
        """What the report draws, from a whole tally."""
        return {}

    def bounded_tally(self) -> BoundedTally:
        """What is summed in place of the tallies under differential privacy."""
        usual = self._bounded()
        return usual.beside(self.own.bounded(self.in_own_terms)) if self.own.metrics else usual

    def _bounded(self) -> BoundedTally:
        raise InputError(f"The scores of {self.name} have no bound, so privacy.epsilon rules them out.")

    def tally(self, model: nn.Module, samples: Samples) -> NDArray[np.int64]:
        return self.tallies(model, samples)[0]

    def tallies(self, model: nn.Module, samples: Samples) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The task's, and that of the job's own metrics."""
        total, own = np.zeros(self.tally_length, np.int64), np.zeros(self.own.tally_length, np.int64)
        for _, outputs, targets in outputs_in_batches(model, samples, self.own.step):
            total += self.tally_batch(outputs, targets)
            if self.own.metrics:
                own += self.own.tally_batch(*self.in_own_terms(outputs, targets))
        return total, own

    def score(self, model: nn.Module, samples: Samples) -> dict[str, Any]:
        total, own = self.tallies(model, samples)
        return self.scores(total) | self.own.scores(own)

    # Predicting

    @property
    def names(self) -> dict[str, Sequence[Any]]:
        """What the answers' columns stand for, as an exported model's metadata."""
        return {}

    def answers(self, outputs: Tensor) -> Tensor:
        """The model's outputs [n, width] in the user's terms."""
        return outputs

    def predictions(self, answers: NDArray[np.float64]) -> NDArray[Any]:
        """What `TrainedModel.predict` returns."""
        return answers[:, 0] if answers.shape[1:] == (1,) else answers

    @abstractmethod
    def columns(self, answers: NDArray[np.float64], asked: ExtraColumns) -> list[OutputColumn]: ...

    def tail(self, graph: Graph, outputs: str) -> list[Output]:
        """`answers` and `predictions` as ONNX nodes."""
        return [Output("outputs", outputs, shape=(self.width,))]

    def _calibrated_node(self, graph: Graph, outputs: str) -> str:
        if self.calibration is None:
            return outputs
        scaled = graph.op("Mul", outputs, graph.constant(self.calibration.scale, np.float32))
        return graph.op("Add", scaled, graph.constant(self.calibration.shift, np.float32))


def logits_in_batches(model: nn.Module, samples: Samples) -> Iterator[tuple[Tensor, Tensor]]:
    return ((indices, logits) for indices, logits, _ in outputs_in_batches(model, samples))


def outputs_in_batches(
    model: nn.Module, samples: Samples, run: Callable[[nn.Module, Batch, Tensor], Tensor] | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Row indices [b], their outputs [b, ...] (float64, CPU) and targets, in eval mode, which is undone."""
    if not len(samples):
        return
    size = min(samples.inputs.most_rows or 4096, 4096)
    if isinstance(row := samples.pair(torch.zeros(1, dtype=torch.long))[0], Tensor):
        size = max(1, min(size if row.ndim <= 2 else min(size, 256), 2**22 // max(1, row.numel())))
    batches = torch.arange(len(samples)).split(size)
    device, dtype = placement(model)
    with evaluating(model):
        for indices, (x, y) in zip(batches, samples.pairs(batches), strict=True):
            with torch.no_grad(), room_for(x):
                x = x.to(device, dtype)
                outputs = run(model, x, y.to(device)) if run else model(as_tensor(x))
            yield indices, outputs.cpu().double(), y


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


def all_outputs(model: nn.Module, samples: Samples, width: int) -> Tensor:
    batches = [outputs for _, outputs in logits_in_batches(model, samples)]
    return torch.cat(batches) if batches else torch.zeros(0, width, dtype=torch.float64)
