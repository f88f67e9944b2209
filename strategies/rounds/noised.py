"""DP-SGD's rounds. The server learns each step's noisy sum, and no site's size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from unskew.dp.charges import CHARGES
from unskew.dp.noise import step_value
from unskew.dp.steps import StepFormat
from unskew.secagg.handshake import masks_with
from unskew.strategies.rounds.base import training_notes
from unskew.strategies.rounds.downlink import ModelQuery
from unskew.strategies.rounds.summed import SummedRounds
from unskew.strategies.state import Cohort, Outcome, State
from unskew.sums.federation import BudgetSpent, Federation, Roster
from unskew.sums.query import Context, digest
from unskew.sums.share import Bounded

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

CHARGED = "steps charged"  # at the site that has answered most; a retry with another roster is one more


class ClippedStep(ModelQuery):
    """Of its fields only the round and the model count. The rest is the plan's."""

    kind, reveals = "train.clipped_step", f"with noise, {CHARGES['step'].what}"

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.job.guarantee is not None

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        yield cls.reveals
        if not run.masked:
            case = ", if the run cannot have masks" * run.may_mask
            yield f"each site's own part of that sum, with all of the noise{case}"

    @classmethod
    def has_charge(cls) -> bool:
        return True

    @classmethod
    def charge(cls) -> str:
        return "step"

    @property
    def purpose(self) -> str:
        return f"step/{self.round}"

    def layout(self, context: Context) -> StepFormat:
        plan = context.training.plan
        return StepFormat.of(plan.private_budget, plan.facts.n_params, plan.facts.rows, plan.facts.sites)

    def share(self, site: SiteData) -> Bounded:
        briefing = site.briefing
        params, budget = briefing.copy.rebuilt(self), briefing.plan.private_budget
        briefing.model.write_buffers(self.buffers)
        terms = f"{self.round} {budget} {self.layout(briefing)}".encode(), self.digest, self.buffers
        draw = partial(site.worker.clipped_sum, params, budget.rate)
        return Bounded("step", draw, lambda peers: digest([*terms, peers]))


class NoisedRounds(SummedRounds):
    replays_cost = True  # unless the model and the roster are just as before

    def done(self, state: State) -> int:
        return max(state.round, int(state.values.get(CHARGED, 0)))

    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        budget, facts = self.plan.private_budget, self.plan.facts

        def tailor(roster: Sequence[str]) -> dict[str, dict[str, Any]]:
            return {site: self._downlink.fields(state, site) for site in roster}

        try:
            over = Roster(self._enough(state, federation))
            total = federation.sum(ClippedStep(**self.in_round(state)), over, tailor)
        except BudgetSpent:
            state.values[CHARGED] = budget.steps
            return Outcome({}, {"note": "retries have used up the privacy budget"})
        self._downlink.confirmed(roster := list(total.sites))
        state.values[CHARGED] = max(state.values.get(CHARGED, 0), min(total.charged, budget.steps))
        sharers = budget.guarantee.sharers(masks_with(len(roster)) if self.plan.secure else 1)
        each = budget.rate * facts.rows / facts.sites  # the expected units, since the drawn ones are secret
        scale = step_value(budget.noise, sharers) * self.train.clip / (each * len(roster))
        gradient = torch.from_numpy(total.values).mul_(scale)
        notes = training_notes(self._rate(progress), gradient_norm=gradient.norm())
        gradient.add_(state.params, alpha=self.train.weight_decay)
        self._move(state, Cohort(roster, gradient, torch.zeros_like(state.buffers)), progress)
        return Outcome(dict.fromkeys(roster, max(1, round(each))), notes)

    def _held(self, sites: object) -> int:
        """Noise hides a row, so a step needs no least number of them."""
        return 2**62
