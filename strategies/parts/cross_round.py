"""FedCDA's search: one of each site's recent models, so that the picks fit well and lie close together."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Settled:
    """Sums over the picks that are made, in float64. Their spread needs nothing else."""

    models: Tensor
    squares: float = 0.0
    losses: float = 0.0
    count: int = 0

    def add(self, model: Tensor, loss: Tensor) -> None:
        model = model.double()
        self.models += model
        self.squares += float(model.dot(model))
        self.losses += float(loss)
        self.count += 1


def search(
    models: Mapping[str, Tensor],
    losses: Mapping[str, Tensor],
    absent: Mapping[str, int],
    groups: Iterable[Sequence[str]],
    smoothness: float,
) -> dict[str, int]:
    """Every site's pick: a row of its models [k, d] and losses [k], newest first. `absent` keep theirs."""
    settled = _Settled(torch.zeros_like(next(iter(models.values()))[0], dtype=torch.float64))
    picks = dict(absent)
    for site, pick in absent.items():
        settled.add(models[site][pick], losses[site][pick])
    for group in groups:
        choices, costs = _costs(settled, [models[s] for s in group], [losses[s] for s in group], smoothness)
        for site, pick in zip(group, choices[int(costs.argmin())], strict=True):
            picks[site] = pick
            settled.add(models[site][pick], losses[site][pick])
    return picks


def _costs(
    settled: _Settled, models: list[Tensor], losses: list[Tensor], smoothness: float
) -> tuple[list[tuple[int, ...]], Tensor]:
    """Each combination's mean loss plus its spread, from one matrix of inner products."""
    choices = list(itertools.product(*(range(len(own)) for own in models)))
    firsts = torch.tensor([0, *itertools.accumulate(len(own) for own in models[:-1])])
    rows, count = torch.cat(models).double(), settled.count + len(models)
    taken = rows.new_zeros(len(choices), len(rows)).scatter_(1, torch.tensor(choices) + firsts, 1.0)
    inner, before = rows @ rows.T, settled.models
    square_of_sum = before.dot(before) + 2 * taken @ (rows @ before) + (taken @ inner * taken).sum(1)
    spread = (settled.squares + taken @ inner.diagonal()) / count - square_of_sum / count**2
    return choices, (settled.losses + taken @ torch.cat(losses).double()) / count + smoothness / 2 * spread
