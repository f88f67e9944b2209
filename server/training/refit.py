"""The server's part in a refit: two private sums, a solve, and a choice."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from unskew.base.text import listed
from unskew.errors import InputError
from unskew.models.build import last_linear
from unskew.models.flat import FlatModel
from unskew.queries import RefitMoments, RefitTrials
from unskew.secagg.coordinator import SumFailed
from unskew.strategies import refit
from unskew.strategies.rounds.masked import by_weight
from unskew.sums.federation import Federation, Roster

log = logging.getLogger(__name__)

FEWEST_HIDDEN = 3  # sites whose numbers, added up, give none of them away


def head_of(model: FlatModel, n_classes: int) -> nn.Linear:
    layer = last_linear(model.module)
    if layer is None or layer.out_features != n_classes or not layer.weight.requires_grad:
        raise InputError("method.refit needs a model that ends in a linear layer that trains; remove it.")
    weights = [weight for _, weight in model.module.named_parameters(remove_duplicate=False)]
    if sum(weight is layer.weight for weight in weights) != 1:
        raise InputError(
            "method.refit replaces the last layer's weights, which in this model are tied to another layer's"
            " or computed from others; remove it."
        )
    if layer.in_features > refit.MAX_INPUTS:
        raise InputError(
            f"method.refit takes a last layer of at most {refit.MAX_INPUTS:,} inputs, and this one has"
            f" {layer.in_features:,}; remove it, or narrow the model."
        )
    return layer


def refitted(
    federation: Federation,
    counted: Collection[str],
    model: FlatModel,
    params: Tensor,
    buffers: Tensor,
    n_classes: int,
) -> tuple[Tensor, dict[str, Any]]:
    """The parameters with the last layer solved for, if that does better on validation rows; and a note.

    Both sums hold class counts, and the server knows those of the `counted` sites from the census. So the
    sums have one roster, which takes in no latecomer and may not lack just one or two of those sites.
    """
    layer = head_of(model, n_classes)
    tailor = by_weight(dict.fromkeys(counted, 1.0))

    def objection(left: Sequence[str]) -> str | None:
        missing = sorted(set(counted).difference(left))
        shown = f"sums without {listed(missing)} would show their class counts"
        return shown if 0 < len(missing) < FEWEST_HIDDEN else None

    try:
        over = Roster(set(federation.sites()) & set(counted), objection)
        moments, roster = federation.sum(RefitMoments(params=params, buffers=buffers), over, tailor)
        heads = refit.solve(moments)
        trials, _ = federation.sum(
            RefitTrials(params=params, buffers=buffers, heads=heads), Roster.whole(roster), tailor
        )
    except SumFailed as error:  # the trained model is worth more than its refit
        log.warning("Refit dropped: %s", error)
        return params, {"kept": False}
    verdict = refit.judge(trials, n_classes)
    if verdict is None:
        log.warning("Refit dropped: the sites have too few rows to keep any back for judging it.")
        return params, {"kept": False}
    scores = f"balanced accuracy on validation rows {verdict.before:.1%} to {verdict.after:.1%}"
    log.info("Refit %s: %s.", "kept" if verdict.head else "dropped", scores)
    if verdict.head:
        params = _with_head(model, params, layer, heads[verdict.head - 1] * verdict.scale)
    return params, {"kept": bool(verdict.head), "before": verdict.before, "after": verdict.after}


def _with_head(model: FlatModel, params: Tensor, layer: nn.Linear, head: Tensor) -> Tensor:
    model.write(params)
    layer.weight.data.copy_(head[: layer.in_features].T)
    if layer.bias is not None:
        layer.bias.data.copy_(head[-1])
    return model.read()[0].cpu()
