"""The end of a run: calibrating the model, and the one sum that its report is drawn from.

Each sum takes all the sites of the census or is left out, since two totals over different sites could be
subtracted. It waits for them as a round does, and is not worth failing a run for.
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
from unskew.job.prospect import Prospect
from unskew.job.tasks import calibration_rows
from unskew.queries import BaselineSums, CalibrationTrials, ReportSums, baseline
from unskew.queries.disclosures import listed_for
from unskew.queries.scores import OfModel
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.federation import GridFederation
from unskew.strategies.lift import without_lift
from unskew.strategies.state import State
from unskew.sums.federation import Roster
from unskew.tasks import calibration, task_of
from unskew.tasks.calibration import Source
from unskew.tasks.study import Study, study_tally
from unskew.tasks.survival import Survival
from unskew.tasks.task import Task

log = logging.getLogger(__name__)

T = TypeVar("T")

_FAR_OFF = 0.2  # in the log of the scale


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
        if source is None or (source == "training" and len(schema.classes) > 2 and _is_even(schema)):
            return start  # on its training rows, such a model would only learn to be surer
        if isinstance(task, Survival):
            return self._with_baseline(task, source)
        return self._fitted(task, source)

    def _fitted(self, task: Task, source: Source) -> Calibration | None:
        total = self._sum(CalibrationTrials, task.calibration)
        return task.calibration if total is None else calibration.fitted(task, total, source)

    def _with_baseline(self, task: Survival, source: Source) -> Calibration | None:
        """The training rows refit it. Unlearnt rows overrule their scale only if that is far off."""
        for step in range(baseline.STEPS):
            if (sums := self._sum(BaselineSums, task.calibration, step=step)) is None:
                return task.calibration
            task = replace(task, calibration=sums.refitted(task, rescales=True))
        own, judged = task.calibration, self._fitted(task, source)
        if not (own and judged) or judged is own or abs(math.log(judged.scale)) < _FAR_OFF:
            return own
        task = replace(task, calibration=own.model_copy(update={"scale": round(own.scale * judged.scale, 6)}))
        if (sums := self._sum(BaselineSums, task.calibration, step=baseline.STEPS)) is None:
            return own
        return sums.refitted(task, rescales=False).model_copy(update={"fitted_on": source})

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
            total = self._sum(ReportSums, schema.calibration)
            scores = scores if total is None else scores | task.scores(total[: task.tally_length])
        scores = scores | task.cutoff()
        return scores, Study.of(schema, scores, total)

    def _sum(self, kind: type[OfModel[T]], sent: Calibration | None, **fields: Any) -> T | None:
        federation, state, context = self.federation, self.state, self.federation.context.training
        if kind not in listed_for(Prospect(context.job, context.plan)):
            return None
        text = sent.model_dump_json() if sent else None
        fields["calibration"] = text
        query = kind(params=state.params, buffers=state.buffers, **fields)
        present = set(federation.sites()) - federation.accounts.late_now
        try:
            return federation.sum(query, Roster.whole(self.roster, present))
        except SumFailed as error:
            log.warning("The %s goes without the sites' sums. %s", kind.name(), error)
            return None


def _is_even(schema: Schema) -> bool:
    return not schema.counts or max(schema.counts) < 2 * min(schema.counts)
