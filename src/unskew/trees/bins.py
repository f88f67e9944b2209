"""The few bins that trees tell apart in each column."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MOST_BINS = 128  # of one column; a power of two


@dataclass(frozen=True)
class Bins:
    """A row is in the bin that its raised flag names, and else in the one that its number falls into."""

    starts: Tensor  # [columns + 1] int64: each column's first input, and then the number of inputs
    edges: Tensor  # [columns, MOST_BINS] float32: rising, and then infinite; bin b ends at edge b
    marks: Tensor  # [inputs] int64: for a flag with a bin, that bin plus 1; else 0

    @property
    def ordered(self) -> Tensor:
        """How many of each column's bins are ranges of its number. They come first."""
        return self.edges.isfinite().sum(1) + 1

    @property
    def sizes(self) -> Tensor:
        columns = torch.repeat_interleave(self.starts.diff())
        return self.ordered.scatter_reduce(0, columns, self.marks, "amax")

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Where each column's bins begin in a histogram, and then its length."""
        return np.concatenate([[0], self.sizes.cumsum(0).numpy()])

    def codes(self, inputs: Tensor) -> Tensor:
        """Each row's bins [n, columns], by operations that ONNX has too."""
        values, edges = inputs.index_select(1, self.starts[:-1]), self.edges.flatten()
        first = torch.arange(len(self.edges), device=inputs.device) * MOST_BINS
        place = first.expand_as(values)
        for power in reversed(range(MOST_BINS.bit_length() - 1)):  # a binary search
            place = torch.add(place, (values > picked(edges[2**power - 1 :], place)).long(), alpha=2**power)
        running = ((inputs > 0.5) * self.marks.float()).cumsum(1).index_select(1, self.starts[1:] - 1)
        marked = (running - torch.nn.functional.pad(running[:, :-1], (1, 0))).long()
        return torch.where(marked > 0, marked.clamp(max=MOST_BINS) - 1, place - first)


def picked(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, in a third of the time."""
    return values.index_select(0, places.flatten()).view(places.shape)
