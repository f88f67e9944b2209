"""What a job may turn out to do: the worst case before its census, and what was settled after."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from unskew.job.models import possible_methods, tries_models
from unskew.job.tasks import calibration_rows
from unskew.models.spec import BUILT_IN

if TYPE_CHECKING:
    from unskew.job.job import Job
    from unskew.strategies.method import Method
    from unskew.strategies.plan import Plan


@dataclass(frozen=True)
class Prospect:
    job: Job
    plan: Plan | None = None
    sites: int = 0  # if their number is known before there is a plan

    @cached_property
    def methods(self) -> list[Method]:
        is_open = self.plan is None or tries_models(self.job)
        return [*([self.plan.method] if self.plan else ()), *(possible_methods(self.job) if is_open else ())]

    @property
    def masked(self) -> bool:
        """Whether masks are sure to hide each site's updates from the server."""
        if self.plan:
            return self.plan.secure
        job = self.job
        is_sure = job.is_guarded and job.privacy.secure_aggregation is None and self._masks_unasked
        return (job.secure or is_sure or bool(job.analysis)) and self.sites != 1

    @property
    def may_mask(self) -> bool:
        """Whether they will, unless the run starts with too few sites."""
        job = self.job
        if self.plan or self.masked or job.analysis or job.privacy.secure_aggregation is not None:
            return self.masked
        can = job.is_guarded and not any(method.why_not_maskable() for method in self.methods)
        return min(self.sites or 3, job.train.sites_per_round or 3) >= 3 and (self._masks_unasked or can)

    @property
    def _masks_unasked(self) -> bool:
        return bool(self.methods) and all(method.loop.masks_unasked for method in self.methods)

    @property
    def batch_norm(self) -> bool:
        model = self.job.model
        if self.plan:
            return self.plan.facts.batch_norm
        if model.hub or model.lora:  # its statistics are frozen
            return False
        return model.norm == "batch" if model.name in BUILT_IN else model.norm not in ("group", "frozen")

    @property
    def calibration_rows(self) -> list[str]:
        """The kinds of rows that may calibrate the final model."""
        job, plan = self.job, self.plan
        found = (
            calibration_rows(
                job.data, method, validates=(plan.method if plan else method).refit, holds_back=job.holds_back
            )
            for method in self.methods
        )
        return list(dict.fromkeys(filter(None, found)))
