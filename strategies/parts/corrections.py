"""Corrections: terms that keep local steps from drifting. Each has a server half and a site half."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from unskew.base.lazy import torch
from unskew.base.settings import Part, Slot
from unskew.strategies.state import Cohort, Profile, State, Update


@dataclass(frozen=True)
class Steer:
    """What the server sends a site for one correction: its local step follows gain * gradient + shift."""

    gain: float
    shift: torch.Tensor


class Correction(Part):
    needs_gradient: ClassVar[bool] = False  # the cohort's delta / (lr * steps), which assumes plain SGD
    needs_single_updates: ClassVar[bool] = False

    def steer(self, state: State, site: str) -> Steer | None:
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
        """On the server, after the round. `gap` is the pooled imbalance. Returns notes for the metrics."""
        return {}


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
    needs_gradient = True
    needs_single_updates = True

    def steer(self, state: State, site: str) -> Steer:
        shared, own = state.vector("control"), state.tensors.get(f"control/{site}")
        return Steer(1.0, shared if own is None else shared - own)

    def stage(self, state: State, update: Update) -> dict[str, torch.Tensor]:
        gradient = update.delta / (update.lr * update.steps)
        return {f"control/{update.site}": gradient.sub_(self.steer(state, update.site).shift)}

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
    needs_gradient = True

    def steer(self, state: State, site: str) -> Steer:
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


CORRECTIONS = Slot[Correction]("correction", Proximal, Normalised, Controls, SharedMomentum)
