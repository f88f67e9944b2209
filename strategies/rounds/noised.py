"""DP-SGD's rounds. The server learns each step's noisy sum, and no site's size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property

import torch

from unskew.dp.budget import Budget
from unskew.dp.noise import step_value
from unskew.dp.steps import StepFormat
from unskew.errors import BadMessage
from unskew.protos.census_pb2 import Contribution
from unskew.protos.requests import Step, Trained, within
from unskew.secagg.fixed_point import Words
from unskew.secagg.handshake import masks_with, parse
from unskew.strategies.rounds.exchange import Exchange
from unskew.strategies.rounds.summed import SummedRounds
from unskew.strategies.state import Cohort, Outcome, State

CHARGED = "steps charged"  # at the site that has answered most; a retry with another roster is one more


class _AllSpent(Exception):
    pass


class NoisedRounds(SummedRounds):
    @property
    def _budget(self) -> Budget:
        assert self.plan.budget is not None
        return self.plan.budget

    @cached_property
    def _layout(self) -> StepFormat:
        return StepFormat.of(
            self._budget, self.plan.facts.n_params, self.plan.facts.rows, self.plan.facts.sites
        )

    def run(self, state: State, exchange: Exchange, progress: float) -> Outcome:
        budget, facts, sites = self._budget, self.plan.facts, self._enough(state, exchange)
        try:
            total, roster = (self._masked_total if self.uplink.hides else self._plain_total)(
                state, exchange, sites
            )
        except _AllSpent:
            return Outcome({}, {"note": "retries have used up the privacy budget"})
        if not roster:
            return Outcome({})
        sharers = budget.guarantee.sharers(masks_with(len(roster)) if self.uplink.hides else 1)
        each = budget.rate * facts.rows / facts.sites  # the expected units, since the drawn ones are secret
        scale = step_value(budget.noise, sharers) * self.train.clip / (each * len(roster))
        gradient = torch.from_numpy(self._layout.steps(total)).mul_(scale)
        gradient.add_(state.params, alpha=self.train.weight_decay)
        self._move(state, Cohort(roster, gradient, torch.zeros_like(state.buffers)), progress)
        return Outcome(dict.fromkeys(roster, max(1, round(each))))

    def _held(self, sites: object) -> int:
        """Noise hides a row, so a step needs no least number of them."""
        return 2**62

    def _masked_total(self, state: State, exchange: Exchange, sites: list[str]) -> tuple[Words, list[str]]:
        total, roster = exchange.masked_step(
            f"step/{state.round + 1}",
            sites,
            self._layout.form,
            lambda rosters: self._parts(state, exchange, rosters),
        )
        return total, list(roster)

    def _plain_total(self, state: State, exchange: Exchange, sites: list[str]) -> tuple[Words, list[str]]:
        total, roster = self._layout.form.zeros(), []
        for site, part in self._parts(state, exchange, dict.fromkeys(sites)):
            try:
                self._layout.form.add(total, parse(Contribution, part).masked)
                roster.append(site)
            except BadMessage as error:
                exchange.reject(site, str(error))
        return total, roster

    def _parts(
        self, state: State, exchange: Exchange, rosters: Mapping[str, bytes | None]
    ) -> Iterator[tuple[str, bytes]]:
        common = self.broadcast(state)
        common |= {"share": self._budget.rate, "position": 0.0, "rows": 1, "slices": 1}
        common |= {"units": [], "bits": 16}
        del common["params"]
        requests = {
            s: Step(**common, **self._downlink.fields(state, s), roster=r) for s, r in rosters.items()
        }

        def read(site: str, reply: Trained) -> bytes | None:
            charged = within(reply.steps or 0, "step count", 0, self._budget.steps)
            if reply.contribution is None and charged < self._budget.steps:
                raise BadMessage("it sent no part of the sum")
            state.values[CHARGED] = max(state.values.get(CHARGED, 0), charged)
            return reply.contribution

        for site, part in exchange.ask(requests, read, few=True):
            if part is None:
                raise _AllSpent
            self._downlink.confirmed(site, requests[site].digest)
            yield site, part
