"""The histograms that the server has of a level's nodes, and what follows from them without asking."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.errors import BadMessage
from unskew.trees.forest import SPLIT, unpacked_splits
from unskew.trees.queries import Level
from unskew.trees.splits import Floats, NodeNoise, Sums
from unskew.trees.sums import Ints, apart

_ABSURD = 50.0  # deviations of the noise


@dataclass(frozen=True)
class OpenNodes:
    """The nodes of a level that have histograms [nodes, 2, bins]. Only the smaller child's is asked for."""

    level: int
    places: Ints
    histograms: Sums
    noise: NodeNoise
    offsets: Ints
    deviation: float  # of the noise in a histogram that was asked for

    @classmethod
    def first(cls, query: Level, total: Ints, deviation: float) -> OpenNodes:
        """The roots, or both children of each."""
        places, offsets, level = query.nodes, query.forest.offsets, query.splits.shape[1]
        possible = (
            _reaching(places, query.splits, offsets) if level else np.ones((len(places), offsets[-1]), bool)
        )
        noise = NodeNoise(np.full(len(places), deviation**2), possible)
        return cls(level, places, _checked(total, offsets, deviation), noise, offsets, deviation)

    @property
    def trees(self) -> Ints:
        return self.places >> self.level

    @cached_property
    def best_sums(self) -> Sums:
        return self.noise.reconciled(self.histograms, self.offsets) if self.deviation else self.histograms

    @property
    def totals(self) -> Sums:
        """[nodes, 2]: each node's gradient and Hessian."""
        return np.asarray(self.best_sums[..., : self.offsets[1]].sum(2))

    def parents(self) -> OpenNodes:
        """Of nodes that come in pairs."""
        (variances, possible), sums = self.noise, self.best_sums
        noise = NodeNoise(variances[::2] + variances[1::2], possible[::2] | possible[1::2])
        return replace(
            self,
            level=self.level - 1,
            places=self.places[::2] >> 1,
            histograms=sums[::2] + sums[1::2],
            noise=noise,
        )

    def children(
        self, opened: NDArray[np.bool_], splits: NDArray[np.float32], smaller: Ints, total: Ints
    ) -> OpenNodes:
        own, places = _checked(total, self.offsets, self.deviation), np.append(smaller, smaller ^ 1)
        noise = NodeNoise(
            np.append(np.zeros(len(smaller)), self.noise.variances[opened]) + self.deviation**2,
            np.tile(self.noise.possible[opened], (2, 1)) & _reaching(places, splits, self.offsets),
        )
        histograms: NDArray[Any] = np.concatenate([own, self.histograms[opened] - own])
        return replace(self, level=self.level + 1, places=places, histograms=histograms, noise=noise)


def next_roots(
    levels: Sequence[OpenNodes], splits: NDArray[np.float32], leaves: Floats, hessians: Floats
) -> OpenNodes:
    """The roots' histograms as they will be, to first order, once these `leaves` [grown, 2^depth] are added.

    A row's gradient moves by its Hessian times its leaf, which is the sum of what each node above adds to
    its parent's mean. What a split adds whose children have no histograms is known only in its own column.
    The leaves are in steps of the gradient for a step of the Hessian.
    """

    def means(level: int) -> Floats:
        sums, weights = (
            own.reshape(len(leaves) << level, -1).sum(1) for own in (leaves * hessians, hessians)
        )
        return np.asarray(sums / weights.clip(min=1e-30))

    roots = levels[0]
    moves = np.zeros((len(leaves), roots.offsets[-1]))
    for nodes, below in pairwise(levels):
        places, level = nodes.places, nodes.level
        own, above = means(level)[places, None], means(level - 1)[places >> 1, None] if level else 0.0
        in_column, sides = _sides(splits[:, 2**level - 1 : 2 ** (level + 1) - 1], places, nodes.offsets)
        in_column &= ~np.isin(2 * places, below.places)[:, None]
        values = np.where(in_column, means(level + 1)[2 * places[:, None] + sides], own)
        np.add.at(moves, nodes.trees, nodes.best_sums[:, 1] * (values - above))
    gradients, curvatures = roots.best_sums.transpose(1, 0, 2)
    return replace(roots, histograms=np.stack([gradients + moves[roots.places], curvatures], 1))


def _sides(
    splits: NDArray[np.float32], places: Ints, offsets: Ints
) -> tuple[NDArray[np.bool_], NDArray[np.uint8]]:
    """Of a level's `splits`, [nodes, bins]: whether a bin is of the column, and whether it goes right."""
    columns, rights = unpacked_splits(splits.reshape(-1, SPLIT)[places], len(offsets))
    owners = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    return owners == columns[:, None], rights[:, np.arange(len(owners)) - offsets[owners]]


def _reaching(places: Ints, splits: NDArray[np.float32], offsets: Ints) -> NDArray[np.bool_]:
    """[nodes, bins]: the bins whose rows can reach these nodes, by the `splits` of the level above."""
    in_column, sides = _sides(splits, places >> 1, offsets)
    return np.asarray(~in_column | (sides == places[:, None] % 2))


def _checked(total: Ints, offsets: Ints, deviation: float) -> Ints:
    """Histograms [nodes, 2, bins]. But for the noise, every column of a node must hold the same rows."""
    histograms, room = apart(total.reshape(-1, offsets[-1])), _ABSURD * deviation
    by_column = np.add.reduceat(histograms, offsets[:-1], 2)
    if (histograms[:, 1] < -room).any() or (abs(by_column - by_column[..., :1]) > 16 * room).any():
        raise BadMessage("no rows could have these histograms")
    return histograms
