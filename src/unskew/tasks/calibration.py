"""Making a finished model's probabilities mean what they say, without touching its weights.

Sites add up the loss under a grid of trial scales and shifts of the outputs (Platt scaling; for many
classes, temperature scaling). The server finds the lowest point of that surface.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.census.guarded.figures import Blur
from unskew.data.samples import Samples
from unskew.data.schema import Calibration
from unskew.tasks.sums import MAX_LOSS
from unskew.tasks.task import Task, logits_in_batches

Source = Literal["validation", "held-back", "training"]

FEWEST_ROWS = 50

_LOG_SCALES = np.log(2) * np.arange(-8, 5) / 2
_EVIDENCE = 2.0  # the gain in log-likelihood that a fitted number must bring, or it is taken for noise
_REFUTES = 4.0  # the log-likelihood by which unlearnt rows overrule those of training
_NOISE = 0.1
_UNIT = 1e-6
_FINE = 20  # points of the surface that are searched, for each of the grid
_WORK = 10**7  # outputs under all trials, over all sites


def _grid(task: Task) -> tuple[Tensor, Tensor]:
    shifts = task.shifts()
    assert shifts is not None
    return shifts


def trials_length(task: Task) -> int:
    return 1 + len(_LOG_SCALES) * len(_grid(task)[1])


def rows_wanted(task: Task) -> int:
    """Over all sites. More would cost time, and hardly move two numbers."""
    return max(2000, _WORK // (trials_length(task) * task.width))


def trials(task: Task, model: nn.Module, samples: Samples, blur: Blur | None = None) -> NDArray[np.int64]:
    """The rows, and their summed loss under each change to the task's calibration.

    With a `blur`, the rows have secret weights near 1, which move the sums about as one more person would.
    """
    (direction, amounts), loss = _grid(task), task.loss()
    weights = torch.ones(count := len(samples), dtype=torch.float64)
    if blur and count:
        strays = blur.normal("weights", [count], count) * blur.person / math.sqrt(count)
        weights += torch.from_numpy(strays.clip(-1, 1))
    total = torch.zeros(len(_LOG_SCALES), len(amounts), dtype=torch.long)
    for rows, outputs in logits_in_batches(model, samples):
        y = torch.cat([samples.y[rows]] * len(amounts))
        for sums, scale in zip(total, np.exp(_LOG_SCALES).tolist(), strict=True):
            tried = scale * task.calibrated(outputs) + amounts[:, None, None] * direction
            losses = loss.rows(tried.flatten(0, 1), y).nan_to_num(MAX_LOSS).clamp(0, MAX_LOSS)
            sums += (losses.view(len(amounts), -1) * weights[rows] / _UNIT).round().long().sum(1)
    found = np.append(count, total.numpy())
    return _blurred(task, found, blur) if blur else found


def _blurred(task: Task, sums: NDArray[np.int64], blur: Blur) -> NDArray[np.int64]:
    """So many exact losses could be solved for the rows' outputs, so each has noise far below the evidence.

    Their slope along the shift counts the classes, so they are also tilted as if by one person's label.
    """
    direction, amounts = (each.numpy() for each in _grid(task))
    tilt = blur.normal("tilt", sums, 1) * blur.person * max(np.ptp(direction), abs(direction).max()) * amounts
    noise = blur.normal("calibration", sums, len(sums) - 1).clip(-5, 5) + 5  # a constant moves no minimum
    noise = noise * _NOISE / math.sqrt(max(blur.sites - 1, 1)) + np.tile(tilt - tilt.min(), len(_LOG_SCALES))
    return np.asarray(sums + np.append(0, np.rint(noise / _UNIT)), np.int64)


def trust(rows: int, freedom: int) -> float:
    """What a training row is worth beside an unlearnt one, to a model with about so many free weights."""
    return 1 / (1 + 5 * freedom**2 / rows)


def joined(unlearnt: NDArray[np.int64], training: NDArray[np.int64], worth: float) -> NDArray[np.int64]:
    """Both sums of `trials` as one. A few hundred held-back rows alone add more chance than they mend.

    Learning rows by heart misleads about the scale, and hardly about the shift, so there they count in full.
    """
    surface = training[1:].reshape(len(_LOG_SCALES), -1).astype(np.float64)
    surface -= (1 - worth) * _lowest(surface)[:, None]
    both = unlearnt + np.append(0, np.rint(surface.clip(min=0)).ravel()).astype(np.int64)
    regret = (unlearnt[1:][both[1:].argmin()] - unlearnt[1:].min()) * _UNIT
    return both if regret < _REFUTES else unlearnt


def _lowest(curves: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of each row, by a parabola through its lowest point and the two beside that."""
    at = curves.argmin(1)
    inner = at.clip(1, curves.shape[1] - 2)
    left, middle, right = (curves[np.arange(len(curves)), inner + step] for step in (-1, 0, 1))
    dip = (right - left) ** 2 / (8 * (left - 2 * middle + right).clip(min=1))
    return np.asarray(curves.min(1) - dip * (at == inner))


def fitted(task: Task, total: NDArray[np.int64], source: Source) -> Calibration | None:
    """The task's calibration, improved by what the summed `trials` show."""
    from scipy.interpolate import RectBivariateSpline

    if total[0] < FEWEST_ROWS or total.min() < 0:
        return task.calibration
    direction, amounts = (each.numpy() for each in _grid(task))
    surface = RectBivariateSpline(_LOG_SCALES, amounts, total[1:].reshape(-1, len(amounts)) * _UNIT)
    log_scales, moves = (
        np.linspace(own[0], own[-1], _FINE * (len(own) - 1) + 1).round(9) for own in (_LOG_SCALES, amounts)
    )
    # Of even classes the threshold stays at a half, unless moving it is worth a second number.
    is_even = task.calibration is None and task.imbalance() < math.log(2)
    scaled, moved = log_scales[:, None] != 0, moves != 0
    cost = _EVIDENCE * (1.0 * scaled + moved if is_even else scaled | moved)
    if not is_even:
        cost = cost + np.where(scaled & ~moved, np.inf, 0)
    if source == "training":  # a model is always too sure of these rows to be told that it may be surer
        cost = cost + np.where(log_scales[:, None] > 0, np.inf, 0)
    row, column = np.unravel_index((surface(log_scales, moves) + cost).argmin(), cost.shape)
    scale, before = math.exp(log_scales[row]), np.array(task.calibration.shift if task.calibration else 0.0)
    shift = scale * before + moves[column] * direction
    return Calibration(scale=round(scale, 6), shift=tuple(shift.round(6).tolist()), fitted_on=source)
