"""What every kind of round has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from unskew.base.rng import stream
from unskew.protos.payload import Payload
from unskew.strategies.plan import Plan
from unskew.strategies.robust.defence import Defence
from unskew.strategies.robust.rules import GeometricMedian
from unskew.strategies.rounds import replies
from unskew.strategies.rounds.aggregate import Aggregator, AttackHook
from unskew.strategies.rounds.exchange import Exchange
from unskew.strategies.state import Outcome, Profile, State, Update
from unskew.strategies.train import Train

ANY_CLASS = -1
CYCLE = -1

# [class, start, count, lap]: a stretch of one site's shuffled rows of a class. Each lap is a fresh shuffle,
# and a stretch ends with its lap; with CYCLE, `start` counts on through the laps.
Draw = list[int]


class Rounds(ABC):
    """A round is a function of the state: it asks the sites, and changes it only once they have answered."""

    unused: ClassVar[tuple[str, ...]] = ("epochs", "momentum")  # [train] keys that mean nothing in this loop

    def __init__(self, plan: Plan, members: Mapping[str, Profile], attack: AttackHook | None = None) -> None:
        """`members` is live: sites that join later appear in it."""
        self.plan, self.method, self.train, self.members = plan, plan.method, plan.train, members
        self.aggregator = Aggregator(plan.method, plan.seed, plan.train.momentum, attack)

    @abstractmethod
    def run(self, state: State, exchange: Exchange, progress: float) -> Outcome:
        """One round, `progress` of the way through the budget."""

    def warnings(self, classes: Sequence[str]) -> list[str]:
        """What the operator should hear before training starts."""
        loop = self.method.loop
        return [
            f"train.{key} has no effect on {self.method.name}, whose loop is {loop.name}."
            for key in self.unused
            if getattr(self.train, key) != getattr(Train(), key) and not loop.is_reference
        ]

    def rng(self, purpose: str, *keys: int | str) -> np.random.Generator:
        return stream(self.plan.seed, purpose, *keys)

    def cohort(self, state: State, exchange: Exchange) -> list[str]:
        sites, wanted = exchange.sites(), self.train.sites_per_round
        if wanted is None or wanted >= len(sites):
            return sites
        return [
            sites[i]
            for i in sorted(self.rng("cohort", state.round).choice(len(sites), wanted, replace=False))
        ]

    def weights(self, sites: list[str]) -> dict[str, float]:
        return self.method.weighting.weights({site: self.members[site] for site in sites}, self.plan.facts)

    def broadcast(self, state: State, **values: Any) -> Payload:
        """The part of a training request that is the same for every site."""
        values |= {"round": state.round + 1, "progress": state.values.get("progress", 0.0)}
        if "counts" in self.method.objective_needs():
            values["prior"] = self.prior(state)
        return Payload(values, {"params": self.narrowed(state.params), "buffers": state.buffers})

    def narrowed(self, vector: torch.Tensor) -> torch.Tensor:
        return vector if self.train.compression == "none" else vector.bfloat16()

    def prior(self, state: State) -> list[float]:
        """The class shares that objectives go by: the census's, or the geometric median of the sites' own."""
        if "counts" not in self.method.objective_needs():
            return self.plan.facts.prior
        if "prior" not in state.values:
            counts = torch.tensor([profile.counts for profile in self.members.values()], dtype=torch.float32)
            centre = Defence((), GeometricMedian(), 0)(counts / counts.sum(1, keepdim=True), 0)
            state.values["prior"] = (centre / centre.sum()).tolist()
        return list(state.values["prior"])

    def read_update(self, state: State, site: str, reply: Payload, rows: int | None = None) -> Update:
        """Check a reply's vectors against the model. `rows` is how many deltas it holds, if not just one."""
        replies.whole(reply.values.get("round"), "round", state.round + 1, state.round + 1)
        if self.plan.secure:  # the vectors follow under masks
            return Update(site, state.params[:0], state.buffers[:0])
        shape = [len(state.params)] if rows is None else [rows, len(state.params)]
        delta = replies.unpack(reply, shape, self.train.compression)
        return Update(site, delta, replies.tensor(reply, "buffers", state.buffers.shape))

    def masked_mean(
        self, state: State, exchange: Exchange, weights: Mapping[str, float], vectors: int = 1
    ) -> tuple[list[str], list[torch.Tensor]]:
        """Under secure aggregation: who is in the mean, and its parameter-sized vectors, then its buffers."""
        sizes = [*[len(state.params)] * vectors, len(state.buffers)]
        mean, roster = exchange.private_mean(update_purpose(state.round + 1), weights, sum(sizes))
        return list(roster), list(torch.from_numpy(mean).float().split(sizes))


def update_purpose(server_round: int) -> str:
    return f"update/{server_round}"


def addressed(common: Payload, **values: Any) -> Payload:
    """One site's request: the common part, with its own assignment."""
    return Payload(common.values | values, dict(common.tensors))
