"""Rounds of one gradient per site, each smoothed by that site's running mean (heavy-ball, WoLA)."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from unskew.protos.requests import ANY_CLASS, CYCLE, GradientRequest, Trained, checked_served
from unskew.strategies.parts import loops
from unskew.strategies.robust.rules import dissimilarity
from unskew.strategies.rounds.aggregate import median
from unskew.strategies.rounds.base import Rounds, training_notes
from unskew.strategies.state import Cohort, Outcome, State, Update
from unskew.sums.federation import Federation


class GradientRounds(Rounds):
    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        assert isinstance(self.method.loop, loops.Gradient)
        cursors, batch = state.values.setdefault("cursors", {}), self.train.batch_size
        common = self.broadcast(state)
        requests = {
            site: GradientRequest(**common, draws=[[ANY_CLASS, cursors.get(site, 0), batch, CYCLE]])
            for site in self.cohort(state, federation)
        }

        def read(site: str, reply: Trained) -> Update:
            update = self.uplink.receive(state, site, reply)
            (update.samples,) = checked_served(reply.served, requests[site].draws)
            return update

        updates = dict(federation.each(requests, read))
        cohort, notes = (
            self.combine(state, federation, updates, self.method.loop.momentum) if updates else (None, {})
        )
        if cohort is None:
            return Outcome({})
        notes |= training_notes(rate := self.train.rate(progress), gradient_norm=cohort.delta.norm())
        self.aggregator.apply(state, cohort, rate, self.members)
        for site in cohort.sites:
            cursors[site] = cursors.get(site, 0) + updates[site].samples
        return Outcome({site: updates[site].samples for site in cohort.sites}, notes)

    def combine(
        self, state: State, federation: Federation, updates: Mapping[str, Update], beta: float
    ) -> tuple[Cohort | None, dict[str, float]]:
        if self.aggregator.defence_for(len(updates), federation.rejected_now) is None:
            return None, {}
        rows = running_means(
            state, "momentum", {site: update.delta for site, update in updates.items()}, beta
        )
        sites, rows = self.aggregator.screen(state, federation, list(updates), rows)
        if (defence := self.aggregator.defence_for(len(sites), federation.rejected_now)) is None:
            return None, {}
        weights = torch.tensor(list(self.weights(sites).values()))
        buffers = [updates[site].buffers for site in sites]
        shift = weights @ torch.stack(buffers) if defence.is_mean else median(buffers)
        cohort = Cohort(sites, self.aggregator.reduce(state, defence, sites, rows, weights=weights), shift)
        return cohort, {"dissimilarity": dissimilarity(rows)}


def running_means(state: State, key: str, gradients: Mapping[str, torch.Tensor], beta: float) -> torch.Tensor:
    """Fold each site's gradient into its row of the matrix `key`. Returns those rows; uncopied, if all."""
    owners: list[str] = state.values.setdefault(key, [])
    place_of = {site: place for place, site in enumerate(owners)}
    if new := [site for site in gradients if site not in place_of]:
        fresh = state.params.new_zeros(len(new), len(state.params))
        state.tensors[key] = torch.cat([state.tensors[key], fresh]) if owners else fresh
        place_of |= {site: place for place, site in enumerate(new, len(owners))}
        owners += new
    matrix, places = state.tensors[key], [place_of[site] for site in gradients]
    for place, gradient in zip(places, gradients.values(), strict=True):
        matrix[place].lerp_(gradient, 1 - beta)
    return matrix if places == list(range(len(owners))) else matrix[places]
