"""Whether a model's answers are right on average at one site, which no score of ranks can show."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from torch import Tensor, nn

from unskew.data.samples import Samples
from unskew.data.schema import Schema
from unskew.queries.baseline import RiskSums
from unskew.tasks import task_of
from unskew.tasks.regression import Regression
from unskew.tasks.sums import Floats
from unskew.tasks.survival import Survival
from unskew.tasks.task import Task, all_outputs

_CHANCE = 0.01, 0.05  # of a false alarm: at a site, and at any
_TRIFLE = 0.1  # of the deviation of what was observed
_FEWEST = 20  # rows


class OffLevel(NamedTuple):
    of: str
    predicted: float
    observed: float


class _Level(NamedTuple):
    found: OffLevel
    error: float  # the standard error of the gap
    deviation: float


def off_level(schema: Schema, model: nn.Module, samples: Samples, sites: int = 1) -> OffLevel | None:
    """The mean or the share that is furthest off, if that is neither chance nor a trifle."""
    task = task_of(schema)
    if len(samples) < _FEWEST or not (task.gives_probabilities or isinstance(task, Regression | Survival)):
        return None
    levels = list(_levels(task, schema, all_outputs(model, samples, task.width), samples.y.cpu()))
    least = -ndtri(min(_CHANCE[0], _CHANCE[1] / sites) / 2 / max(len(levels), 1))
    gaps = {own: abs(own.found.observed - own.found.predicted) for own in levels}
    off = [own for own, gap in gaps.items() if gap > max(least * own.error, _TRIFLE * own.deviation)]
    return max(off, key=gaps.__getitem__).found if off else None


def _levels(task: Task, schema: Schema, outputs: Tensor, y: Tensor) -> Iterator[_Level]:
    if isinstance(task, Survival):
        sums = RiskSums.of(task, outputs, y, None)
        expected, events = (float(own.sum()) / len(y) for own in (sums.expected[0], sums.events))
        found = OffLevel("the share with an event", expected, events)
        yield _Level(found, math.sqrt(max(expected, events) / len(y)), math.sqrt(events))
        return
    predicted = task.answers(outputs).numpy()
    if isinstance(task, Regression):
        yield _of_rows("the mean", predicted[:, 0], task.unscaled(y.double()).numpy()[:, 0], 0.0)
        return
    flags = y.numpy()[:, None] == np.arange(task.width) if schema.classes else y.numpy()
    for at in range(len(schema.classes) == 2, task.width):  # of two classes, the other says the same
        if (known := ~np.isnan(flags[:, at])).sum() >= _FEWEST:
            chances, name = predicted[known, at], f"the share of “{schema.target.names[at]}”"
            level = _of_rows(name, chances, flags[known, at], float(np.mean(chances * (1 - chances))))
            yield level._replace(deviation=float(np.nanstd(flags)))


def _of_rows(name: str, predicted: Floats, observed: Floats, least_variance: float) -> _Level:
    variance = max(float((observed - predicted).var()), least_variance)
    found = OffLevel(name, float(predicted.mean()), float(observed.mean()))
    return _Level(found, math.sqrt(variance / len(observed)), float(observed.std()))
