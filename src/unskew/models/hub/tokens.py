"""Tokenised texts, held end to end and padded only a batch at a time."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from unskew.data.samples import Inputs

PAD = -1  # fills a batch's shorter rows; it is no tokeniser's id
_AT_ONCE = 2048  # tokens in one pass through the model
_WORTH_A_PASS = 64  # padding tokens that cost as much as starting another
PROBES = (
    "The parcel has not arrived, and nobody answers the phone.",
    "Mild pain in the left knee since March; no swelling.",
    "Can I change the date of my appointment?",
    "Prices rose by 3% in the second quarter.",
)


@dataclass(frozen=True, eq=False)
class Tokens(Inputs):
    """Row i is `lengths[i]` of the `ids`, from `starts[i]`."""

    ids: Tensor
    starts: Tensor
    lengths: Tensor
    most_rows: int | None = None

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]]) -> Self:
        ids, counts = array("i"), []
        for row in rows:
            ids.extend(row)
            counts.append(len(row))
        lengths = torch.tensor(counts, dtype=torch.long)
        return cls(torch.from_numpy(np.array(ids, np.int32)), lengths.cumsum(0) - lengths, lengths)

    def fetch(self, indices: Tensor) -> Tensor:
        lengths = self.lengths[indices.cpu(), None]
        places = torch.arange(int(lengths.max()) if len(lengths) else 0)
        ids = self.ids[self.starts[indices.cpu(), None] + places.minimum(lengths - 1)]
        return ids.long().masked_fill_(places >= lengths, PAD)

    def joined(self, others: Sequence[Self]) -> Self:
        parts = (self, *others)
        ids, lengths = torch.cat([part.ids for part in parts]), torch.cat([part.lengths for part in parts])
        return replace(self, ids=ids, starts=lengths.cumsum(0) - lengths, lengths=lengths)


def alike(lengths: Sequence[int]) -> Iterator[tuple[slice, int]]:
    """Runs of these falling lengths, with the longest of each, that waste little work on padding."""
    start = 0
    for row, length in enumerate(lengths):
        is_full = (row - start + 1) * lengths[start] > _AT_ONCE
        saved = (lengths[start] - length) * (len(lengths) - row)
        if row > start and (is_full or (saved > _WORTH_A_PASS and length < 0.8 * lengths[start])):
            yield slice(start, row), lengths[start]
            start = row
    yield slice(start, None), lengths[start]
