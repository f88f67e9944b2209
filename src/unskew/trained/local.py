"""A model recalibrated to one site's rows. It is worked out there, and stays there, in local.json.

Only the level moves: an intercept for each class, a number's mean, or the hazard. The change is kept if it
lowers the deviance by more than 2 for each parameter, which is when it would win in cross-validation.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor, nn

from unskew.base.files import write_atomically
from unskew.data.samples import Samples
from unskew.data.schema import Calibration, Schema
from unskew.data.targets.regression import Quantity
from unskew.data.targets.survival import EVENTS_PER_INTERVAL, MOST_INTERVALS, EventTime
from unskew.errors import InputError
from unskew.tasks import task_of
from unskew.tasks.survival import Survival
from unskew.tasks.task import all_outputs
from unskew.trained.formula import Formula

LOCAL = "local.json"
RECALIBRATED = ("classification", "regression", "survival")


class Recalibration(BaseModel):
    """What takes the place of the federation's. With neither, the federation's model was as good here."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    format: Literal[1] = 1
    calibration: Calibration | None = None
    target: Quantity | EventTime | None = None

    def applied(self, schema: Schema) -> Schema:
        return schema.model_copy(update={name: own for name, own in self if own and name != "format"})


def save_local(folder: Path, schema: Schema, model: nn.Module, parts: list[Samples]) -> None:
    task = task_of(schema)
    outputs = torch.cat([task.calibrated(all_outputs(model, own, task.width)) for own in parts])
    y, sound = torch.cat([own.y for own in parts]), outputs.isfinite().all(1)
    found = _recalibrated(schema, model, outputs[sound], y[sound]) if sound.any() else Recalibration()
    write_atomically(folder / LOCAL, found.model_dump_json(indent=2) + "\n")


def localised(folder: Path, schema: Schema) -> Schema:
    if schema.task not in RECALIBRATED:
        raise InputError(f"A model for {schema.task} has no recalibration for a site; leave --local out.")
    try:
        local = Recalibration.model_validate_json((folder / LOCAL).read_bytes())
    except FileNotFoundError:
        raise InputError(
            f"{folder} has no {LOCAL}. --local needs the folder of a site that took part, the --out of"
            " `unskew join`, since a site's recalibration never leaves it."
        ) from None
    except (OSError, ValidationError):
        raise InputError(f"{folder / LOCAL} is damaged, or from a newer unskew. Restore it.") from None
    return local.applied(schema)


def _recalibrated(schema: Schema, model: nn.Module, outputs: Tensor, y: Tensor) -> Recalibration:
    is_relative = isinstance(model, Formula) and bool(model.is_relative)  # it has no level of its own
    if isinstance(schema.target, Quantity):
        is_count = isinstance(model, Formula) and bool(model.is_count)
        target, gain = _mean(schema.target, outputs[:, 0], y[:, 0].double(), is_count)
        return Recalibration(target=target if gain > 2 or is_relative else None)
    if isinstance(schema.target, EventTime) and is_relative and y[:, 1].any() and y[:, 0].any():
        return Recalibration(target=_hazard(outputs[:, 0].exp().numpy(), *y[:, :2].numpy().T))
    task = task_of(schema)
    shift, gain = _hazard_shift(task, outputs[:, 0], y) if isinstance(task, Survival) else _shifts(outputs, y)
    if gain <= 2 * max(len(shift) - 1, 1) and not is_relative:
        return Recalibration()
    before = schema.calibration or Calibration(shift=(0.0,) * len(shift))
    moved = (shift + shift.new_tensor(before.shift)).clamp(-200, 200)
    return Recalibration(calibration=before.model_copy(update={"shift": tuple(moved.tolist())}))


def _shifts(logits: Tensor, y: Tensor) -> tuple[Tensor, float]:
    """Until each class is expected as often as it occurs. One that never does keeps up to half a row."""
    counts, chances = y.bincount(minlength=logits.shape[1]).double(), logits.softmax(1).clamp(min=1e-100)
    wanted, factors = (
        torch.where(counts > 0, counts, chances.sum(0).clamp(1e-9, 0.5)),
        torch.ones_like(counts),
    )
    for _ in range(500):
        factors, before = (
            wanted / wanted.sum() * len(y) / ((chances @ factors).reciprocal() @ chances),
            factors,
        )
        if (factors / before - 1).abs().max() < 1e-8:
            break
    shift = factors.log()
    plain, shifted = (
        nn.functional.cross_entropy(own, y, reduction="sum") for own in (logits, logits + shift)
    )
    return shift, 2 * float(plain - shifted)


def _mean(target: Quantity, outputs: Tensor, y: Tensor, is_count: bool) -> tuple[Quantity, float]:
    if is_count:
        observed, expected = (float((own * target.std + target.mean).sum()) for own in (y, outputs))
        ratio, gain = _rate_ratio(observed, expected)
        return Quantity(mean=target.mean * ratio, std=target.std * ratio), gain
    errors = y - outputs
    gain = len(y) * math.log(
        (float(errors.square().mean()) + 1e-300) / (float(errors.var(correction=0)) + 1e-300)
    )
    return Quantity(mean=target.mean + target.std * float(errors.mean()), std=target.std), gain * (len(y) > 4)


def _hazard_shift(task: Survival, outputs: Tensor, y: Tensor) -> tuple[Tensor, float]:
    expected = outputs.clamp(max=80).exp().numpy() @ task.expected(y[:, 0].double().numpy())
    ratio, gain = _rate_ratio(float(y[:, 1].sum()), float(expected))
    return torch.tensor([math.log(ratio)]).double(), gain


def _rate_ratio(observed: float, expected: float) -> tuple[float, float]:
    """And what it takes off the Poisson deviance."""
    expected = max(expected, 1e-9)
    ratio = (observed if observed > 1e-6 else min(0.5, expected)) / expected
    return ratio, 2 * (observed * math.log(ratio) - (ratio - 1) * expected)


def _hazard(risks: np.ndarray, times: np.ndarray, events: np.ndarray) -> EventTime:
    """Constant within intervals of about as many events each."""
    ended = times[events == 1]
    count = int(np.clip(len(ended) // EVENTS_PER_INTERVAL, 1, MOST_INTERVALS))
    inner = np.unique(np.quantile(ended, np.arange(1, count) / count, method="lower"))
    ends = np.append(inner[(inner > 0) & (inner < ended.max())], times.max())
    exposure = np.diff([risks @ np.minimum(times, end) for end in ends], prepend=0)
    hazards = np.bincount(np.searchsorted(ends, ended), minlength=len(ends)) / exposure
    return EventTime(ends=tuple(ends.tolist()), hazards=tuple(hazards.tolist()), events=len(ended))
