"""Stratify (arXiv 2504.13462): train in the order of a schedule of labels, wherever they are held."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from unskew.protos.requests import Draw, Reserve, Sequence, checked_served
from unskew.strategies.parts.label_schedule import Pools, frequencies, longest_runs
from unskew.strategies.parts.loops import Stratified, StratifiedRelay
from unskew.strategies.rounds.batches import BatchRounds, BatchSum
from unskew.strategies.state import Cohort, Outcome, State, Update
from unskew.sums.federation import Federation

Draws = dict[str, list[Draw]]


class StratifyRounds(BatchRounds):
    """Batch mode: a round is one optimiser step on the next `batch_size` entries of the schedule."""

    unused: ClassVar[tuple[str, ...]] = ("epochs", "momentum", "sites_per_round")
    _holders: tuple[frozenset[str], dict[int, list[str]]] = (frozenset(), {})  # for these members

    @property
    def loop(self) -> Stratified:
        assert isinstance(self.method.loop, Stratified)
        return self.method.loop

    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        epoch, schedule = self.remaining(state)
        wanted = Counter(schedule[: self.train.batch_size].tolist())
        pools, total = self.gather(state, federation, epoch, wanted)
        rest = schedule[self.train.batch_size :]
        if total.samples.total() < wanted.total():
            rest = _without_used_up(rest, pools, wanted)
        self.commit(state, pools, epoch, rest)
        outcome = self.step(state, total, progress)
        if (dropped := len(schedule) - len(rest) - total.samples.total()) > 0:
            outcome.notes["dropped"] = dropped
        return outcome

    def gather(
        self, state: State, federation: Federation, epoch: int, wanted: Counter[int]
    ) -> tuple[Pools, BatchSum]:
        """The gradient of a batch with these labels, and the pools as it leaves them."""
        present = set(federation.sites())
        while True:
            pools, total = self.pools(state, epoch), BatchSum.empty(state)
            if not self.plan.sync_batchnorm:
                compute = partial(self.add_gradients, state, federation, total=total)
                self._fill(state, pools, wanted, present, compute)
                return pools, total
            draws = self.reserved(state, federation, pools, wanted, present)
            if not draws or not (lost := self.synced_gradients(state, federation, draws, total)):
                return pools, total
            present -= lost

    def reserved(
        self, state: State, federation: Federation, pools: Pools, wanted: Counter[int], present: set[str]
    ) -> Draws:
        """The whole batch before any computation, as BatchNorm and masks need, since they span it."""
        return self._fill(state, pools, wanted, present, partial(self._reserve, federation))

    def _fill(
        self,
        state: State,
        pools: Pools,
        wanted: Counter[int],
        present: set[str],
        serve: Callable[[Draws], Mapping[str, list[int]]],
    ) -> Draws:
        """Draw a site for each entry, and again for those left unserved, until entries or pools run out."""
        rng, kept = self.rng("selection", state.round), Draws()
        while draws := self._assign(pools, wanted, present, rng):
            served, wanted = serve(draws), Counter()
            present -= draws.keys() - served.keys()
            for site, own in draws.items():
                for i, draw in enumerate(own):
                    count = served[site][i] if site in served else 0
                    wanted[draw[0]] += (
                        pools.settle(site, draw, count) if site in served else pools.give_back(site, draw)
                    )
                    if count:
                        kept.setdefault(site, []).append([*draw[:2], count, draw[3]])
        return kept

    def _assign(
        self, pools: Pools, wanted: Counter[int], present: set[str], rng: np.random.Generator
    ) -> Draws:
        draws = Draws()
        for label, count in sorted((+wanted).items()):
            if pool := pools.pool(label, present):
                for site, share in pools.choose(label, pool, count, self.members, rng).items():
                    draws.setdefault(site, []).append(pools.take(site, label, share))
        return draws

    def _reserve(self, federation: Federation, draws: Draws) -> dict[str, list[int]]:
        requests = {site: Reserve(draws=own) for site, own in draws.items()}
        return dict(
            federation.each(requests, lambda s, reply: checked_served(reply.served, draws[s]), few=True)
        )

    def remaining(self, state: State) -> tuple[int, torch.Tensor]:
        """The epoch, and what is left of its schedule; a fresh one when the last is used up."""
        epoch, schedule = state.values.get("epoch", 0), state.tensors.get("schedule")
        if schedule is not None and (len(schedule) or state.values.get("tasks")):
            return epoch, schedule
        listed = frequencies(self.loop, self.plan.facts.counts or ())
        labels = np.repeat(np.arange(len(listed), dtype=np.int32), listed)
        return epoch + 1, torch.from_numpy(self.rng("schedule", epoch).permutation(labels))

    def pools(self, state: State, epoch: int) -> Pools:
        if self.members.keys() != self._holders[0]:
            self._holders = frozenset(self.members), {}
            for site in sorted(self.members):
                for label in self.members[site].classes:
                    self._holders[1].setdefault(label, []).append(site)
        return Pools(self.loop, state.values.get("pools", {}), self._holders[1], epoch)

    def commit(self, state: State, pools: Pools, epoch: int, schedule: torch.Tensor) -> None:
        state.values.setdefault("pools", {}).update(pools.changed)
        state.values["epoch"], state.tensors["schedule"] = epoch, schedule


class StratifyRelayRounds(StratifyRounds):
    """Single-sample mode: a round is one hand-over, in which a site takes a step per entry of its task."""

    unused = ("epochs", "sites_per_round")

    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        epoch, schedule = self.remaining(state)
        pools, rng = self.pools(state, epoch), self.rng("selection", state.round)
        tasks, outcome = state.values.get("tasks"), Outcome({})
        if not tasks:
            tasks, schedule, dropped = self._plan_chunk(schedule, pools, set(federation.sites()), rng)
            outcome.notes = {"dropped": dropped} if dropped else {}
        if tasks:
            site, labels = tasks[0]
            update, unserved = self._hand_over(
                state, federation, pools, site, labels, self.train.rate(progress)
            )
            if unserved:
                places = rng.integers(len(schedule) + 1, size=len(unserved))
                schedule = torch.from_numpy(np.insert(schedule.numpy(), places, unserved))
            if update and update.samples:
                self.aggregator.apply(state, Cohort([site], update.delta, update.buffers), 1.0, self.members)
                outcome.samples[site] = update.samples
        state.values["tasks"] = tasks[1:]
        self.commit(state, pools, epoch, schedule)
        return outcome

    def _plan_chunk(
        self, schedule: torch.Tensor, pools: Pools, present: set[str], rng: np.random.Generator
    ) -> tuple[list[Any], torch.Tensor, int]:
        assert isinstance(self.loop, StratifiedRelay)
        chunk, candidates = schedule[: self.loop.chunk].tolist(), {}
        for label in sorted(set(chunk)):
            if pool := pools.pool(label, present):
                candidates[label] = list(pools.choose(label, pool, len(pool), self.members, rng))
        servable = [label for label in chunk if label in candidates]
        rest = _without_used_up(schedule[len(chunk) :], pools, set(chunk) - candidates.keys())
        return longest_runs(servable, candidates, rng), rest, len(schedule) - len(rest) - len(servable)

    def _hand_over(
        self, state: State, federation: Federation, pools: Pools, site: str, labels: list[int], lr: float
    ) -> tuple[Update | None, list[int]]:
        """The site's change to the model, and the labels that go back into the schedule."""
        if site not in federation.sites():
            return None, labels
        draws = [pools.take(site, label, 1) for label in labels]
        request = {site: Sequence(**self.broadcast(state), draws=draws, lr=lr)}
        answers = dict(federation.each(request, lambda s, r: self._read(state, s, r, draws), few=True))
        # A site that fails leaves the pools too, or the same entries would come back to it for ever.
        update, served = answers.get(site, (None, [0] * len(draws)))
        unserved = [draw[0] for draw, n in zip(draws, served, strict=True) if pools.settle(site, draw, n)]
        return update, unserved if update or self.loop.when_spent == "leave" else []


def _without_used_up(schedule: torch.Tensor, pools: Pools, labels: Iterable[int]) -> torch.Tensor:
    """The census may count rows that never train, whose entries would end an epoch with empty rounds."""
    gone = [label for label in labels if pools.used_up(label)]
    return schedule[~torch.isin(schedule, schedule.new_tensor(gone))] if gone else schedule
