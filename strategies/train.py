"""The [train] section of a job."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from unskew.base.lazy import torch
from unskew.base.settings import Settings

WARM_UP = 0.05
ADAMW = {"lr": 0.003, "weight_decay": 0.01}  # a method's own defaults for these are SGD's


class Train(Settings):
    """How the sites train. A key that is left out takes the method's default, and failing that this one."""

    optimizer: Literal["sgd", "adamw"] = Field(
        "sgd",
        description="What takes the steps: at the sites in local epochs, where its averages restart each"
        " round, and at the server where sites send gradients. With adamw, lr defaults to 0.003 and"
        " weight_decay, which is then decoupled, to 0.01.",
    )
    lr: float = Field(0.05, gt=0, le=1e6, description="Learning rate at the start.")
    schedule: Literal["cosine", "constant", "linear"] = Field(
        "cosine", description="How the learning rate falls over the budget; linear first rises for 5% of it."
    )
    batch_size: int = Field(
        50, ge=1, le=10**7, description="Samples per step: at each site, or in all where sites share a batch."
    )
    micro_batch: int | None = Field(
        None, ge=1, description="The most rows of a gradient that a site holds at once. Default: all."
    )
    epochs: int = Field(1, ge=1, le=10**6, description="Local epochs, for methods that have them.")
    sites_per_round: int | None = Field(None, ge=1, description="Sites drawn for a round. Default: all.")
    momentum: float = Field(0.0, ge=0, lt=1, description="Momentum of local epochs; it restarts each round.")
    weight_decay: float = Field(0.0, ge=0, le=1e6, description="Adds this times the weights to a gradient.")
    clip: float = Field(10.0, ge=0, description="Longest gradient norm of a step; 0 is no limit.")
    mixed_precision: bool = Field(False, description="Compute in bfloat16 on sites that have a GPU.")
    compression: Literal["none", "bfloat16", "int8"] = Field(
        "none", description="Format of uploaded updates. With either, the model goes down in bfloat16."
    )

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude_none=True)

    def over(self, defaults: Mapping[str, Any]) -> Train:
        own = ADAMW if self.optimizer == "adamw" else {}
        return Train.model_validate({**defaults, **own, **self.given()})

    def rate(self, progress: float) -> float:
        """The learning rate after this share of the budget."""
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "linear":
            return self.lr * max(min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP)), 1e-3)
        # The floor keeps delta / lr, which some corrections use, above float32's rounding.
        return self.lr * max(0.5 * (1 + math.cos(math.pi * min(progress, 1.0))), 1e-3)

    def condition(self, gradient: torch.Tensor, params: torch.Tensor) -> float:
        """Add weight decay, then shorten the gradient to `clip`, in place. Returns by what factor."""
        if self.weight_decay and self.optimizer == "sgd":
            gradient.add_(params, alpha=self.weight_decay)
        if self.clip and (norm := float(gradient.dot(gradient)) ** 0.5) > self.clip:
            gradient *= self.clip / norm
            return float(self.clip / norm)
        return 1.0

    def steps(self, size: int) -> int:
        """The local steps of a site that trains on all its rows."""
        return self.epochs * math.ceil(size / self.batch_size)
