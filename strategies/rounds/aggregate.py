"""The one server step: checked updates in, a moved model out."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from unskew.base.rng import seed_for
from unskew.errors import BadMessage
from unskew.strategies.method import Method
from unskew.strategies.parts.optimizers import Extrapolation
from unskew.strategies.robust.defence import Defence
from unskew.strategies.robust.rules import Median
from unskew.strategies.rounds.uplink import (
    LARGEST,
    bounded,
)
from unskew.strategies.state import Cohort, Profile, State, Update

log = logging.getLogger(__name__)


class AttackHook(Protocol):
    """A simulation's hook: given a round's rows and a pure defence, it rewrites the attackers' in place."""

    def __call__(
        self,
        state: State,
        sites: Sequence[str],
        rows: torch.Tensor,
        defence: Callable[[torch.Tensor], torch.Tensor],
        stratum: str,
    ) -> None: ...


class Rejections(Protocol):
    @property
    def rejected_now(self) -> int: ...

    def reject(self, site: str, reason: str) -> None: ...


class Aggregator:
    """`momentum` is that of the sites' local steps."""

    def __init__(
        self, method: Method, seed: int, momentum: float = 0.0, attack: AttackHook | None = None
    ) -> None:
        assert method.is_loaded, "a stand-in would compute as its base class does"
        self.method, self.seed, self.attack = method, seed, attack
        self._momentum, self._is_mean = momentum, method.defence.is_mean
        self._wants_gradient = any(part.needs_gradient for part in method.corrections)
        self._wants_norms = isinstance(method.optimizer, Extrapolation)

    def effort(self, steps: int) -> float:
        return math.prod(part.effort(steps, self._momentum) for part in self.method.corrections)

    def factors(self, steps: int, lr: float) -> list[float]:
        """What to multiply a delta by, for each vector the server needs: the update, then any gradient."""
        return [1 / self.effort(steps), *([1 / (lr * steps)] if self._wants_gradient else [])]

    def combine(
        self, state: State, rejections: Rejections, updates: Iterable[Update], weights: Mapping[str, float]
    ) -> Cohort | None:
        """None if too few updates are usable. Only robust rules and simulated attacks build a matrix."""
        if self._is_mean and self.attack is None:
            return self._fold(state, updates, weights)
        return self._stack(state, rejections, updates, weights)

    def apply(
        self, state: State, cohort: Cohort, rate: float, members: Mapping[str, Profile], gap: float = 0.0
    ) -> dict[str, Any]:
        """Move the model and the method's memory. Returns notes for the metrics."""
        notes: dict[str, Any] = {}
        for correction in self.method.corrections:
            notes |= correction.advance(state, cohort, members, gap)
        state.tensors.update(cohort.staged)
        self.method.optimizer.step(state, cohort, rate)
        state.buffers.sub_(cohort.buffers)
        return notes

    def _fold(self, state: State, updates: Iterable[Update], weights: Mapping[str, float]) -> Cohort | None:
        cohort = Cohort([], torch.zeros_like(state.params), torch.zeros_like(state.buffers))
        cohort.gradient = torch.zeros_like(state.params) if self._wants_gradient else None
        sums = [vector for vector in (cohort.delta, cohort.gradient) if vector is not None]
        total = effort = 0.0
        for update in updates:
            weight = weights[update.site]
            for vector, factor in zip(sums, self.factors(update.steps, update.lr), strict=True):
                vector.add_(update.delta, alpha=weight * factor)
            cohort.buffers.add_(update.buffers, alpha=weight)
            total += weight
            effort += weight * self.effort(update.steps)
            if self._wants_norms:
                cohort.mean_square += weight * float(update.delta.dot(update.delta))
            self._enrol(state, cohort, update)
        if not cohort.sites:
            return None
        for vector in (*sums, cohort.buffers):
            vector /= total
        cohort.delta *= effort / total
        cohort.mean_square /= total
        return cohort

    def _stack(
        self, state: State, rejections: Rejections, updates: Iterable[Update], weights: Mapping[str, float]
    ) -> Cohort | None:
        rows, by_site = state.params.new_empty(len(weights), len(state.params)), {}
        for row, update in zip(rows, updates, strict=False):
            by_site[update.site] = replace(update, delta=row.copy_(update.delta))
        for _ in updates:  # lets the exchange finish; there is a row for every site that was asked
            pass
        sites, rows = self.screen(state, rejections, list(by_site), rows[: len(by_site)])
        kept = [by_site[site] for site in sites]
        if self._is_mean:
            return self._fold(state, kept, weights)
        if (defence := self.defence_for(len(sites), rejections.rejected_now)) is None:
            return None
        factors = torch.tensor([self.factors(update.steps, update.lr) for update in kept])
        delta, *gradient = (
            self.reduce(state, defence, sites, _scaled(rows, column), str(view))
            for view, column in enumerate(factors.T)
        )
        cohort = Cohort([], delta.div_(factors[:, 0].median()), median([update.buffers for update in kept]))
        cohort.gradient = gradient[0] if gradient else None
        if self._wants_norms:
            cohort.mean_square = float(rows.norm(dim=1).median()) ** 2
        for update in kept:
            self._enrol(state, cohort, update)
        return cohort

    def _enrol(self, state: State, cohort: Cohort, update: Update) -> None:
        cohort.sites.append(update.site)
        for correction in self.method.corrections:
            cohort.staged |= correction.stage(state, update)

    def screen(
        self, state: State, rejections: Rejections, sites: list[str], rows: torch.Tensor, stratum: str = "0"
    ) -> tuple[list[str], torch.Tensor]:
        """Let simulated attackers rewrite their rows, then refuse those that a reply check would have."""
        if self.attack is None or not sites:
            return sites, rows
        defence = self.strongest(len(sites))
        seed = self._seed(state, stratum)
        memory = defence.rule.recall(state, sites, stratum, self.method.tolerate, learns=False)
        self.attack(state, sites, rows, lambda trial: defence(trial, seed, None, memory), stratum)
        good = []
        for i, row in enumerate(rows):
            try:
                row.copy_(bounded(row, "delta"))  # no work when it is the row itself
                good.append(i)
            except BadMessage as error:
                rejections.reject(sites[i], str(error))
                row.zero_()
        return (sites, rows) if len(good) == len(sites) else ([sites[i] for i in good], rows[good])

    def defence_for(self, n: int, rejected: int) -> Defence | None:
        """The defence for n rows, with rejected sites counted among the liars; None if n is too few."""
        defence = replace(self.method.defence, f=max(0, self.method.tolerate - rejected))
        try:
            defence.check(n)
        except ValueError as error:
            if n:
                log.warning("Round skipped: %s", error)
            return None
        return defence

    def strongest(self, n: int) -> Defence:
        """The defence against as many of the tolerated liars as n rows allow."""
        for f in range(self.method.tolerate, -1, -1):
            defence = replace(self.method.defence, f=f)
            try:
                defence.check(n)
            except ValueError:
                continue
            return defence
        return Defence((), Median(), 0)

    def reduce(
        self,
        state: State,
        defence: Defence,
        sites: Sequence[str],
        rows: torch.Tensor,
        stratum: str = "0",
        weights: torch.Tensor | None = None,
        liars: int = 0,
    ) -> torch.Tensor:
        """`liars` says how many of the sites may lie, where that is more than the defence can outvote."""
        memory = defence.rule.recall(state, sites, stratum, max(liars, defence.f), learns=True)
        result = defence(rows, self._seed(state, stratum), weights, memory)
        defence.rule.remember(state, stratum, result)
        return result

    def _seed(self, state: State, stratum: str) -> int:
        return seed_for(self.seed, "defence", state.round, stratum)


def _scaled(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Each row times its factor. A liar's must stay finite, which every rule relies on."""
    return rows if bool((factors == 1).all()) else (rows * factors[:, None]).clamp_(-LARGEST, LARGEST)


def median(buffers: Sequence[torch.Tensor]) -> torch.Tensor:
    """How a robust run combines buffers: each value lies between honest ones, so variances stay positive."""
    return Defence((), Median(), 0)(torch.stack(list(buffers)), 0)
