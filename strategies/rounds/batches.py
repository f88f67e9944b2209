"""Steps on one batch that lies across several sites, with the result that one process would get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from unskew.protos.requests import (
    ANY_CLASS,
    CYCLE,
    Draw,
    GradientRequest,
    Trained,
    checked_served,
)
from unskew.strategies.rounds.base import Rounds, training_notes
from unskew.strategies.rounds.norms import ask_with_norms
from unskew.strategies.state import Cohort, Outcome, State, Update
from unskew.sums.federation import Federation


@dataclass
class BatchSum:
    """The gradient of a batch's summed loss, as far as it has come in."""

    gradient: torch.Tensor
    buffers: torch.Tensor  # weighted by samples
    samples: Counter[str] = field(default_factory=Counter)

    @classmethod
    def empty(cls, state: State) -> BatchSum:
        return cls(torch.zeros_like(state.params), torch.zeros_like(state.buffers))

    def add(self, update: Update) -> None:
        if update.samples:
            if update.delta.numel():  # a masked update is empty
                self.gradient += update.delta
            if update.buffers.numel():
                self.buffers.add_(update.buffers, alpha=update.samples)
            self.samples[update.site] += update.samples


class BatchRounds(Rounds):
    def add_gradients(
        self, state: State, federation: Federation, draws: Mapping[str, list[Draw]], total: BatchSum
    ) -> dict[str, list[int]]:
        """Ask for the draws' gradients. Returns how many samples of each draw the answering sites served."""
        common, served = self.broadcast(state), {}
        requests = {site: GradientRequest(**common, draws=own) for site, own in draws.items()}
        answers = federation.each(
            requests, lambda site, reply: self._read(state, site, reply, draws[site]), few=True
        )
        for site, (update, counts) in answers:
            served[site] = counts
            total.add(update)
        return served

    def _read(self, state: State, site: str, reply: Trained, draws: list[Draw]) -> tuple[Update, list[int]]:
        update, served = self.uplink.receive(state, site, reply), checked_served(reply.served, draws)
        update.samples = sum(served)
        return update, served

    def synced_gradients(
        self, state: State, federation: Federation, draws: Mapping[str, list[Draw]], total: BatchSum
    ) -> set[str]:
        """As `add_gradients`, with BatchNorm's sums taken over all the sites, forward and backward.

        Returns the sites that fell out. If there are any, `total` is of no use and the step must be redrawn.
        """
        common, together = self.broadcast(state), len(draws) > 1
        requests = {
            site: GradientRequest(**common, draws=own, lockstep=together) for site, own in draws.items()
        }
        answers = dict(
            ask_with_norms(federation, requests, lambda s, r: self._read(state, s, r, draws[s])[0], few=True)
        )
        if any(update is None for update in answers.values()):  # one that ended early is a stray too
            return {site for site in draws if answers.get(site, True) is not None}
        for update in filter(None, answers.values()):
            total.add(update)
        return draws.keys() - answers.keys()

    def summed(self, state: State, federation: Federation, total: BatchSum) -> BatchSum:
        """The batch's sum, once all its sites have answered."""
        return total

    def step(self, state: State, total: BatchSum, progress: float) -> Outcome:
        """Decay and clip the batch's mean gradient, as one process would, and move the model."""
        if not (count := total.samples.total()):
            return Outcome({})
        gradient = total.gradient.div_(count)
        notes = training_notes(rate := self.train.rate(progress), gradient_norm=gradient.norm())
        self.train.condition(gradient, state.params)
        cohort = Cohort(list(total.samples), gradient, total.buffers.div_(count))
        self.aggregator.apply(state, cohort, rate, self.members)
        return Outcome(dict(total.samples), notes)


class MinibatchRounds(BatchRounds):
    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        cursors, sites = state.values.setdefault("cursors", {}), federation.sites()
        total = BatchSum.empty(state)
        while sites:
            shares = self.shares(state, sites)
            draws = {site: [[ANY_CLASS, cursors.get(site, 0), n, CYCLE]] for site, n in shares.items()}
            if not self.plan.sync_batchnorm:
                self.add_gradients(state, federation, draws, total)
                break
            if not (lost := self.synced_gradients(state, federation, draws, total)):
                break
            sites = [site for site in sites if site not in lost]
        total = self.summed(state, federation, total)
        for site, count in total.samples.items():
            cursors[site] = cursors.get(site, 0) + count
        return self.step(state, total, progress)

    def shares(self, state: State, sites: list[str]) -> dict[str, int]:
        """Split the batch by systematic sampling, so that each row is equally likely to be in it."""
        batch, most = self.train.batch_size, self.train.sites_per_round or len(sites)
        if len(sites) == 1:
            return {sites[0]: batch}
        rng, slots = self.rng("batch", state.round), batch if most >= len(sites) else min(most, batch)
        order = rng.permutation(len(sites))
        edges = np.cumsum([self.members[sites[i]].size for i in order])
        picks = order[np.searchsorted(edges, (np.arange(slots) + rng.random()) * (edges[-1] / slots))]
        counts = np.bincount(picks, batch // slots + (np.arange(slots) < batch % slots), len(sites))
        return {sites[i]: int(counts[i]) for i in order[counts[order] > 0]}
