"""A site's part in a refit: sums over the inputs of the model's last linear layer."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from unskew.data.samples import Samples
from unskew.models.build import last_linear
from unskew.strategies import refit
from unskew.tasks.task import logits_in_batches


def _inputs(module: nn.Module, samples: Samples) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Batches of the last layer's inputs (with a 1 for its bias), the model's logits, and the labels."""
    layer, caught = last_linear(module), list[Tensor]()
    assert layer is not None
    with layer.register_forward_pre_hook(lambda _, args: caught.append(args[0])):
        for rows, logits in logits_in_batches(module, samples):
            h = caught[-1].cpu().double().reshape(len(rows), layer.in_features)
            caught.clear()
            yield (
                h if layer.bias is None else torch.cat([h, h.new_ones(len(h), 1)], 1),
                logits,
                samples.y[rows],
            )


def moments(module: nn.Module, samples: Samples, weights: Tensor) -> Tensor:
    total = torch.zeros((), dtype=torch.float64)
    for h, _, y in _inputs(module, samples):
        total = total + refit.moments(h, y, weights)
    return total


def trials(module: nn.Module, samples: Samples, weights: Tensor, heads: Tensor) -> Tensor:
    """How the trained head, and then each of `heads`, does on these rows."""
    total = torch.zeros(1 + len(heads), refit.trial_width(len(weights)), dtype=torch.float64)
    for h, logits, y in _inputs(module, samples):
        total += refit.trial(torch.cat([logits[None], h @ heads]), y, weights)
    return total
