"""`method.max_bytes` as a limit on all that a run really sends, whatever was estimated."""

from __future__ import annotations

from dataclasses import dataclass

from unskew.base.wording import size
from unskew.errors import InputError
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
