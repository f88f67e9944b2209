"""Local optimisers: how a site's gradient moves its own copy of the weights."""

from __future__ import annotations

from collections.abc import Callable

from unskew.base.lazy import torch
from unskew.strategies.train import Train

BETAS, _EPS = (0.9, 0.999), 1e-8  # torch's


def adam_direction(
    gradient: torch.Tensor, mean: torch.Tensor, square: torch.Tensor, count: int, betas: tuple[float, float]
) -> torch.Tensor:
    """Adam's `count`th step at a rate of 1 (Kingma and Ba 2015). The two averages are updated in place."""
    mean.lerp_(gradient, 1 - betas[0])
    square.mul_(betas[1]).addcmul_(gradient, gradient, value=1 - betas[1])
    spread = square.div(1 - betas[1] ** count).sqrt_().add_(_EPS).mul_(1 - betas[0] ** count)
    return torch.div(mean, spread, out=spread)


def stepper(train: Train, params: torch.Tensor) -> Callable[[torch.Tensor, float], None]:
    """A function of a gradient and a rate that moves `params` in place."""
    return _AdamW(train, params) if train.optimizer == "adamw" else _Sgd(train, params)


class _Sgd:
    def __init__(self, train: Train, params: torch.Tensor) -> None:
        self._params, self._momentum = params, train.momentum
        self._velocity = torch.zeros_like(params) if train.momentum else None

    def __call__(self, gradient: torch.Tensor, lr: float) -> None:
        if self._velocity is not None:
            gradient = torch.add(gradient, self._velocity, alpha=self._momentum, out=self._velocity)
        self._params.sub_(gradient, alpha=lr)


class _AdamW:
    def __init__(self, train: Train, params: torch.Tensor) -> None:
        self._params, self._decay, self._count = params, train.weight_decay, 0
        self._mean, self._square = torch.zeros_like(params), torch.zeros_like(params)

    def __call__(self, gradient: torch.Tensor, lr: float) -> None:
        self._count += 1
        direction = adam_direction(gradient, self._mean, self._square, self._count, BETAS)
        self._params.mul_(1 - lr * self._decay).sub_(direction, alpha=lr)
