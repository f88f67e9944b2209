"""The search for rows that explain what was seen, and are likely in themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from unskew.audit.fitting.prior import Prior

RATE = 0.25
PRIOR = 2.0  # its weight. More than 1, since guesses also fit the noise
MOMENTUM = MEMORY = 0.9
_REFRESH = (0.0, 0.15, 0.5)  # when the clues weigh their numbers anew


class Clue(Protocol):
    @property
    def rows(self) -> Tensor:
        """The rows that it tells of, each once."""

    def refresh(self, guesses: Tensor, doubt: Tensor) -> None:
        """`doubt` is a draw of how far each guess may be off."""

    def misfit(self, guesses: Tensor, progress: float) -> Tensor:
        """The negative log-likelihood of these guesses for `rows`."""


def fitted(clues: Sequence[Clue], prior: Prior, steps: int, generator: torch.Generator) -> Tensor:
    """A guess for each row that a clue tells of. Each step takes one clue."""
    count, reach, precision = len(prior.centres), prior.power(0.25), prior.power(-1)
    guesses = prior.centres + 0.3 * prior.noise(count, generator)
    told = torch.bincount(torch.cat([clue.rows for clue in clues]), minlength=count)
    walk, refreshes = _Walk(guesses), {int(share * steps) for share in _REFRESH}
    for step, pick in enumerate(torch.randint(len(clues), (steps,), generator=generator).tolist()):
        for clue in clues if step in refreshes else ():
            clue.refresh(guesses, prior.noise(count, generator) * (0.3 if step else 1))
        rows, progress = clues[pick].rows, step / steps
        own = guesses[rows].requires_grad_()
        slope = torch.autograd.grad(clues[pick].misfit(own, progress), own)[0].nan_to_num(0, 0, 0)
        slope = slope * told[rows, None] + PRIOR * (own.detach() - prior.centres[rows]) @ precision
        move = walk.direction(rows, slope @ reach) @ reach * RATE * min(1, 2 * (1 - progress) + 0.02)
        guesses[rows] = prior.confined(own.detach() - move, 0.05 * max(0, progress - 0.3))
    return prior.confined(guesses[told > 0], 1.0)


class _Walk:
    """Adam with one scale for each row, whose steps are clipped: late rounds' slopes have long tails."""

    def __init__(self, guesses: Tensor) -> None:
        self._velocity = torch.zeros_like(guesses)
        self._square = torch.zeros(len(guesses), 1, dtype=torch.float64)

    def direction(self, rows: Tensor, slope: Tensor) -> Tensor:
        square = slope.double().square().mean(1, keepdim=True)
        self._square[rows] = usual = self._square[rows].lerp(square, 1 - MEMORY)
        unit = (slope / (torch.maximum(usual, square).sqrt() + 1e-30)).float()
        self._velocity[rows] = velocity = self._velocity[rows].lerp(unit, 1 - MOMENTUM)
        return velocity
