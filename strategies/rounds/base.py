"""What every kind of round has in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from unskew.base.rng import stream
from unskew.data.schema import Schema
from unskew.strategies.plan import Plan
from unskew.strategies.robust.defence import Defence
from unskew.strategies.robust.rules import GeometricMedian
from unskew.strategies.rounds.aggregate import Aggregator, AttackHook
from unskew.strategies.rounds.uplink import uplink_for
from unskew.strategies.state import Outcome, Profile, State
from unskew.strategies.train import Train
from unskew.sums.federation import Federation


def training_notes(rate: float, **figures: torch.Tensor) -> dict[str, Any]:
    """For the metrics. The `figures` follow from what the server has opened, so they tell it nothing new."""
    found = {key: float(figure) for key, figure in figures.items()} | {"learning_rate": rate}
    return {key: float(f"{value:.5g}") for key, value in found.items() if math.isfinite(value)}


class Rounds(ABC):
    """A round is a function of the state: it asks the sites, and changes it only once they have answered."""

    unused: ClassVar[tuple[str, ...]] = ("epochs", "momentum")  # [train] keys that mean nothing in this loop
    replays_cost: ClassVar[bool] = False  # whether sites are charged again for a round that is run again

    def __init__(
        self,
        plan: Plan,
        members: Mapping[str, Profile],
        attack: AttackHook | None = None,
        schema: Schema | None = None,
    ) -> None:
        """`members` is live: sites that join later appear in it."""
        self.plan, self.method, self.train, self.members = plan, plan.method, plan.train, members
        self.schema = schema
        self.aggregator = Aggregator(plan.method, plan.seed, plan.train.momentum, attack)
        self.uplink, self._robust_prior = uplink_for(plan), "counts" in plan.method.objective_needs()

    @abstractmethod
    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        """One round, `progress` of the way through the budget."""

    def warnings(self, classes: Sequence[str]) -> list[str]:
        """What the operator should hear before training starts."""
        loop = self.method.loop
        return [
            f"train.{key} has no effect on {self.method.name}, whose loop is {loop.name}."
            for key in self.unused
            if getattr(self.train, key) != getattr(Train(), key) and not loop.is_reference
        ]

    def done(self, state: State) -> int:
        """How many of the budget's rounds are spent."""
        return state.round

    def most_reply_bytes(self) -> int:
        return self.plan.most_reply_bytes()

    def rng(self, purpose: str, *keys: int | str) -> np.random.Generator:
        return stream(self.plan.seed, purpose, *keys)

    def cohort(self, state: State, federation: Federation) -> list[str]:
        sites, wanted = federation.sites(), self.train.sites_per_round
        if wanted is None or wanted >= len(sites):
            return sites
        return [
            sites[i]
            for i in sorted(self.rng("cohort", state.round).choice(len(sites), wanted, replace=False))
        ]

    def weights(self, sites: list[str]) -> dict[str, float]:
        return self.method.weighting.weights({site: self.members[site] for site in sites}, self.plan.facts)

    def in_round(self, state: State) -> dict[str, Any]:
        """The fields that all requests and queries of a round have."""
        return {
            "round": state.round + 1,
            "progress": state.values.get("progress", 0.0),
            "prior": self.prior(state) if self._robust_prior else None,
            "buffers": state.buffers,
        }

    def broadcast(self, state: State) -> dict[str, Any]:
        """The same, with the whole model."""
        return self.in_round(state) | {"params": self.narrowed(state.params)}

    def narrowed(self, vector: torch.Tensor) -> torch.Tensor:
        return vector if self.train.compression == "none" else vector.bfloat16()

    def prior(self, state: State) -> list[float]:
        """The class shares that objectives go by: the census's, or the geometric median of the sites' own."""
        if not self._robust_prior:
            return self.plan.facts.prior
        if "prior" not in state.values:
            counts = torch.tensor([profile.counts for profile in self.members.values()], dtype=torch.float32)
            centre = Defence((), GeometricMedian(), 0)(counts / counts.sum(1, keepdim=True), 0)
            state.values["prior"] = (centre / centre.sum()).tolist()
        return list(state.values["prior"])
