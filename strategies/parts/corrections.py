"""Corrections: terms that keep local steps from drifting. Each has a server half and a site half."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from unskew.base.lazy import torch
from unskew.base.settings import Part, Slot
from unskew.errors import InputError
from unskew.strategies.state import Cohort, Profile, State, Update

MOST_COMBINATIONS = 100_000


@dataclass(frozen=True)
class Steer:
    """What the server sends a site for one correction: its local step follows gain * gradient + shift."""

    gain: float
    shift: torch.Tensor


@dataclass(frozen=True)
class SiteRound:
    """One site's part in a round."""

    site: str
    lr: float
    size: float  # its rows over a mean site's


class Correction(Part):
    exclusive: ClassVar[bool] = False  # it remembers updates, which another such correction would distort
    needs_gradient: ClassVar[bool] = False  # the cohort's delta / (lr * steps)
    needs_single_updates: ClassVar[bool] = False
    needs_loss: ClassVar[bool] = False  # each site's mean loss after training
    shares_norm: ClassVar[bool] = False  # the sites take their first step in lockstep
    bypasses_rule: ClassVar[bool] = False  # what a site sends reaches the model unscreened

    def check(self, state: State) -> None:
        """On the server: refuse a model that this part cannot work on."""

    def start(self, state: State, params: torch.Tensor) -> torch.Tensor:
        """On the server: where the sites start from, if not at the global model `params`."""
        return params

    def steer(self, state: State, turn: SiteRound) -> Steer | None:
        """On the server, before the round."""
        return None

    def direction(
        self, grad: torch.Tensor, params: torch.Tensor, start: torch.Tensor, steer: Steer | None
    ) -> None:
        """At the site: turn the gradient, in place, into the direction of a local step."""
        if steer is not None:
            torch.add(steer.shift, grad, alpha=steer.gain, out=grad)

    def effort(self, steps: int, momentum: float) -> float:
        """Updates are divided by this before they are combined, and the result is multiplied by its mean."""
        return 1.0

    def stage(self, state: State, update: Update) -> dict[str, torch.Tensor]:
        """The site's memory after this update. It is stored only if the round goes through."""
        return {}

    def advance(
        self, state: State, cohort: Cohort, members: Mapping[str, Profile], gap: float
    ) -> dict[str, Any]:
        """On the server, before its step, for which it may change `cohort`. Returns notes for the metrics.

        `gap` is the pooled imbalance.
        """
        return {}


def amplification(
    part: Correction, grad: torch.Tensor, params: torch.Tensor, start: torch.Tensor, steer: Steer | None
) -> float:
    """By how much a part magnifies what comes from the site's rows, at the least 1. It is found by trial."""
    with_rows, without = grad.clone(), torch.zeros_like(grad)
    part.direction(with_rows, params, start, steer)
    part.direction(without, start, start, steer)
    return max(1.0, float((with_rows - without).norm()) / max(float(grad.norm()), 1e-12))


class Proximal(Correction):
    """Pulls the local model towards the global one (FedProx, Li et al. 2020)."""

    name: str = "proximal"
    mu: float = Field(0.01, ge=0, le=1e6, description="The strength of the pull.")

    def direction(
        self, grad: torch.Tensor, params: torch.Tensor, start: torch.Tensor, steer: Steer | None
    ) -> None:
        grad.add_(params - start, alpha=self.mu)


class Normalised(Correction):
    """Keeps sites that take more steps from counting for more (FedNova, Wang et al. 2020)."""

    name: str = "normalised"

    def effort(self, steps: int, momentum: float) -> float:
        return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


class Controls(Correction):
    """Cancels each site's drift with control variates (SCAFFOLD, Karimireddy et al. 2020).

    The server keeps the sites' controls and sends each c - c_k, so uploads are no larger than FedAvg's.
    """

    name: str = "controls"
    exclusive = needs_gradient = needs_single_updates = True

    def steer(self, state: State, turn: SiteRound) -> Steer:
        return Steer(1.0, self._shift(state, turn.site))

    def _shift(self, state: State, site: str) -> torch.Tensor:
        shared, own = state.vector("control"), state.tensors.get(f"control/{site}")
        return shared if own is None else shared - own

    def stage(self, state: State, update: Update) -> dict[str, torch.Tensor]:
        gradient = update.delta / (update.lr * update.steps)
        return {f"control/{update.site}": gradient.sub_(self._shift(state, update.site))}

    def advance(
        self, state: State, cohort: Cohort, members: Mapping[str, Profile], gap: float
    ) -> dict[str, Any]:
        assert cohort.gradient is not None
        state.vector("control").lerp_(cohort.gradient, len(cohort.sites) / len(members))
        return {}


class SharedMomentum(Correction):
    """Mixes the last round's global direction into every local step (FedCM, Xu et al. 2021)."""

    name: str = "shared-momentum"
    alpha: float = Field(
        0.1, gt=0, le=1, description="The fresh gradient's share of a step; 1 is no momentum."
    )
    adaptive: bool = Field(
        False, description="Raise alpha with the imbalance and the last cohort's rarity scores (FedWCM)."
    )
    exclusive = needs_gradient = True

    def steer(self, state: State, turn: SiteRound) -> Steer:
        return Steer(state.values.get("alpha", self.alpha), state.vector("shared-momentum"))

    def advance(
        self, state: State, cohort: Cohort, members: Mapping[str, Profile], gap: float
    ) -> dict[str, Any]:
        assert cohort.gradient is not None
        used, alpha = state.values.get("alpha", self.alpha), self.alpha
        if self.adaptive:
            overall = sum(profile.score for profile in members.values()) / len(members)
            drawn = sum(members[site].score for site in cohort.sites) / len(cohort.sites)
            rho = drawn / overall if overall > 0 else 1.0
            alpha = min(alpha + (1 - alpha) * (1 - math.exp(-gap)) * rho, 1.0)
        state.values["alpha"] = alpha
        state.tensors["shared-momentum"] = cohort.gradient * (1 - alpha)
        return {"alpha": used}


class Dynamic(Correction):
    """Pulls each site towards a point that cancels its past drift (FedDyn, Acar et al. 2021).

    The global model is the mean of the sites' models. They start beyond it, by the mean of all past drifts.
    """

    name: str = "dynamic"
    alpha: float = Field(0.01, gt=0, le=1e6, description="The strength of the pull at a site of mean size.")
    exclusive = needs_single_updates = bypasses_rule = True

    def start(self, state: State, params: torch.Tensor) -> torch.Tensor:
        return params - state.vector("drift")

    def steer(self, state: State, turn: SiteRound) -> Steer:
        own = state.tensors.get(f"drift/{turn.site}")
        pull = min(self.alpha / turn.size, 1 / turn.lr)  # a tiny site would overshoot
        return Steer(pull, torch.zeros_like(state.params) if own is None else own)

    def direction(
        self, grad: torch.Tensor, params: torch.Tensor, start: torch.Tensor, steer: Steer | None
    ) -> None:
        assert steer is not None
        grad.add_((params - start).sub_(steer.shift), alpha=steer.gain)

    def stage(self, state: State, update: Update) -> dict[str, torch.Tensor]:
        key = f"drift/{update.site}"
        return {key: update.delta + state.tensors.get(key, 0.0)}

    def advance(
        self, state: State, cohort: Cohort, members: Mapping[str, Profile], gap: float
    ) -> dict[str, Any]:
        mean, drifts = state.vector("drift"), _by_site(state, cohort, "drift")
        cohort.delta = cohort.delta + mean
        mean.zero_()
        for drift in drifts.values():
            mean.add_(drift, alpha=1 / max(len(members), len(drifts)))
        return {}


class CrossLayer(Correction):
    """Bends the updates of deep layers towards those of shallower ones (InCo, Chan et al. 2024)."""

    name: str = "cross-layer"
    bound: float = Field(0.1, gt=0, description="The most that a rewritten weight moves in a round.")

    def check(self, state: State) -> None:
        from unskew.strategies.parts.cross_layer import pairs  # it needs torch

        if not any(pairs(_layers(state))):
            raise InputError(
                "The cross-layer correction pairs the layers of a ResNet or a vision transformer, and this"
                ' model has no such pair that trains; set model.name = "resnet18", or use fedavg.'
            )

    def advance(
        self, state: State, cohort: Cohort, members: Mapping[str, Profile], gap: float
    ) -> dict[str, Any]:
        from unskew.strategies.parts.cross_layer import rewrite

        rewrite(cohort.delta, _layers(state), self.bound)
        return {}


class CrossRound(Correction):
    """Averages a recent model of every site, picked so that they agree (FedCDA, Wang et al. 2024)."""

    name: str = "cross-round"
    keep: int = Field(3, ge=1, le=100, description="Models that the server keeps for each site.")
    group: int = Field(5, ge=1, le=100, description="Sites whose picks are searched together.")
    smoothness: float = Field(1.0, ge=0, description="How much the picks' spread counts beside their loss.")
    warmup: NonNegativeInt | Literal["quarter"] = Field(
        "quarter", description="Rounds of plain averaging first: a number, or a quarter of the budget."
    )
    exclusive = needs_single_updates = needs_loss = bypasses_rule = True

    @model_validator(mode="after")
    def _searchable(self) -> Self:
        if self.keep**self.group > MOST_COMBINATIONS:
            raise ValueError(f"keep ** group is more than {MOST_COMBINATIONS:,} combinations; lower either.")
        return self

    def stage(self, state: State, update: Update) -> dict[str, torch.Tensor]:
        fresh = {
            f"kept params/{update.site}": state.params - update.delta,
            f"kept buffers/{update.site}": state.buffers - update.buffers,
            f"kept losses/{update.site}": torch.tensor(update.loss, dtype=torch.float64),
        }
        return {
            key: torch.stack([new, *state.tensors.get(key, [])][: self.keep]) for key, new in fresh.items()
        }

    def advance(
        self, state: State, cohort: Cohort, members: Mapping[str, Profile], gap: float
    ) -> dict[str, Any]:
        from unskew.strategies.parts.cross_round import search  # it needs torch

        picks, progress = state.values.get("picks", {}), state.values.get("progress", 0.0)
        if progress < 0.25 if self.warmup == "quarter" else state.round < self.warmup:
            state.values["picks"] = picks | dict.fromkeys(cohort.sites, 0)
            return {}
        params, buffers, losses = (
            _by_site(state, cohort, f"kept {kind}") for kind in ("params", "buffers", "losses")
        )
        absent = {site: picks[site] for site in sorted(picks.keys() - set(cohort.sites))}
        groups = (cohort.sites[i : i + self.group] for i in range(0, len(cohort.sites), self.group))
        state.values["picks"] = picks = search(params, losses, absent, groups, self.smoothness)
        cohort.delta = state.params - sum(own[picks[site]] for site, own in params.items()) / len(picks)
        cohort.buffers = state.buffers - sum(own[picks[site]] for site, own in buffers.items()) / len(picks)
        return {"older_picks": sum(picks[site] > 0 for site in cohort.sites)}

    def discloses(self) -> tuple[str, ...]:
        return ("each site's mean loss after training, in every round",)


class SharedNorm(Correction):
    """Takes BatchNorm's statistics over all the sites in a round's first step (FedTAN, Wang et al. 2023)."""

    name: str = "shared-norm"
    shares_norm = needs_single_updates = bypasses_rule = True

    def discloses(self) -> tuple[str, ...]:
        return (
            "with BatchNorm, each site's mean, variance and two sums of gradients for every channel, once a"
            " round",
        )


def _layers(state: State) -> dict[str, tuple[int, ...]]:
    return dict(zip(state.names, state.shapes, strict=True))


def _by_site(state: State, cohort: Cohort, kind: str) -> dict[str, torch.Tensor]:
    """The sites' memories of one kind, with this round's; in name order, so that a resumed run adds alike."""
    known, prefix = state.tensors | cohort.staged, f"{kind}/"
    return {key.removeprefix(prefix): known[key] for key in sorted(known) if key.startswith(prefix)}


CORRECTIONS = Slot[Correction](
    "correction", Proximal, Normalised, Controls, SharedMomentum, Dynamic, CrossLayer, CrossRound, SharedNorm
)
