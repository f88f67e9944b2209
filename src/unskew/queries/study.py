"""The end of a run: the sums that calibrate the model and fill the report."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from unskew.data.schema import Calibration, Schema
from unskew.errors import BadMessage
from unskew.job.tasks import DISCLOSED, calibration_rows, disclosed_by
from unskew.queries.scores import OfModel
from unskew.queries.scoring import blur_for, covered, held_part, held_tallies, jittered, restored
from unskew.secagg.roster import SumFailed
from unskew.sums.layouts import Whole
from unskew.sums.query import Context, Total, TrainingContext
from unskew.sums.share import Share
from unskew.tasks import calibration, task_of
from unskew.tasks.calibration import FEWEST_ROWS
from unskew.tasks.study import Study, study_length, study_tally, thinned

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job import Job
    from unskew.job.prospect import Prospect


def calibrated(context: TrainingContext, sent: Calibration | str | None) -> Schema:
    """The schema, with the server's calibration."""
    try:
        found = Calibration.model_validate_json(sent) if isinstance(sent, str) else sent
    except ValidationError:
        raise BadMessage("the server's calibration is malformed") from None
    if found and (len(found.shift) != context.task.width or found.threshold is not None):
        raise BadMessage("the server's calibration does not fit the model")
    return context.schema.calibrated(found)


def read_study(text: str | None) -> Study | None:
    try:
        return None if text is None else Study.model_validate_json(text)
    except ValidationError:
        raise BadMessage("the server's findings are malformed") from None


class _Final(OfModel[NDArray[np.int64]]):
    calibration: str | None = None

    @property
    def purpose(self) -> str:
        return f"{self.name()}/final"

    def read(self, total: Total, context: Context) -> NDArray[np.int64]:
        if (values := self._restored(total.values, context)).min() < 0:
            raise SumFailed(self.purpose, "a count is negative, and the masks hide whose")
        return values

    def _restored(self, total: NDArray[Any], context: Context) -> NDArray[Any]:
        return total


class CalibrationTrials(_Final):
    kind = "evaluate.calibration"

    of_training: bool = False  # as a second sum, beside that of the held-back rows

    @classmethod
    def takes_training_too(cls, job: Job) -> bool:
        """The guard's noise keeps a network from learning them by heart."""
        has_risks = job.data.task_name in ("classification", "multi-label")
        return job.is_guarded and job.holds_back and has_risks and job.model.name in ("auto", "linear", "mlp")

    @property
    def purpose(self) -> str:
        return f"{self.name()}{'-training' * self.of_training}/final"

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return bool(run.calibration_rows)

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        for rows in run.calibration_rows:
            rows += " and of training" * (rows == "held-back" and cls.takes_training_too(run.job))
            yield f"to calibrate the final model, the pooled loss of {rows} rows under up to 640 rescalings"

    def layout(self, context: Context) -> Whole:
        return Whole(calibration.trials_length(task_of(calibrated(context.training, self.calibration))))

    def share(self, site: SiteData) -> Share:
        """All sites thin their rows alike."""
        job, plan, schema = site.job, site.briefing.plan, calibrated(site.briefing, self.calibration)
        source = calibration_rows(job.data, plan.method, validates=plan.validates, holds_back=job.holds_back)
        if self.of_training and not (source == "held-back" and self.takes_training_too(job)):
            raise BadMessage("the server asked for a sum that is no part of the job")
        match None if self.of_training else source:
            case "validation":
                rows, samples, part = site.fitting[1], site.encode(site.fitting[1]), job.data.validation
            case "held-back":
                rows, samples, part = site.held_rows, site.held, held_part(site.briefing)
            case _:
                rows, samples, part = site.fitting[0], site.worker.samples, 1.0
        task = task_of(schema)
        wanted = min(calibration.rows_wanted(task), 20_000 if schema.kind == "table" else 4000)
        some = thinned(len(samples), wanted / (part * plan.facts.rows))
        blur = blur_for(site, rows) if job.is_guarded else None
        sums = calibration.trials(task, self.module(site), samples.only(some), blur)
        return covered(site, sums * (not blur or 2 * part * plan.facts.rows >= FEWEST_ROWS), rows, part)


class ReportSums(_Final):
    kind = "evaluate.report"

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.job.holds_back and bool(run.methods and DISCLOSED[run.job.data.task_name].report)

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        job = run.job
        report = disclosed_by(job.data.task_name, guarded=job.is_guarded).report
        yield f"once, for the report, of the held-back rows pooled: {report}"
        if not (job.privacy.blind_server or job.data.text or job.data.files):
            yield "once, for the report, their pooled loss with each column of a table shuffled in turn"

    def _schema(self, context: Context) -> Schema:
        """A blind server knows no columns, so it is not told which matter."""
        schema = calibrated(context.training, self.calibration)
        hides = context.job.privacy.blind_server and not schema.is_blind
        return schema.blinded().calibrated(schema.calibration) if hides else schema

    def layout(self, context: Context) -> Whole:
        return Whole(study_length(self._schema(context)))

    def share(self, site: SiteData) -> Share:
        briefing, schema = site.briefing, self._schema(site.briefing)
        self.module(site)
        model, held = briefing.model.on_columns(schema, site.held_rows, site.held)
        model = jittered(site, model, held)
        part, tally = held_part(briefing), held_tallies(site, task_of(schema), model, held)[0]
        sums = study_tally(schema, model, held, briefing.plan.facts.rows * part, tally)
        return covered(site, sums, site.held_rows, part)

    def _restored(self, total: NDArray[Any], context: Context) -> NDArray[Any]:
        tally, rest = np.split(total, [(task := task_of(self._schema(context))).tally_length])
        return np.append(restored(context, task, tally), rest)
