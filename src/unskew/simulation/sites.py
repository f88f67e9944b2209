"""Simulated sites: ordinary ones, and attackers with the one hook that lets them see the honest updates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from unskew.base.rng import stream
from unskew.client.site import Site
from unskew.data.raw import RawData
from unskew.errors import InputError
from unskew.protos.payload import Payload
from unskew.strategies.parts.loops import Strata
from unskew.strategies.robust.attacks import Attack
from unskew.strategies.rounds import replies
from unskew.strategies.rounds.exchange import Kind
from unskew.strategies.state import State


class SimulatedSite(Site):
    """Remembers its bad input, so that the simulation can show the whole message."""

    mistake: InputError | None = None

    def handle(self, kind: Kind, request: Payload) -> Payload:
        try:
            return super().handle(kind, request)
        except InputError as error:
            self.mistake = error
            raise


class Attacker(SimulatedSite):
    forges = True  # the hook will overwrite its updates
    claims: str | None = None  # the class that it says all its rows have

    def surveyed(self) -> RawData:
        rows = super().surveyed()
        return rows if self.claims is None else rows.with_labels([self.claims] * len(rows))

    def handle(self, kind: Kind, request: Payload) -> Payload:
        if kind is Kind.GRADIENT and self.forges:
            return self._blank(request)
        reply = super().handle(kind, request)
        if kind is Kind.BRIEF:
            self._lie(reply.values)
        return reply

    def _lie(self, profile: dict[str, object]) -> None:
        classes = self.briefing.schema.classes
        if self.forges and isinstance(self.briefing.plan.method.loop, Strata):
            profile["classes"] = list(range(len(classes)))
        if self.claims in classes:
            false = self.worker.profile([len(self.worker.samples) * (n == self.claims) for n in classes])
            profile.update({key: false[key] for key in ("counts", "score") if key in false})

    def _blank(self, request: Payload) -> Payload:
        """A well-formed reply that costs no training."""
        plan, draws = self.briefing.plan, request.values["draws"]
        shape = (
            [len(draws), plan.facts.n_params]
            if isinstance(plan.method.loop, Strata)
            else [plan.facts.n_params]
        )
        tensors = replies.pack(torch.zeros(shape), plan.train.compression, stream(0))
        values = {"round": request.values["round"], "served": [draw[2] for draw in draws]}
        return Payload(values, tensors | {"buffers": torch.zeros(plan.facts.n_buffers)})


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
