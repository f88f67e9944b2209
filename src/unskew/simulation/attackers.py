"""Simulated attackers: ordinary sites, but for their claims and one hook that sees the honest updates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unskew.base.rng import stream
from unskew.client.site import Site
from unskew.data.raw import RawData
from unskew.protos import requests
from unskew.strategies.parts.loops import Strata
from unskew.strategies.robust.attacks import Attack
from unskew.strategies.rounds.uplink import (
    Upload,
)
from unskew.strategies.state import State
from unskew.sums.share import Answer, Influence


class Attacker(Site):
    forges = True  # the hook will overwrite its updates
    claims: str | None = None  # the class that it says all its rows have

    def surveyed(self) -> RawData:
        rows = super().surveyed()
        return rows if self.claims is None else rows.with_labels([self.claims] * len(rows))

    def brief(self, request: requests.Brief) -> requests.Claims:
        claims, classes = super().brief(request).model_dump(), self.briefing.schema.classes
        if self.forges and isinstance(self.briefing.plan.method.loop, Strata):
            claims["classes"] = list(range(len(classes)))
        if self.claims in classes:
            false = self.worker.profile([len(self.worker.samples) * (n == self.claims) for n in classes])
            claims |= {key: false[key] for key in ("counts", "score") if key in false}
        return requests.Claims(**claims)

    def respond(self, request: requests.Request[Any]) -> Answer:
        """Where it forges, a well-formed reply that costs no training."""
        if not (self.forges and isinstance(request, requests.GradientRequest)):
            return super().respond(request)
        rows = [len(request.draws)] * isinstance(self.briefing.plan.method.loop, Strata)
        blank = torch.zeros(*rows, len(request.params)), torch.zeros_like(request.buffers)
        served = [draw[2] for draw in request.draws]
        upload = Upload(self.name, request.round, *blank, influences=[Influence.of(np.zeros(0), 0.0)])
        return self.worker.uplink.send(upload, self.hold, served=served)


@dataclass(frozen=True)
class Forgery:
    attack: Attack
    attackers: frozenset[str]
    seed: int

    def __call__(
        self,
        state: State,
        sites: Sequence[str],
        rows: torch.Tensor,
        defence: Callable[[torch.Tensor], torch.Tensor],
        stratum: str,
    ) -> None:
        liars = [i for i, site in enumerate(sites) if site in self.attackers]
        honest = [i for i, site in enumerate(sites) if site not in self.attackers]
        if liars:
            memory = state.values.setdefault("attack", {}).setdefault(stratum, {})
            rng = stream(self.seed, "attack", state.round, stratum)
            places = torch.tensor(honest + liars).argsort()  # an attack tries its rows after the honest ones
            forged = self.attack.forge(
                rows[honest or liars],
                len(liars),
                lambda trial: defence(trial[places] if honest else trial[: len(rows)]),
                rng,
                state.round,
                memory,
            )
            for place, row in zip(liars, forged, strict=True):
                rows[place] = row
