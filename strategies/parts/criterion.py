"""Criteria: losses that take the cross-entropy's place for one round of local epochs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from unskew.data.samples import Batch, Samples
from unskew.errors import InputError
from unskew.models.build import last_linear
from unskew.models.flat import BatchLoss, FlatModel

Backprop = Callable[[Batch, Tensor, BatchLoss, int], None]  # from inputs, labels, a loss and its divisor


@dataclass(frozen=True)
class Visit:
    """A site at the start of a round. The model holds the weights that it has received."""

    model: FlatModel
    samples: Samples
    counts: Tensor  # [C]
    rng: np.random.Generator
    memory: Tensor | None  # what the criterion left in this site's last round


class Criterion(ABC):
    """It is defined by its slope, since not every one is the derivative of a loss."""

    memory: Tensor | None = None  # for the server to keep until the site's next round

    def outputs(self, model: nn.Module, x: Batch, y: Tensor) -> Tensor:
        logits: Tensor = model(x)
        return logits

    def lengths(self, outputs: Tensor, slope: Tensor) -> Tensor:
        lengths: Tensor = slope.norm(dim=1)
        return lengths

    @abstractmethod
    def slope(self, logits: Tensor, y: Tensor, divisor: int) -> Tensor:
        """What to backpropagate from the logits [n, C]. Called once for each batch."""

    def value(self, logits: Tensor, y: Tensor, divisor: int) -> Tensor:
        """A number with that slope, for autograd."""
        return (logits * self.slope(logits.detach(), y, divisor)).sum()

    def around(self, backprop: Backprop, params: Tensor, grad: Tensor) -> Backprop:
        """`backprop` fills `grad` at `params`. A criterion that needs more than the logits wraps it."""
        return backprop


def head_of(module: nn.Module, n_classes: int, objective: str) -> nn.Linear:
    head = last_linear(module)
    if head is None or head.out_features != n_classes:
        raise needs_head(objective)
    return head


def needs_head(objective: str) -> InputError:
    message = f"the {objective} objective needs a model that ends in a linear layer; use another objective"
    return InputError(f"{message}.", public=message)
