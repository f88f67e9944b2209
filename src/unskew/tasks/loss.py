"""The cross-entropy, as a site's objectives have reshaped it."""

from __future__ import annotations

from dataclasses import dataclass

from unskew.base.lazy import torch


@dataclass(frozen=True)
class Loss:
    """weight[y] * cross_entropy(scale * logits + shift, y). Each vector is [C], or None for no change."""

    scale: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    weight: torch.Tensor | None = None

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits if self.scale is None else logits * self.scale
        return logits if self.shift is None else logits + self.shift

    def value(self, logits: torch.Tensor, y: torch.Tensor, divisor: int) -> torch.Tensor:
        """The batch's sum over `divisor`. (torch's weighted mean divides by the sum of the weights.)"""
        return (
            torch.nn.functional.cross_entropy(self._adjusted(logits), y, self.weight, reduction="sum")
            / divisor
        )

    def slope(self, logits: torch.Tensor, y: torch.Tensor, divisor: int) -> torch.Tensor:
        """The derivative of `value` by the logits [n, C]."""
        slope = self._adjusted(logits).softmax(1).scatter_(1, y[:, None], -1.0, reduce="add")
        slope *= 1 / divisor if self.weight is None else (self.weight[y] / divisor)[:, None]
        return slope if self.scale is None else slope.mul_(self.scale)
