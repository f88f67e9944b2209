"""What a model is asked to predict: its loss, its scores and its answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unskew.data.schema import Schema
    from unskew.tasks.task import Task


def task_of(schema: Schema) -> Task:
    # Imported here, since checking a job must not wait for torch.
    from unskew.tasks.classification import Classification
    from unskew.tasks.multi_label import MultiLabel
    from unskew.tasks.regression import Regression
    from unskew.tasks.survival import Survival

    target, calibration = schema.target, schema.calibration
    if target is None:
        return Classification(schema.classes, schema.counts, calibration=calibration)
    match target.task:
        case "regression":
            return Regression(target)
        case "survival":
            return Survival(target, calibration=calibration)
        case "multi-label":
            return MultiLabel(target, calibration=calibration)
