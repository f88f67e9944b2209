"""Gradients and updates as they leave the sites, and what the server and a site can make of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from unskew.tasks.loss import RowLoss


@dataclass(frozen=True)
class Term:
    """Some of the population's `rows`, each of whose gradients counts by its weight."""

    rows: Tensor
    weights: Tensor
    loss: RowLoss


@dataclass(frozen=True)
class Observation:
    """The `terms`' gradients at `model` add up to `vector`, but for noise.

    Local steps are taken for one step from halfway along them (Zhu et al. 2023).
    """

    round: int
    model: Tensor
    vector: Tensor
    terms: tuple[Term, ...]

    @cached_property
    def rows(self) -> Tensor:
        return torch.cat([term.rows for term in self.terms])

    @cached_property
    def weights(self) -> Tensor:
        return torch.cat([term.weights for term in self.terms])

    def slope(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The derivative of the weighted loss by the outputs of `rows`; itself differentiable."""
        with torch.enable_grad():
            outputs = outputs if (traced := outputs.requires_grad) else outputs.detach().requires_grad_()
            pieces = zip(self.terms, outputs.split([len(term.rows) for term in self.terms]), strict=True)
            losses = torch.cat([term.loss.rows(own, labels[term.rows]) for term, own in pieces])
            return torch.autograd.grad(losses.float() @ self.weights, outputs, create_graph=traced)[0]

    def only(self, kept: Tensor) -> Observation:
        """With the same vector, and only those of the population's rows that are `kept`."""
        terms = (Term(t.rows[kept[t.rows]], t.weights[kept[t.rows]], t.loss) for t in self.terms)
        return Observation(self.round, self.model, self.vector, tuple(t for t in terms if len(t.rows)))


@dataclass(frozen=True)
class SentVector:
    """One site's vector, past its guards. It is seen only in the sum of all that have its `mask`."""

    site: str
    part: Observation
    mask: Hashable
    step: Hashable  # the same for all the vectors that make one move of the model
    share: float = 1.0  # of the site in a mean of local models


def at_server(sent: Iterable[SentVector]) -> list[Observation]:
    """The sums where there are masks, and else each site's own vector."""
    return _sums(sent, lambda one: one.mask)


def at_site(sent: Iterable[SentVector], site: str) -> list[Observation]:
    """Each step's total less the site's own part. The model's moves, which it sees, show no more."""
    return _sums((one for one in sent if one.site != site), lambda one: one.step)


def by_step(sent: Iterable[SentVector]) -> list[Observation]:
    return _sums(sent, lambda one: one.step)


def _sums(sent: Iterable[SentVector], key: Callable[[SentVector], Hashable]) -> list[Observation]:
    groups = defaultdict(list)
    for one in sent:
        groups[key(one)].append(one)
    return [total for group in groups.values() if (total := _sum(group)).terms]


def _sum(group: Sequence[SentVector]) -> Observation:
    first = group[0].part
    if len(group) == 1:
        return first
    model, shares = first.model, torch.tensor([one.share for one in group])
    if any(one.part.model is not model for one in group):
        model = shares / shares.sum() @ torch.stack([one.part.model for one in group])
    vector = torch.stack([one.part.vector for one in group]).sum(0)
    return Observation(first.round, model, vector, tuple(term for one in group for term in one.part.terms))
