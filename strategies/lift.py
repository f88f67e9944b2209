"""The favour that a plan's training shows to rare classes."""

from __future__ import annotations

import torch

from unskew.data.schema import Calibration, Schema
from unskew.strategies.parts.objectives import site_loss
from unskew.strategies.plan import Plan
from unskew.tasks import task_of
from unskew.tasks.loss import Loss


def without_lift(plan: Plan, schema: Schema) -> Calibration | None:
    """What undoes the favour that training showed to some classes, if it showed any."""
    if not (schema.classes and schema.counts):
        return None
    shares = task_of(schema).start()
    loss = site_loss(plan.method.objective, shares.exp() * plan.facts.rows, shares.exp(), Loss())
    shift = shares * plan.method.loop.evens_classes + (0 if loss.shift is None else loss.shift)
    shift = shift - (0 if loss.weight is None else loss.weight.clamp(min=1e-6).log())
    shift = (shift - shift.max()).clamp(min=-50)
    return Calibration(shift=tuple(torch.round(shift, decimals=6).tolist())) if shift.min() < -0.1 else None
