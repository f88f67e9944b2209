"""Rows whose input and target are made together, when a batch is drawn, and perhaps anew each time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unskew.data.samples import Batch, Inputs, as_tensor

Seeds = NDArray[np.int64] | None  # one for each row while training, and None while scoring
Load = Callable[[NDArray[Any], Seeds], tuple[Batch, Tensor | None]]

VALUES_AT_ONCE = 2**23  # of the inputs of one pass through a model


@dataclass(frozen=True, eq=False)
class Drawn(Inputs):
    """`load` gives the inputs of some of the `items`, and their targets unless `Samples.y` has those."""

    items: NDArray[Any]
    load: Load
    is_random: bool = False
    most_rows: int | None = None
    prefetch: bool = False

    def pair(self, indices: Tensor, rng: np.random.Generator | None) -> tuple[Batch, Tensor | None]:
        seeds = rng.integers(2**63, size=len(indices)) if rng and self.is_random else None
        return self.load(self.items[indices.cpu().numpy()], seeds)

    def fetch(self, indices: Tensor) -> Tensor:
        return as_tensor(self.pair(indices, None)[0])

    def only(self, rows: Tensor) -> Self:
        return replace(self, items=self.items[rows.numpy()])

    def joined(self, others: Sequence[Self]) -> Self:
        return replace(self, items=np.concatenate([part.items for part in (self, *others)]))
