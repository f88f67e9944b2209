"""Rounds of local epochs: side by side (FedAvg and its kin), or one site after another (SFL)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from unskew.errors import BadMessage
from unskew.protos.requests import EpochsRequest, Trained, within
from unskew.strategies.parts.corrections import SiteRound
from unskew.strategies.parts.curricula import EasyFirst
from unskew.strategies.parts.optimizers import Adam
from unskew.strategies.parts.weightings import ByRarity
from unskew.strategies.rounds.base import Rounds, training_notes
from unskew.strategies.rounds.norms import ask_with_norms
from unskew.strategies.rounds.uplink import checked
from unskew.strategies.state import Cohort, Outcome, State, Update
from unskew.sums.federation import Federation


class ParallelRounds(Rounds):
    unused = ()
    few = False  # whether a round asks only some of the sites that count towards its quorum

    def warnings(self, classes: Sequence[str]) -> list[str]:
        curriculum = self.method.curriculum
        if isinstance(curriculum, EasyFirst) and curriculum.schedule != "filter" and self.train.epochs == 1:
            return [
                "With train.epochs = 1 the only epoch is the last, so the curriculum has no room to work."
            ]
        if self.method.name == "auto" and type(self.method.optimizer) is Adam:
            return [
                "method.optimizer = adam is FedAdam: the sites train with SGD, and the server scales their"
                ' changes. To train with Adam, set train.optimizer = "adamw" in its place.'
            ]
        return []

    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        return self.train_sites(state, federation, progress, self.cohort(state, federation))

    def train_sites(self, state: State, federation: Federation, progress: float, sites: list[str]) -> Outcome:
        weights, losses = self.weights(sites), state.values.get("warm-up losses", [])
        warm = self.method.curriculum.warming_up(state.round, progress, losses)
        heard: dict[str, Update] = {}
        memories: dict[str, Tensor] = {}
        requests = self._requests(state, sites, self.train.rate(progress), warm)

        def updates() -> Iterator[Update]:
            for site, (update, memory) in self._ask(state, federation, requests, weights):
                if memory is not None:
                    memories[site] = memory
                heard[site] = replace(update, delta=state.params[:0], buffers=state.buffers[:0])
                yield update

        if (cohort := self.combine(state, federation, updates(), weights)) is None:
            return Outcome({})
        cohort.staged |= {f"memory/{site}": memories[site] for site in cohort.sites if site in memories}
        counted, rarity = [heard[site] for site in cohort.sites], self.method.weighting
        gap = rarity.gap(self.plan.facts) if isinstance(rarity, ByRarity) else 0.0
        notes = training_notes(self.train.rate(progress), update_norm=cohort.delta.norm())
        notes |= self.aggregator.apply(state, cohort, 1.0, self.members, gap)
        if warm and self.method.curriculum.watches_loss:
            typical = sorted(update.loss for update in counted)[len(counted) // 2]
            state.values["warm-up losses"] = [*losses, typical]
        return Outcome(
            {update.site: update.samples for update in counted}, notes | self._notes(counted, weights)
        )

    def _requests(self, state: State, sites: list[str], lr: float, warm: bool) -> dict[str, EpochsRequest]:
        facts, start, requests = self.plan.facts, state.params, {}
        for part in self.method.corrections:
            part.check(state)
            start = part.start(state, start)
        common: dict[str, Any] = self.broadcast(state) | {"params": self.narrowed(start), "warm": warm}
        for site in sites:
            factor = self.method.weighting.rate_factor(self.members[site], facts, self.train)
            turn = SiteRound(site, lr * factor, self.members[site].size * facts.sites / facts.rows)
            steers = {
                part.name: (steer.gain, self.narrowed(steer.shift))
                for part in self.method.corrections
                if (steer := part.steer(state, turn))
            }
            memory = state.tensors.get(f"memory/{site}")
            requests[site] = EpochsRequest(**common, lr=turn.lr, steers=steers, memory=memory)
        return requests

    def _ask(
        self,
        state: State,
        federation: Federation,
        requests: Mapping[str, EpochsRequest],
        weights: Mapping[str, float],
    ) -> Iterable[tuple[str, tuple[Update, Tensor | None]]]:
        def read(site: str, reply: Trained) -> tuple[Update, Tensor | None]:
            return self._update(state, site, reply, requests[site].lr), self._memory(reply)

        while self.plan.sync_batchnorm and len(requests) > 1:
            together = {site: own.model_copy(update={"lockstep": True}) for site, own in requests.items()}
            factors = self._norm_factors({site: weights[site] for site in requests})
            answers = dict(ask_with_norms(federation, together, read, few=self.few, factors=factors))
            if not (waiting := [site for site, answer in answers.items() if answer is None]):
                return [(site, answer) for site, answer in answers.items() if answer]
            requests = {site: requests[site] for site in waiting}
        return federation.each(requests, read, few=self.few)

    def _norm_factors(self, weights: Mapping[str, float]) -> dict[str, float]:
        """Factors on the sites' BatchNorm sums, so that a site counts by its weight and not by its batch."""
        batches = {site: min(self.train.batch_size, self.members[site].size) for site in weights}
        scale = sum(batches.values()) / sum(weights.values())
        return {site: weight * scale / batches[site] for site, weight in weights.items()}

    def _update(self, state: State, site: str, reply: Trained, lr: float) -> Update:
        update, size = self.uplink.receive(state, site, reply), self.members[site].size
        update.steps = within(reply.steps, "step count", 1, self.train.steps(size))
        update.samples = within(reply.samples, "sample count", 1, size * self.train.epochs)
        if reply.loss is None and any(part.needs_loss for part in self.method.corrections):
            raise BadMessage("its loss is not finite")
        update.loss, update.lr = reply.loss or 0.0, lr
        return update

    def _memory(self, reply: Trained) -> Tensor | None:
        if (whole := self.method.replacement) and whole.memory_rows:
            return checked(reply.memory, "memory", (whole.memory_rows, self.plan.facts.n_classes)).clone()
        return None

    def combine(
        self, state: State, federation: Federation, updates: Iterable[Update], weights: Mapping[str, float]
    ) -> Cohort | None:
        return self.aggregator.combine(state, federation, updates, weights)

    def _notes(self, counted: list[Update], weights: Mapping[str, float]) -> dict[str, Any]:
        notes: dict[str, Any] = {}
        if isinstance(self.method.weighting, ByRarity):
            total = sum(weights[update.site] for update in counted)
            notes["weights"] = {update.site: round(weights[update.site] / total, 4) for update in counted}
        if isinstance(self.method.curriculum, EasyFirst):
            held = self.train.epochs * sum(self.members[update.site].size for update in counted)
            notes["sample_share"] = sum(update.samples for update in counted) / held
        return notes


class RelayRounds(ParallelRounds):
    """A hop is a round with one site. A lap visits a cohort in a fresh order."""

    few = True

    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        present = set(federation.sites())
        route = [site for site in state.values.get("route", []) if site in present]
        if not route:
            route = self.rng("route", state.round).permutation(self.cohort(state, federation)).tolist()
        outcome = self.train_sites(state, federation, progress, route[:1])
        state.values["route"] = route[1:]
        return outcome
