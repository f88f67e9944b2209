"""A dense network's gradient in factors: a layer's is its `errors` transposed times its `inputs`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

Shapes = Sequence[tuple[int, ...]]


class Signal(NamedTuple):
    inputs: Tensor  # [rows, inputs + 1]; the last is 1, for the bias
    errors: Tensor  # [rows, outputs]


def layers(vector: Tensor, shapes: Shapes) -> list[Tensor]:
    """Each [outputs, inputs + 1], with the bias last. `shapes` may be those of the first layers only."""
    sizes = [math.prod(shape) for shape in shapes]
    pieces = vector[: sum(sizes)].split(sizes)
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return [torch.cat([weight.view(len(bias), -1), bias[:, None]], 1) for weight, bias in pairs]


def spreads(rows: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """For each hidden layer, the deviation of what each unit gets from these rows."""
    found = []
    for weight in weights[:-1]:
        sums = pad(rows, (0, 1), value=1.0) @ weight.T
        found.append(sums.std(0) + 1e-9)
        rows = sums.relu()
    return found


def signals(
    rows: Tensor, weights: Sequence[Tensor], slope: Callable[[Tensor], Tensor], widths: Sequence[Tensor]
) -> list[Signal]:
    """Backpropagation in which each hidden unit opens over its width, and not at once.

    Most of what a gradient tells of a row lies in which units are open, and a step has no derivative.
    """
    inputs, gates = [pad(rows, (0, 1), value=1.0)], []
    for weight, width in zip(weights[:-1], widths, strict=True):
        sums = inputs[-1] @ weight.T
        gates.append(torch.sigmoid(sums * (1 / width)))
        inputs.append(pad(sums.relu(), (0, 1), value=1.0))
    errors = [slope(inputs[-1] @ weights[-1].T)]
    for weight, gate in zip(weights[:0:-1], gates[::-1], strict=True):
        errors.insert(0, errors[0] @ weight[:, :-1] * gate)
    return list(map(Signal, inputs, errors))
