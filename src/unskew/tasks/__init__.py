"""What a model is asked to predict: its loss, its scores and its answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from unskew.data.schema import Schema
    from unskew.tasks.task import Task


def task_of(schema: Schema) -> Task:
    from unskew.tasks.classification import Classification  # checking a job must not wait for torch

    return Classification(schema.classes)
