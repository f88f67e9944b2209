"""The end of a run: calibrating the model, and the one sum that its report is drawn from.

Each sum takes all the sites of the census or is left out, since two totals over different sites could be
subtracted. It waits for them as a round does, and is not worth failing a run for.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Calibration, Schema
from unskew.job.prospect import Prospect
from unskew.job.tasks import calibration_rows
from unskew.queries import CalibrationTrials, ReportSums
from unskew.queries.disclosures import listed_for
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.federation import GridFederation
from unskew.strategies.lift import without_lift
from unskew.strategies.state import State
from unskew.sums.federation import Roster
from unskew.tasks import calibration, task_of
from unskew.tasks.study import Study, study_tally

log = logging.getLogger(__name__)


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
        total = self._sum(CalibrationTrials, start)
        return start if total is None else calibration.fitted(task, total, source)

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

    def _sum(
        self, kind: type[CalibrationTrials | ReportSums], sent: Calibration | None
    ) -> NDArray[np.int64] | None:
        federation, state, context = self.federation, self.state, self.federation.context.training
        if kind not in listed_for(Prospect(context.job, context.plan)):
            return None
        text = sent.model_dump_json() if sent else None
        query = kind(calibration=text, params=state.params, buffers=state.buffers)
        present = set(federation.sites()) - federation.accounts.late_now
        try:
            return federation.sum(query, Roster.whole(self.roster, present))
        except SumFailed as error:
            log.warning("The %s goes without the sites' sums. %s", kind.name(), error)
            return None


def _is_even(schema: Schema) -> bool:
    return not schema.counts or max(schema.counts) < 2 * min(schema.counts)
