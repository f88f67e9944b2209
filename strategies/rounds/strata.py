"""Strata: robust aggregation among the holders of each class.

Holders of one class agree closely however skewed the sites are, so a liar has little room among them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from unskew.base.text import listed
from unskew.protos.requests import CYCLE, Draw, GradientRequest, Trained, checked_served
from unskew.strategies.parts.loops import Strata
from unskew.strategies.rounds.aggregate import median
from unskew.strategies.rounds.base import Rounds, training_notes
from unskew.strategies.rounds.gradients import running_means
from unskew.strategies.state import Cohort, Outcome, State, Update
from unskew.sums.federation import Federation


class StrataRounds(Rounds):
    @property
    def loop(self) -> Strata:
        assert isinstance(self.method.loop, Strata)
        return self.method.loop

    def _holders(self, sites: list[str]) -> dict[int, list[str]]:
        holders: dict[int, list[str]] = {}
        for site in sites:
            for label in self.members[site].classes:
                holders.setdefault(label, []).append(site)
        return dict(sorted(holders.items()))

    def weak_classes(self) -> dict[int, int]:
        """The classes with too few holders to outvote the tolerated liars, and how many they have."""
        counts = {label: len(sites) for label, sites in self._holders(list(self.members)).items()}
        return {
            label: n for label, n in counts.items() if self.aggregator.strongest(n).f < self.method.tolerate
        }

    def warnings(self, classes: Sequence[str]) -> list[str]:
        if not (weak := self.weak_classes()):
            return super().warnings(classes)
        names = listed(f"{classes[label]} ({count})" for label, count in weak.items())
        return [
            *super().warnings(classes),
            f"Too few sites hold these classes to outvote {self.method.tolerate} liars: {names}. Each is"
            " defended against as many as its holders allow, so more liars than that can steer the model.",
        ]

    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        cursors = state.values.setdefault("cursors", {})
        chosen, draws = self._choose(state, federation), dict[str, list[Draw]]()
        for label, sites in chosen.items():
            for site in sites:
                start = cursors.get(f"{label}/{site}", 0)
                draws.setdefault(site, []).append([label, start, self.train.batch_size, CYCLE])

        def read(site: str, reply: Trained) -> tuple[Update, list[int]]:
            served = checked_served(reply.served, draws[site])
            return self.uplink.receive(state, site, reply, len(served)), served

        common = self.broadcast(state)
        requests = {site: GradientRequest(**common, draws=own) for site, own in draws.items()}
        answers = dict(federation.each(requests, read))
        gradients: dict[int, dict[str, torch.Tensor]] = {label: {} for label in chosen}
        for site, (update, served) in answers.items():
            for draw, row, count in zip(draws[site], update.delta, served, strict=True):
                gradients[draw[0]][site] = row
                cursors[f"{draw[0]}/{site}"] = draw[1] + count
        counted = {
            site for label in chosen for site in self._refresh(state, federation, label, gradients[label])
        }
        if not counted:
            return Outcome({})
        sites = [site for site in answers if site in counted]
        buffers = median([answers[site][0].buffers for site in sites])
        gradient, rate = self._mixed(state), self.train.rate(progress)
        notes = training_notes(rate, gradient_norm=gradient.norm())
        self.aggregator.apply(state, Cohort(sites, gradient, buffers), rate, {})
        return Outcome({site: sum(answers[site][1]) for site in sites}, notes)

    def _choose(self, state: State, federation: Federation) -> dict[int, list[str]]:
        """The classes that have waited longest, among those that this round's sites can defend."""
        holders = self._holders(self.cohort(state, federation))
        refreshed, weak = state.values.get("refreshed", {}), self.weak_classes()
        fit = [
            label
            for label, sites in holders.items()
            if label in weak or self.aggregator.strongest(len(sites)).f == self.method.tolerate
        ]
        order = self.rng("strata", state.round).permutation(fit).tolist()
        order.sort(key=lambda label: refreshed.get(str(label), -1))
        return {label: holders[label] for label in sorted(order[: self.loop.classes_per_round])}

    def _refresh(
        self, state: State, federation: Federation, label: int, gradients: Mapping[str, torch.Tensor]
    ) -> list[str]:
        """Update one class's aggregate from its holders' gradients. Returns the sites that counted."""
        if not gradients:
            return []
        refreshed, key = state.values.setdefault("refreshed", {}), str(label)
        beta = self.loop.momentum ** (state.round - refreshed.get(key, state.round - 1))
        rows = running_means(state, f"momentum/{key}", gradients, beta)
        sites, rows = self.aggregator.screen(state, federation, list(gradients), rows, key)
        if not sites:
            return []
        liars = max(0, self.method.tolerate - federation.rejected_now)
        defence = self.aggregator.strongest(len(sites))
        if defence.f < liars and label not in self.weak_classes():
            return []  # holders have dropped out; the class keeps its last aggregate
        defence = replace(defence, f=min(defence.f, liars))
        state.tensors[f"stratum/{key}"] = self.aggregator.reduce(
            state, defence, sites, rows, key, liars=liars
        )
        refreshed[key] = state.round
        return sites

    def _mixed(self, state: State) -> torch.Tensor:
        labels = sorted(int(key) for key in state.values["refreshed"])
        prior = self.plan.facts.prior
        shares = [prior[label] if self.loop.target == "global" else 1.0 for label in labels]
        mixed = torch.zeros_like(state.params)
        for label, share in zip(labels, shares, strict=True):
            mixed.add_(state.tensors[f"stratum/{label}"], alpha=share / (sum(shares) or 1))
        return mixed
