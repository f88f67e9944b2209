"""Losses that are sums over rows, and the cross-entropy as a site's objectives have reshaped it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from unskew.base.lazy import torch


class RowLoss(ABC):
    """A loss of a model's outputs [n, width] against the targets `y` [n, ...]."""

    def outputs(self, model: torch.nn.Module, x: Any, y: torch.Tensor) -> torch.Tensor:
        """What the other methods take. Only the job's own step does more than call the model."""
        outputs: torch.Tensor = model(x)
        return outputs

    def lengths(self, outputs: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
        """For each row, what the length of its gradient is about in proportion to."""
        lengths: torch.Tensor = slope.reshape(len(slope), -1).norm(dim=1)
        return lengths

    @property
    def hides_lengths(self) -> bool:
        """Whether `lengths` may be far off: a bounded loss is flattest where it is highest."""
        return False

    @abstractmethod
    def rows(self, outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Each row's loss [n]."""

    def value(self, outputs: torch.Tensor, y: torch.Tensor, divisor: int) -> torch.Tensor:
        """The batch's sum over `divisor`."""
        return self.rows(outputs, y).sum() / divisor

    def slope(self, outputs: torch.Tensor, y: torch.Tensor, divisor: int) -> torch.Tensor:
        """The derivative of `value` by the outputs."""
        with torch.enable_grad():
            leaf = outputs.detach().requires_grad_()
            return torch.autograd.grad(self.value(leaf, y, divisor), leaf)[0]

    def shown(self, outputs: torch.Tensor, losses: torch.Tensor) -> torch.Tensor:
        """The `rows`' losses, in the unit of the task's score."""
        return losses

    def curvature(self, outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """The second derivative of each row's loss by each of its outputs, or a positive stand-in."""
        return torch.ones_like(outputs)

    def longest_slope(self, width: int, reach: float) -> float | None:
        """Of one row, if that is known. An error that has no bound counts up to `reach` deviations."""
        return None


@dataclass(frozen=True)
class Noted:
    """The same loss for a gradient, which also adds each batch's rows' to `losses`."""

    loss: RowLoss
    losses: list[torch.Tensor]

    def outputs(self, model: torch.nn.Module, x: Any, y: torch.Tensor) -> torch.Tensor:
        return self.loss.outputs(model, x, y)

    def lengths(self, outputs: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
        return self.loss.lengths(outputs, slope)

    def value(self, outputs: torch.Tensor, y: torch.Tensor, divisor: int) -> torch.Tensor:
        rows = self._rows(outputs, y)
        is_plain = type(self.loss).value is RowLoss.value
        return rows.sum() / divisor if is_plain else self.loss.value(outputs, y, divisor)

    def slope(self, outputs: torch.Tensor, y: torch.Tensor, divisor: int) -> torch.Tensor:
        self._rows(outputs, y)
        return self.loss.slope(outputs, y, divisor)

    def _rows(self, outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        rows = self.loss.rows(outputs, y)
        self.losses.append(self.loss.shown(outputs.detach(), rows.detach()))
        return rows


def lengths_by_loss(outputs: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    """Where the first output is the loss itself, its slope is the same for all rows, and tells nothing."""
    return slope[:, 0].abs() * (outputs[:, 0].abs() + 1e-6).sqrt()


class Bend(Protocol):
    """A function of each row's loss [n]. The cross-entropy is -log of the label's probability."""

    def bend(self, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The new losses, and their derivatives by the old."""


@dataclass(frozen=True)
class Loss(RowLoss):
    """weight[y] * bends(cross_entropy(scale * logits + shift, y)). A vector is [C], or None for no change."""

    scale: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    weight: torch.Tensor | None = None
    bends: tuple[Bend, ...] = ()  # the first is applied first

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits if self.scale is None else logits * self.scale
        return logits if self.shift is None else logits + self.shift

    def _bent(self, adjusted: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's loss before its weight, and the derivative of that by its cross-entropy."""
        losses = torch.nn.functional.cross_entropy(adjusted, y, reduction="none")
        factor = torch.ones_like(losses)
        for part in self.bends:
            losses, derivative = part.bend(losses)
            factor = factor * derivative
        return losses, factor

    def rows(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        losses = self._bent(self._adjusted(logits), y)[0]
        return losses if self.weight is None else losses * self.weight[y]

    def curvature(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """That of the cross-entropy before any bend."""
        shares = self._adjusted(logits).softmax(1)
        curvature = shares * (1 - shares) * (1 if self.scale is None else self.scale**2)
        return curvature if self.weight is None else curvature * self.weight[y][:, None]

    def longest_slope(self, width: int, reach: float) -> float:
        return math.sqrt(2)

    def value(self, logits: torch.Tensor, y: torch.Tensor, divisor: int) -> torch.Tensor:
        """The batch's sum over `divisor`. (torch's weighted mean divides by the sum of the weights.)"""
        if self.bends:
            return super().value(logits, y, divisor)
        adjusted = self._adjusted(logits)
        return torch.nn.functional.cross_entropy(adjusted, y, self.weight, reduction="sum") / divisor

    def slope(self, logits: torch.Tensor, y: torch.Tensor, divisor: int) -> torch.Tensor:
        """The derivative of `value` by the logits [n, C]."""
        adjusted = self._adjusted(logits)
        slope = adjusted.softmax(1).scatter_(1, y[:, None], -1.0, reduce="add")
        slope *= 1 / divisor if self.weight is None else (self.weight[y] / divisor)[:, None]
        if self.bends:
            slope *= self._bent(adjusted, y)[1][:, None]
        return slope if self.scale is None else slope.mul_(self.scale)
