"""An ensemble of trees, and the one float32 vector as which it is sent and stored.

The vector is a header, the bins, the starting outputs, and then the trees, so that growing only appends.
Every tree is stored as if it were full: node i has the children 2i and 2i + 1 in the next level, and a node
that was not split sends all rows to the left.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.errors import BadMessage
from unskew.trees.bins import MOST_BINS, Bins, picked

FORMAT = 1
MOST_DEPTH = 10
SPLIT = 1 + MOST_BINS // 16  # values of one split: its column, then which bins go right, 16 to a value
_HEADER = 6


def packed_splits(columns: NDArray[np.int64], rights: NDArray[np.bool_]) -> NDArray[np.float32]:
    """From columns [...] and rights [..., MOST_BINS] to [..., SPLIT]."""
    words = np.packbits(rights, axis=-1, bitorder="little").view("<u2")
    return np.concatenate([columns[..., None], words], -1).astype(np.float32)


def unpacked_splits(
    splits: NDArray[np.float32], n_columns: int
) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    if not ((splits >= 0) & (splits < 2**16)).all() or (splits[..., 0] >= n_columns).any():
        raise BadMessage("a tree's split is out of range")
    words = np.ascontiguousarray(splits[..., 1:], "<u2")
    return splits[..., 0].astype(np.int64), np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")


@dataclass(frozen=True)
class Forest:
    """Each round adds one tree to each of the last `grown` outputs."""

    vector: Tensor
    bins: Bins
    start: Tensor  # [outputs]
    grown: int
    depth: int
    trees: Tensor  # [rounds, grown, values of a tree]: its splits level by level, and then its leaves

    @classmethod
    def bare(cls, bins: Bins, start: Tensor, grown: int, depth: int) -> Forest:
        header = torch.tensor([FORMAT, len(bins.edges), len(bins.marks), len(start), grown, depth])
        edges = bins.edges.nan_to_num(posinf=0).flatten()  # every value of a model is finite
        parts = [header, bins.starts, bins.ordered, edges, bins.marks, start]
        return cls.read(torch.cat([part.float() for part in parts]))

    @classmethod
    def read(cls, vector: Tensor) -> Forest:
        """Whatever passes gives an answer for every row."""
        if vector.dtype != torch.float32 or vector.ndim != 1 or len(vector) < _HEADER:
            raise BadMessage("these are not trees")
        if not vector.isfinite().all():
            raise BadMessage("the trees hold a value that is not finite")
        version, columns, inputs, outputs, grown, depth = map(int, vector[:_HEADER].tolist())
        if version != FORMAT:
            raise BadMessage(f"the trees are not in format {FORMAT}; upgrade unskew to read them")
        sizes = [_HEADER, columns + 1, columns, columns * MOST_BINS, inputs, outputs]
        if not (0 < columns <= inputs and 0 < grown <= outputs and 0 < depth <= MOST_DEPTH):
            raise BadMessage("the trees' header is out of range")
        each, rest = (2**depth - 1) * SPLIT + 2**depth, len(vector) - sum(sizes)
        if rest < 0 or rest % (grown * each):
            raise BadMessage("the trees are cut short")
        _, starts, ordered, edges, marks, start, trees = vector.split([*sizes, rest])
        starts = starts.long()
        if (starts[0], starts[-1]) != (0, inputs) or starts.diff().min() < 1:
            raise BadMessage("the trees' columns are out of order")
        unused = torch.arange(MOST_BINS) >= ordered.clamp(1, MOST_BINS)[:, None] - 1
        edges = edges.view(columns, MOST_BINS).masked_fill(unused, torch.inf)
        bins = Bins(starts, edges, marks.clamp(0, MOST_BINS).long())
        return cls(vector, bins, start, grown, depth, trees.view(-1, grown, each))

    def __len__(self) -> int:
        return len(self.trees)

    def with_round(self, splits: NDArray[np.float32], leaves: NDArray[np.float64]) -> Forest:
        """`splits` are [grown, 2^depth - 1, SPLIT], and `leaves` [grown, 2^depth]."""
        trees = np.concatenate([splits.reshape(self.grown, -1), leaves], 1, dtype=np.float32)
        return self.with_values(torch.from_numpy(trees).flatten())

    def with_values(self, tail: Tensor) -> Forest:
        """With more rounds, as the vector holds them."""
        if len(tail) % self.trees.shape[1:].numel() or not tail.isfinite().all():
            raise BadMessage("the trees are cut short, or not finite")
        vector = torch.cat([self.vector, tail])
        trees = vector[len(self.vector) - self.trees.numel() :].view(-1, *self.trees.shape[1:])
        return replace(self, vector=vector, trees=trees)

    def first(self, rounds: int) -> Forest:
        return Forest.read(self.vector[: len(self.vector) - self.trees[rounds:].numel()])

    def round(self, number: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """As `with_round` took it."""
        return self._apart(self.trees[number])

    def _apart(self, trees: Tensor) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        splits, leaves = np.split(trees.numpy(), [-(2**self.depth)], 1)
        return splits.reshape(len(trees), 2**self.depth - 1, SPLIT), leaves

    def routes(self, first: int = 0, end: int | None = None) -> Routes:
        """Of these rounds."""
        splits, leaves = self._apart(self.trees[first:end].flatten(0, 1))
        columns, rights = unpacked_splits(splits, len(self.bins.edges))
        levels = [slice(2**level - 1, 2 ** (level + 1) - 1) for level in range(self.depth)]
        return Routes(
            [torch.from_numpy(columns[:, level].ravel()) for level in levels],
            [torch.from_numpy(rights[:, level].ravel()) for level in levels],
            torch.tensor(leaves.ravel()),
        )

    @property
    def offsets(self) -> NDArray[np.int64]:
        return self.bins.offsets


@dataclass(frozen=True)
class Routes:
    """Some trees side by side, level by level, so that rows go down all of them at once."""

    columns: list[Tensor]  # [trees * nodes]
    rights: list[Tensor]  # [trees * nodes * MOST_BINS]
    leaves: Tensor  # [trees * leaves]

    def values(self, codes: Tensor) -> Tensor:
        """What each tree gives [n, trees] to rows in these bins [n, columns]."""
        nodes = torch.arange(len(self.columns[0]), device=codes.device).expand(codes.shape[0], -1)
        for columns, rights in zip(self.columns, self.rights, strict=True):
            places = torch.add(codes.gather(1, picked(columns, nodes)), nodes, alpha=MOST_BINS)
            nodes = torch.add(picked(rights, places).long(), nodes, alpha=2)
        return picked(self.leaves, nodes)
