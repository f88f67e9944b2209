"""Tallies under the guard, in which no one person shows.

Sums over all the scored rows stay exact, and with them accuracy, loss and the errors of a regression. Counts
by class or label get noise. A histogram is made of groups of five people or more, each spread out by its mean
and deviation, so the AUC and the C-index stay close to the truth.
"""

from __future__ import annotations

from unskew.tasks.covered.classes import ClassCover, LabelCover, StructureCover
from unskew.tasks.covered.cover import ScoreCover
from unskew.tasks.covered.quantities import ErrorCover, RiskCover
from unskew.tasks.task import Task

_COVERS: dict[str, type[ScoreCover]] = {
    "classification": ClassCover,
    "multi-label": LabelCover,
    "regression": ErrorCover,
    "segmentation": StructureCover,
    "survival": RiskCover,
}


def cover_of(task: Task) -> ScoreCover:
    return _COVERS.get(task.name, ScoreCover)(task)
