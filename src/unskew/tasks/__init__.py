"""What a model is asked to predict: its loss, its scores and its answers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unskew.data.schema import Schema
    from unskew.tasks.own import OwnCode
    from unskew.tasks.task import Task


def task_of(schema: Schema, own: OwnCode | None = None) -> Task:
    """Training and scoring need the job's `own` code, if it has any. Predicting does not."""
    task = _plain(schema)
    return task if own is None else replace(task, own=own)


def _plain(schema: Schema) -> Task:
    # Imported here, since checking a job must not wait for torch.
    from unskew.tasks.classification import Classification
    from unskew.tasks.custom import Custom
    from unskew.tasks.multi_label import MultiLabel
    from unskew.tasks.regression import Regression
    from unskew.tasks.survival import Survival

    target, calibration = schema.target, schema.calibration
    match target.task:
        case "classification":
            return Classification(target.classes, target.counts, calibration=calibration)
        case "regression":
            return Regression(target, calibration=calibration)
        case "survival":
            return Survival(target, calibration=calibration)
        case "multi-label":
            return MultiLabel(target, calibration=calibration)
        case "segmentation":
            from unskew.tasks.structured.segmentation import Segmentation

            return Segmentation(target, schema.input_shape[1:])
        case "generation":
            from unskew.tasks.structured.generation import Generation

            return Generation(target)
        case "custom":
            return Custom(target)
