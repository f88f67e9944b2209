"""A site's part in the end of a run: the sums that calibrate the model and fill the report."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError
from torch import nn

from unskew.client.training.briefing import Briefing
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Calibration, Schema
from unskew.errors import BadMessage
from unskew.tasks import calibration, task_of
from unskew.tasks.study import Study, study_tally, thinned


def calibrated(briefing: Briefing, sent: Calibration | str | None) -> Schema:
    """The schema, with the server's calibration."""
    try:
        found = Calibration.model_validate_json(sent) if isinstance(sent, str) else sent
    except ValidationError:
        raise BadMessage("the server's calibration is malformed") from None
    if found and (len(found.shift) != briefing.task.width or found.threshold is not None):
        raise BadMessage("the server's calibration does not fit the model")
    return briefing.schema.calibrated(found)


def read_study(text: str | None) -> Study | None:
    try:
        return None if text is None else Study.model_validate_json(text)
    except ValidationError:
        raise BadMessage("the server's findings are malformed") from None


def calibration_sums(
    briefing: Briefing, schema: Schema, model: nn.Module, samples: Samples, share: float
) -> NDArray[np.int64]:
    """`samples` are about this `share` of the site's training rows. All sites thin theirs alike."""
    task = task_of(schema)
    wanted = min(calibration.rows_wanted(task), 20_000 if schema.kind == "table" else 4000)
    some = thinned(len(samples), wanted / (share * briefing.plan.facts.rows))
    return calibration.trials(task, model, samples.only(some))


def report_sums(briefing: Briefing, schema: Schema, raw: RawData, held: Samples) -> NDArray[np.int64]:
    """Of the briefing's model as it was last written, on the held-back rows as read and as encoded."""
    if briefing.job.privacy.blind_server:  # it knows no columns, so it is not told which matter
        schema = schema.blinded().calibrated(schema.calibration)
    model, held = briefing.model.on_columns(schema, raw, held)
    return study_tally(schema, model, held, briefing.plan.facts.rows * held_share(briefing))


def held_share(briefing: Briefing) -> float:
    """Held-back rows for each training row."""
    return briefing.job.data.holdout / (1 - briefing.job.data.holdout)
