"""Whether a model's answers are right on average at one site, which no score of ranks can show."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from torch import nn

from unskew.data.samples import Samples
from unskew.data.schema import Schema
from unskew.tasks import task_of
from unskew.tasks.task import all_outputs

_CHANCE = 0.01  # of a false alarm at a site
_TRIFLE = 0.1  # of the deviation of what was observed
_FEWEST = 20  # rows


class OffLevel(NamedTuple):
    of: str
    predicted: float
    observed: float


def off_level(schema: Schema, model: nn.Module, samples: Samples) -> OffLevel | None:
    """The mean, or the class's share, that is furthest off, if that is neither chance nor a trifle."""
    if schema.task not in ("classification", "regression") or len(samples) < _FEWEST:
        return None
    task = task_of(schema)
    predicted = task.answers(all_outputs(model, samples, task.width)).numpy()
    if schema.classes:
        observed = samples.y.numpy()[:, None] == np.arange(task.width)
        names = [f"the share of “{name}”" for name in schema.classes]
        variances = np.maximum((observed - predicted).var(0), (predicted * (1 - predicted)).mean(0))
    else:
        observed, names = task.answers(samples.y.double()).numpy(), ["the mean"]
        variances = (observed - predicted).var(0)
    first = int(len(names) == 2)  # of two classes, the other says the same
    gaps, least = abs((observed - predicted).mean(0)), -ndtri(_CHANCE / 2 / (len(names) - first))
    is_off = (gaps > least * np.sqrt(variances / len(samples))) & (gaps > _TRIFLE * observed.std())
    if not is_off[at := first + int((gaps * is_off)[first:].argmax())]:
        return None
    return OffLevel(names[at], float(predicted[:, at].mean()), float(observed[:, at].mean()))
