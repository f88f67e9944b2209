"""A large model's rehearsal, with most of its weights left out of the vector that travels.

What a round sends, and what it keeps in memory, is a line in the number of weights. So two small numbers give
the figures for any, without the arithmetic that takes a real round its time.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from unskew.client.training.briefing import Briefing
from unskew.models.flat import FlatModel
from unskew.server.training.loop import Training
from unskew.strategies.parts.corrections import CrossLayer
from unskew.strategies.rounds.summed import NARROW_FROM
from unskew.strategies.state import State

LARGE = 2**21  # weights
POINTS = (2**14, 2**18)  # weights that stand in for all the large tensors
_WIDTH = 64
_ALONG_THE_LINE = ("bytes_up", "bytes_down", "memory_server", "memory_site")


def can_thin(run: Training) -> bool:
    """Not where the method takes single layers from the vector, or single rows' gradients by layer."""
    method = run.plan.method
    pairs_layers = any(isinstance(part, CrossLayer) for part in method.corrections)
    by_layer = pairs_layers or method.refit or method.replacement or run.job.guarantee
    return run.plan.facts.n_params > LARGE and not by_layer


def thin(run: Training, briefing: Briefing, weights: int) -> int:
    """In place, at the server and the sites alike, so that the plan stays. Returns how many it left out."""
    whole = run.plan.facts.n_params
    for model, facts in (run.model, run.plan.facts), (briefing.model, briefing.plan.facts):
        spare = torch.zeros(_WIDTH, weights // _WIDTH, device=model.device, requires_grad=True)
        model.train_only({"spare": spare} | _kept(model))
        object.__setattr__(facts, "n_params", sum(map(math.prod, model.shapes)))
    briefing.copy.n_params = run.plan.facts.n_params
    params, buffers = (vector.cpu() for vector in run.model.read())
    run.state = State(
        params, buffers, values=run.state.values, shapes=run.model.shapes, names=run.model.names
    )
    return whole - run.plan.facts.n_params + weights


def _kept(model: FlatModel) -> dict[str, torch.Tensor]:
    """The small tensors, which travel in wider words; and the first, to take a gradient through all norms."""
    tensors = enumerate(zip(model.names, model.trainable, strict=True))
    return {name: own for at, (name, own) in tensors if own.numel() < NARROW_FROM or (model.norms and not at)}


def extrapolated(fewer: dict[str, Any], more: dict[str, Any], weights: int) -> dict[str, Any]:
    """From the figures at the two `POINTS`."""
    steps = (weights - POINTS[0]) / (POINTS[1] - POINTS[0])
    return fewer | {key: round(fewer[key] + steps * (more[key] - fewer[key])) for key in _ALONG_THE_LINE}
