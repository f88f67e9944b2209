"""The end of a run: calibrating the model, and the one sum that its report is drawn from.

Each sum takes all the sites of the census or is left out, since two totals over different sites could be
subtracted. Neither is worth failing a run for.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Calibration, Schema
from unskew.job import Job
from unskew.job.tasks import calibration_rows
from unskew.models.flat import FlatModel
from unskew.protos.requests import Tally
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.exchange import GridExchange
from unskew.strategies.lift import without_lift
from unskew.strategies.plan import Plan
from unskew.strategies.state import State
from unskew.tasks import calibration, task_of
from unskew.tasks.classification import Classification
from unskew.tasks.study import Study, study_length, study_tally

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    job: Job
    plan: Plan
    exchange: GridExchange
    roster: Sequence[str]
    model: FlatModel
    state: State
    test: Samples | None
    raw_test: RawData | None

    def calibration(self, schema: Schema) -> Calibration | None:
        job, plan, start = self.job, self.plan, without_lift(self.plan, schema)
        source = calibration_rows(job.data, plan.method, validates=plan.validates, holds_back=job.holds_back)
        task = task_of(schema.calibrated(start))
        if job.guarantee:  # these sums have no charge
            return start
        if source is None or (source == "training" and len(schema.classes) > 2 and _is_even(schema)):
            return start  # on its training rows, such a model would only learn to be surer
        total = self._sum("calibration", start, calibration.trials_length(task))
        return start if total is None else calibration.fitted(task, total, source)

    def study(self, schema: Schema, scores: dict[str, Any]) -> tuple[dict[str, Any], Study]:
        """The last evaluation's `scores`, anew for the calibrated schema if that can be done."""
        task, total = task_of(schema), None
        if schema.task == "custom":  # there is nothing to draw of outputs whose meaning is unknown
            return scores, Study.of(schema, scores)
        if self.test is not None and self.raw_test is not None:
            module = self.model.write(self.state.params, self.state.buffers)
            total = study_tally(
                schema, *self.model.on_columns(schema, self.raw_test, self.test), len(self.test)
            )
            scores = scores | task.score(module, self.test) if schema.calibration else scores
        elif self.job.holds_back and "non_finite" in scores:  # so the last evaluation had every site
            total = self._sum("report", schema.calibration, study_length(schema))
            scores = scores if total is None else scores | task.scores(total[: task.tally_length])
        if isinstance(task, Classification) and task.width == 2:
            scores = scores | {"threshold": task.threshold}
        return scores, Study.of(schema, scores, total)

    def _sum(
        self, study: Literal["calibration", "report"], sent: Calibration | None, length: int
    ) -> NDArray[np.int64] | None:
        exchange, purpose, roster = self.exchange, f"{study}/final", list(self.roster)
        request = Tally(
            mark="final",
            short=True,
            study=study,
            calibration=sent.model_dump_json() if sent else None,
            params=self.state.params,
            buffers=self.state.buffers,
        )
        try:
            if not set(roster) <= set(exchange.sites()) - exchange.accounts.late_now:
                raise SumFailed(purpose, "it needs every site of the census")
            with exchange.optional(), exchange.whole(purpose, roster):
                ready = [site for site, held in exchange.ask_all(roster, request).items() if held.study]
                if len(ready) < len(roster):
                    raise SumFailed(purpose, "a site is away, or declines it")
                total = exchange.private_sum(purpose, roster, length)[0]
        except SumFailed as error:
            log.warning("The %s goes without the sites' sums. %s", study, error)
            return None
        return total if total.min() >= 0 else None


def _is_even(schema: Schema) -> bool:
    return not schema.counts or max(schema.counts) < 2 * min(schema.counts)
