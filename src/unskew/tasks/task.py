"""What every task provides. Its scores come from tallies: integer sums that add up across sites."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.data.samples import Samples
from unskew.models.build import placement
from unskew.tasks.loss import Loss


class Task(ABC):
    @property
    @abstractmethod
    def width(self) -> int:
        """How many outputs the model has."""

    @property
    @abstractmethod
    def tally_length(self) -> int: ...

    @abstractmethod
    def loss(self) -> Loss: ...

    @abstractmethod
    def tally_batch(self, outputs: Tensor, targets: Tensor) -> NDArray[np.int64]: ...

    @abstractmethod
    def scores(self, tally: NDArray[np.int64]) -> dict[str, Any]: ...

    @abstractmethod
    def short_tally(self, tally: NDArray[np.int64]) -> NDArray[np.int64]:
        """The main score's sum and the rows: all that may be summed while some sites are missing."""

    @abstractmethod
    def short_scores(self, tally: NDArray[np.int64]) -> dict[str, Any] | None:
        """None if no honest sites could have summed to this."""

    @abstractmethod
    def answers(self, outputs: Tensor) -> Tensor:
        """The model's outputs as `predict` gives them."""

    def tally(self, model: nn.Module, samples: Samples) -> NDArray[np.int64]:
        total = np.zeros(self.tally_length, dtype=np.int64)
        for indices, outputs in logits_in_batches(model, samples):
            total += self.tally_batch(outputs, samples.y[indices])
        return total

    def score(self, model: nn.Module, samples: Samples) -> dict[str, Any]:
        return self.scores(self.tally(model, samples))


def logits_in_batches(model: nn.Module, samples: Samples) -> Iterator[tuple[Tensor, Tensor]]:
    """Row indices [b] and their logits [b, C] (float64, CPU) in order, in eval mode, which is undone."""
    if not len(samples):
        return
    row = samples.take(torch.zeros(1, dtype=torch.long))
    size = max(1, min(4096 if row.ndim <= 2 else 256, 2**22 // max(1, row.numel())))
    batches = torch.arange(len(samples)).split(size)
    device, dtype = placement(model)
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        for indices, inputs in zip(batches, samples.batches(batches), strict=True):
            with torch.no_grad():
                logits = model(inputs.to(device, dtype))
            yield indices, logits.cpu().double()
    finally:
        for layer, training in modes:
            layer.training = training
