"""Boosted trees as a module from inputs to outputs, so that whatever uses a network can use them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from unskew.errors import BadMessage
from unskew.trees.forest import Forest, Routes

_TREES_AT_ONCE = 16  # for the processor's cache
_MOST_PARTS = 12  # for the size of an exported graph


class Trees(nn.Module):
    """Its one weight, `forest`, is the vector of a `Forest`. It is empty until the bins are known."""

    def __init__(self, input_shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.inputs, self.width = math.prod(input_shape), width
        self.forest = nn.Parameter(torch.zeros(0))
        self._read: tuple[Forest, list[Routes]] | None = None

    def take(self, vector: Tensor) -> None:
        """Become these trees, or raise BadMessage."""
        if vector.dtype == self.forest.dtype and vector.cpu().equal(self.forest.detach().cpu()):
            return
        read, vector = None, vector.detach().cpu().clone()
        if vector.numel():
            forest = Forest.read(vector)
            if (len(forest.bins.marks), len(forest.start)) != (self.inputs, self.width):
                raise BadMessage("the trees are for other inputs or outputs")
            size = max(math.ceil(_TREES_AT_ONCE / forest.grown), math.ceil(len(forest) / _MOST_PARTS))
            read = forest, [forest.routes(first, first + size) for first in range(0, len(forest), size)]
        self.forest, self._read = nn.Parameter(vector), read

    def take_state(self, state: Mapping[str, Tensor]) -> str | None:
        """As `take`, for a state_dict. Returns why not, if it does not fit."""
        try:
            self.take(state.get("forest", torch.zeros(1)))
        except BadMessage as error:
            return str(error)
        return None

    def forward(self, inputs: Tensor) -> Tensor:
        """It works on the CPU, wherever the module is."""
        rows = inputs.shape[0]
        if self._read is None:
            return inputs.new_zeros(rows, self.width)
        forest, parts = self._read
        codes, total = forest.bins.codes(inputs.flatten(1).float().cpu()), torch.zeros(rows, forest.grown)
        for part in parts:
            total = total + part.values(codes).unflatten(1, (-1, forest.grown)).sum(1)
        return (forest.start + nn.functional.pad(total, (self.width - forest.grown, 0))).to(inputs.device)
