"""The covers of regression and of survival."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.census.guarded.figures import UNIT, Blur, Floats, People
from unskew.tasks import regression, survival
from unskew.tasks.covered.cover import (
    Ints,
    Rows,
    ScoreCover,
    groups,
    histogram,
    in_units,
    moved,
    parts,
    spread,
    tamed,
)
from unskew.tasks.regression import ERRORS, PREDICTED
from unskew.tasks.sums import summed_by
from unskew.tasks.survival import RISKS, TIME_BINS

_TIME_EDGES = np.arange(TIME_BINS + 1, dtype=np.float64) - 0.5
_MOST_STRIPS = 8


class ErrorCover(ScoreCover):
    def facts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        predicted = self.task.calibrated(outputs)[:, 0].nan_to_num(0.0, 0.0, 0.0)
        return torch.stack([predicted, targets[:, 0] - predicted], 1)

    def hide(self, tally: Ints, facts: Floats, blur: Blur) -> None:
        (_, by_prediction, bins), (predicted, errors) = parts(tally, *regression.SECTIONS), facts.T
        bins[:] = histogram(errors, np.ones(len(errors), bool), ERRORS.edges, blur, "errors")
        by_prediction[:] = 0
        for run in groups(predicted, np.arange(len(predicted)), blur.people):
            own, error = torch.from_numpy(predicted[run]), torch.from_numpy(errors[run])
            places = PREDICTED.of(own.mean()).expand(len(run))
            by_prediction += summed_by(
                places, PREDICTED.count, torch.ones_like(own), own, error, error**2
            ).numpy()

    def restored(self, total: NDArray[Any]) -> NDArray[Any]:
        parts(tally := total.astype(np.float64), *regression.SECTIONS)[2][:] /= UNIT
        return tally


@dataclass(frozen=True)
class RiskCover(ScoreCover):
    """Its groups are alike in risk and in time, and each is spread out over both."""

    task: survival.Survival

    def facts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        risks = outputs[:, 0].nan_to_num(0.0, 0.0, 0.0).clamp(-RISKS.wide, RISKS.wide)
        return torch.stack([risks, self.task.time_bins(targets).double(), targets[:, 1].double()], 1)

    def hide(self, tally: Ints, facts: Floats, blur: Blur) -> None:
        risks, times, events = facts.T
        for event, own in enumerate(parts(tally, *survival.SECTIONS)[1].reshape(2, -1)):
            rows, cloud = np.flatnonzero(events == event), np.zeros((RISKS.count, TIME_BINS))
            for patch in _patches(risks, times, rows, blur.people):
                cloud += len(patch) * _cloud(tamed(risks[patch]), times[patch])
            if len(rows) and not cloud.any():
                count, risk, risk_spread = moved(risks, rows, blur, f"risks {event}")
                _, time, time_spread = moved(times, rows, blur, f"times {event}")
                by_risk = count * spread(risk, risk_spread, RISKS.edges)
                cloud += by_risk[:, None] * spread(time, time_spread, _TIME_EDGES)
            own[:] = in_units(cloud)

    def restored(self, total: NDArray[Any]) -> NDArray[Any]:
        parts(tally := total.astype(np.float64), *survival.SECTIONS)[1][:] /= UNIT
        return tally


def _patches(risks: Floats, times: Floats, rows: Rows, people: People) -> Iterator[Rows]:
    strips = min(_MOST_STRIPS, max(1, round(math.sqrt(len(rows) / 5))))
    for strip in groups(times, rows, people, strips):
        yield from groups(risks, strip, people, _MOST_STRIPS)


def _cloud(risks: Floats, times: Floats) -> Floats:
    """[risk, time]: the normal distribution with these rows' means and covariances."""
    slope = float(np.cov(risks, times, bias=True)[0, 1] / max(risks.var(), 1e-9))
    off_centre = (RISKS.centres - risks.mean()).clip(-3 * risks.std(), 3 * risks.std())
    by_time = spread(times.mean() + slope * off_centre, (times - slope * risks).std(), _TIME_EDGES)
    return spread(risks.mean(), risks.std(), RISKS.edges)[:, None] * by_time
