"""What a run really sends: `method.max_bytes` as a limit on it, and a forecast from its first rounds."""

from __future__ import annotations

from dataclasses import dataclass, field

from unskew.base.wording import counted, size
from unskew.errors import InputError
from unskew.server.run.accounts import Accounts
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.downlink import KEPT
from unskew.sums.query import TrainingContext
from unskew.tasks.study import study_length

LAST_MODELS = 4  # times that a site is sent the final model: to score, calibrate, report on and keep it
FRAMING = 30_000  # bytes a site, for the rosters, the calibration's trials and the findings
DEAREST = 16  # bytes a weight and site, of a round that sends the model whole and has words of 64 bits


@dataclass(frozen=True)
class Allowance:
    """Training has the bytes from `start` to `end`. The census comes before, and the ending after."""

    start: int
    end: float

    @classmethod
    def of(cls, context: TrainingContext, start: int) -> Allowance:
        plan, facts = context.plan, context.plan.facts
        if (limit := plan.method.max_bytes) is None:
            return cls(start, float("inf"))
        values = facts.n_params + facts.n_buffers
        tallies = 8 * 3 * study_length(context.schema) * context.job.holds_back
        refit = plan.most_reply_bytes() * plan.method.refit
        kept = facts.sites * ((4 * LAST_MODELS + 2 * DEAREST) * values + tallies + FRAMING + refit)
        if start + kept >= limit:
            problem = (
                f"method.max_bytes is {size(limit)}, and the census, the model and its scores take"
                f" {size(start + kept)} before any training"
            )
            raise InputError(f"{problem}. Raise it, or choose a smaller model.", public=problem)
        return cls(start, limit - kept)

    def used(self, sent: int) -> float:
        return (sent - self.start) / (self.end - self.start)


def announcement(total: float, rounds: int) -> str:
    return (
        f"Training sends about {size(total)} in {counted(rounds, 'round')}; `method.max_bytes` sets a limit."
    )


@dataclass
class Traffic:
    """Of the census, any frozen weights, the rounds, the scoring, and the sites' copy of the final model."""

    plan: Plan
    accounts: Accounts
    scores_at_sites: bool
    _rounds: list[int] = field(default_factory=list)

    @property
    def sent(self) -> int:
        return self.accounts.bytes_up + self.accounts.bytes_down

    def note_round(self, sent: int) -> None:
        if len(self._rounds) <= self.enough:
            self._rounds.append(sent)

    @property
    def enough(self) -> int:
        """Where a round leaves sites out, it takes some rounds to find how many have fallen behind."""
        usual = 3 if self.plan.cohort_size == self.plan.facts.sites else 3 * KEPT
        return min(usual, self.plan.round_count())

    def forecast(self, done: int) -> str | None:
        """Once, when enough rounds have been seen."""
        if len(self._rounds) != self.enough:
            return None
        plan, late = self.plan, self._rounds[len(self._rounds) // 3 :]
        usual = (
            min(late) if plan.cohort_size == plan.facts.sites else sum(late) / len(late)
        )  # not asked twice
        rounds, every = max(done, plan.round_count()), plan.evaluate_every
        scorings = (rounds - 1) // every - done // every + 1 if self.scores_at_sites and done < rounds else 0
        model = 4 * (plan.facts.n_params + plan.facts.n_buffers) * plan.facts.sites
        return self._within_limit(self.sent + (rounds - done) * usual + (scorings + 1) * model, rounds)

    def _within_limit(self, total: float, rounds: int) -> str:
        if total <= (limit := self.plan.method.max_bytes or total):
            return announcement(total, rounds)
        return f"Training ends before round {rounds:,}, to keep within `method.max_bytes`, {size(limit)}."
