"""The best split of each node, from its sums of gradients and Hessians by bin (Chen and Guestrin 2016)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.trees.bins import MOST_BINS
from unskew.trees.forest import Forest

Floats = NDArray[np.float64]

Sums = NDArray[np.int64] | Floats

TOLL = 0.8  # on a split, in gains of one at random, for each e-fold of its rivals

_LOG_FACTORIALS = np.log(np.arange(MOST_BINS + 1).clip(min=1)).cumsum()


class Splits(NamedTuple):
    gains: Floats  # [nodes]; at most 0 where no split is worth making
    columns: NDArray[np.int64]  # [nodes]
    rights: NDArray[np.bool_]  # [nodes, MOST_BINS]
    left: Floats  # [nodes, 2]: the left child's gradient and Hessian


class NodeNoise(NamedTuple):
    """What the guard has put under some nodes' histograms."""

    variances: Floats  # [nodes]: in each bin, in whole steps
    possible: NDArray[np.bool_]  # [nodes, bins]: those that the splits above have left to the node

    def reconciled(self, sums: Sums, offsets: NDArray[np.int64]) -> Floats:
        """The nearest sums [nodes, 2, bins] in which all columns of a node hold the same rows."""
        possible = self.possible[:, None]
        totals, counts = (np.add.reduceat(own, offsets[:-1], 2) for own in (sums * possible, possible * 1))
        weights = 1 / counts.clip(min=1)
        whole = (totals * weights).sum(2, keepdims=True) / weights.sum(2, keepdims=True)
        return np.asarray((sums + ((whole - totals) * weights).repeat(np.diff(offsets), 2)) * possible)


class Splitter:
    """A split is a cut in an order of a column's bins.

    Numbers have their own order, with the gaps at either end. Categories go by their leaf values, among
    which the best subset is a cut (Fisher 1958).
    """

    def __init__(self, forest: Forest) -> None:
        offsets, ordered = forest.offsets, forest.bins.ordered.numpy()
        sizes = np.diff(offsets)
        own = [(column, np.arange(size)) for column, size in enumerate(sizes)]
        gaps_first = [(c, np.roll(bins, 1)) for c, bins in own if 1 < ordered[c] < len(bins)]
        orders = [*own, *gaps_first]
        self._columns = np.concatenate([np.full(len(bins), column) for column, bins in orders])
        self._bins = np.concatenate([bins for _, bins in orders])
        lengths = np.array([len(bins) for _, bins in orders])
        self._orders = np.repeat(np.arange(len(orders)), lengths)
        self._firsts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        self._places = offsets[self._columns] + self._bins
        self._ends = np.repeat(np.cumsum(lengths), lengths)
        self._is_free = ordered[self._columns] == 1

    def __call__(
        self,
        sums: Sums,
        units: Floats,
        least: Floats,
        l2: Floats,
        toll: Floats,
        noise: NodeNoise | None = None,
    ) -> Splits:
        """`sums` are [nodes, 2, bins], in `units` [nodes, 2]. A child needs a Hessian of `least` [nodes].

        The best of many splits gains by chance alone, so each pays `toll` times the log of its rivals.
        Noise gains too, the more the more bins lie on both sides, and is paid for likewise.
        """
        nodes, order = np.arange(len(sums)), self._order(sums, units, least)
        ordered = np.take_along_axis(sums, self._places[order][:, None], 2)
        running = ordered.cumsum(2)
        before = np.pad(running, ((0, 0), (0, 0), (1, 0)))[..., self._firsts]
        whole = running[..., np.count_nonzero(self._orders == 0) - 1, None]
        left, right = (side * units[..., None] for side in (running - before, whole - running + before))
        gains = _score(left, l2) + _score(right, l2) - _score(whole * units[..., None], l2)
        if noise is None:
            gains -= toll[:, None] * self._rivals(*self._held(ordered[:, 1] > 0))
        else:
            before, of_all = self._held(np.take_along_axis(noise.possible, self._places[order], 1))
            variances = (
                (noise.variances * units[:, 0] ** 2)[:, None] * before * (1 - before / of_all.clip(min=1))
            )
            by_noise = variances * sum(1 / (side[:, 1].clip(min=0) + l2[:, None]) for side in (left, right))
            gains -= (toll[:, None] + TOLL * by_noise) * self._rivals(before, of_all) + by_noise
        gains[np.minimum(left[:, 1], right[:, 1]) < least[:, None]] = -np.inf
        best = gains.argmax(1)
        rights = np.zeros((len(sums), MOST_BINS), bool)
        node, place = np.nonzero(
            (self._orders == self._orders[best, None]) & (np.arange(len(self._orders)) > best[:, None])
        )
        rights[node, self._bins[order[node, place]]] = True
        return Splits(gains[nodes, best], self._columns[best], rights, left[nodes, :, best])

    def _held(self, held: NDArray[np.bool_]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each cut, how many of these bins lie to its left, and how many its column has."""
        running = np.pad(held.cumsum(1), ((0, 0), (1, 0)))
        return running[:, 1:] - running[:, self._firsts], running[:, self._ends] - running[:, self._firsts]

    def _rivals(self, left: NDArray[np.int64], whole: NDArray[np.int64]) -> Floats:
        """The log of how many splits are like each: a number's cuts, or the subsets of as many categories."""
        left = np.where(self._is_free, left, np.minimum(whole, 1))
        return np.asarray(_LOG_FACTORIALS[whole] - _LOG_FACTORIALS[left] - _LOG_FACTORIALS[whole - left])

    def _order(self, sums: Sums, units: Floats, least: Floats) -> NDArray[np.intp]:
        """A category with few rows in the node is taken to be like the node."""
        order, free = np.tile(np.arange(len(self._places)), (len(sums), 1)), np.flatnonzero(self._is_free)
        if len(free):
            whole = sums[..., self._places[self._orders == 0]].sum(2, keepdims=True) * units[..., None]
            own = sums[..., self._places[free]] * units[..., None]
            beyond = own[:, 0] - own[:, 1] * whole[:, 0] / np.maximum(whole[:, 1], 1e-30)
            values = beyond / (own[:, 1].clip(min=0) + least[:, None])
            order[:, free] = free[np.lexsort((values, np.broadcast_to(self._orders[free], values.shape)))]
        return order


def _score(sums: Floats, l2: Floats) -> Floats:
    return np.asarray(sums[:, 0] ** 2 / (sums[:, 1].clip(min=0) + l2[:, None]))
