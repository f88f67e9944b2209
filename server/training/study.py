"""The end of a run: calibrating the model, and the one sum that its report is drawn from.

The report's sum takes all the sites of the census or is left out, since it could be subtracted from their
scores. Calibration does with those that are there. Each waits for them as a round does.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Calibration, Schema
from unskew.errors import InputError, RunError
from unskew.job.prospect import Prospect
from unskew.job.tasks import calibration_rows
from unskew.queries import BaselineSums, CalibrationTrials, CurveSums, ReportSums, baseline
from unskew.queries.baseline import RiskSums
from unskew.queries.disclosures import listed_for
from unskew.queries.scores import OfModel
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.federation import GridFederation
from unskew.strategies.lift import without_lift
from unskew.strategies.state import State
from unskew.sums.federation import Roster
from unskew.sums.query import TrainingContext
from unskew.tasks import calibration, task_of
from unskew.tasks.calibration import Source
from unskew.tasks.study import Study, study_tally
from unskew.tasks.survival import Survival
from unskew.tasks.task import Task

log = logging.getLogger(__name__)

T = TypeVar("T")

_FAR_OFF = 0.2  # in the log of the scale
_TOO_SMALL = (
    "Beside liars, a survival model's baseline comes from sites of twenty people or more; remove"
    " method.tolerate and any robust rule"
)


@dataclass(frozen=True)
class Ending:
    federation: GridFederation
    roster: Sequence[str]
    state: State
    test: Samples | None
    raw_test: RawData | None

    def calibration(self, schema: Schema) -> Calibration | None:
        job, plan = self.federation.context.job, self.federation.context.training.plan
        source = calibration_rows(job.data, plan.method, validates=plan.validates, holds_back=job.holds_back)
        task = task_of(schema.calibrated(start := without_lift(plan, schema)))
        if isinstance(task, Survival) and self._is_asked(BaselineSums):
            return self._with_baseline(task, source)
        if self._is_asked(CurveSums):
            return self._sum(CurveSums, None)
        if source is None or (source == "training" and len(schema.classes) > 2 and _is_even(schema)):
            return start  # on its training rows, such a model would only learn to be surer
        return self._fitted(task, source)

    def _fitted(self, task: Task, source: Source) -> Calibration | None:
        total = self._sum(CalibrationTrials, task.calibration)
        if total is None:
            return task.calibration
        if source == "held-back" and (worth := self._worth_of_training_rows()):
            more = self._sum(CalibrationTrials, task.calibration, of_training=True)
            total = total if more is None else calibration.joined(total, more, worth)
        return calibration.fitted(task, total, source)

    def _worth_of_training_rows(self) -> float:
        context = self.federation.context.training
        job, schema = context.job, context.schema
        if not CalibrationTrials.takes_training_too(job) or schema.kind != "table" or len(schema.classes) > 2:
            return 0.0
        freedom = math.prod(schema.input_shape) * (1 if job.model.name == "linear" else 2)
        return calibration.trust(context.plan.facts.rows, freedom)

    def _with_baseline(self, task: Survival, source: Source | None) -> Calibration | None:
        """The training rows refit it. Unlearnt rows overrule their scale only if that is far off."""
        for step in range(baseline.STEPS):
            sums, weights = self._risk_sums(task, step), len(self.state.params)
            task = replace(task, calibration=sums.refitted(task, rescales=True, weights=weights))
        own, judged = task.calibration, source and self._fitted(task, source)
        if not (own and judged) or judged is own or abs(math.log(judged.scale)) < _FAR_OFF:
            return own
        task = replace(task, calibration=own.model_copy(update={"scale": round(own.scale * judged.scale, 6)}))
        refitted = self._risk_sums(task, baseline.STEPS).refitted(task, rescales=False)
        return refitted.model_copy(update={"fitted_on": source})

    def _risk_sums(self, task: Survival, step: int) -> RiskSums:
        """Without them the hazard ratios would be wrong, so the run cannot end."""
        federation, method = self.federation, self.federation.context.training.plan.method
        query = self._query(BaselineSums, task.calibration, step=step)
        if not method.has_liars:
            return federation.sum(query, Roster(self._present))
        if not (sites := [own for own in federation.apart(query, self._present) if own.expected.any()]):
            cause = federation.accounts.explain() or _TOO_SMALL
            raise RunError(f"No site has sent sums for the baseline hazard. {cause}.")
        return RiskSums.withstanding(max(method.tolerate, 1), sites)

    def study(self, schema: Schema, scores: dict[str, Any]) -> tuple[dict[str, Any], Study]:
        """The last evaluation's `scores`, anew for the calibrated schema if that can be done."""
        task, total, model = task_of(schema), None, self.federation.context.training.model
        if not schema.target.has_width:  # there is nothing to draw of outputs whose meaning is unknown
            return scores, Study.of(schema, scores)
        if self.test is not None and self.raw_test is not None:
            module = model.write(self.state.params, self.state.buffers)
            total = study_tally(schema, *model.on_columns(schema, self.raw_test, self.test), len(self.test))
            scores = scores | task.score(module, self.test) if schema.calibration else scores
        elif "non_finite" in scores:  # so the last evaluation had every site
            total = self._sum(ReportSums, schema.calibration, Roster.whole(self.roster, self._present))
            scores = scores if total is None else scores | task.scores(total[: task.tally_length])
        scores = scores | task.cutoff()
        return scores, Study.of(schema, scores, total)

    @property
    def _present(self) -> list[str]:
        here = set(self.federation.sites()) - self.federation.accounts.late_now
        return [site for site in self.roster if site in here]

    def _is_asked(self, kind: type[OfModel[Any]]) -> bool:
        context = self.federation.context.training
        return kind in listed_for(Prospect(context.job, context.plan))

    def _query(self, kind: type[OfModel[T]], sent: Calibration | None, **fields: Any) -> OfModel[T]:
        fields |= {"calibration": sent.model_dump_json()} if sent else {}
        return kind(params=self.state.params, buffers=self.state.buffers, **fields)

    def _sum(
        self, kind: type[OfModel[T]], sent: Calibration | None, over: Roster | None = None, **fields: Any
    ) -> T | None:
        if not self._is_asked(kind):
            return None
        try:
            return self.federation.sum(self._query(kind, sent, **fields), over or Roster.whole(self._present))
        except SumFailed as error:
            log.warning("The %s goes without the sites' sums. %s", kind.name(), error)
            return None


def check_ending(context: TrainingContext) -> None:
    """Refuse before the first round what could not be finished."""
    job, plan = context.job, context.plan
    is_bare = job.is_guarded and plan.method.has_liars and isinstance(context.task, Survival)
    if is_bare and plan.facts.rows < baseline.ALONE * plan.facts.sites:
        raise InputError(f"The sites are too small. {_TOO_SMALL}.", public=_TOO_SMALL)


def _is_even(schema: Schema) -> bool:
    return not schema.counts or max(schema.counts) < 2 * min(schema.counts)
