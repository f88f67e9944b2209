"""The server's side of boosting. All that it learns of the rows comes through `total`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unskew.data.holdout import is_repetitive
from unskew.errors import BadMessage
from unskew.trees import sums
from unskew.trees.columns import InputGroup
from unskew.trees.forest import SPLIT, Forest, packed_splits
from unskew.trees.queries import Counts, Level, Question, Variety
from unskew.trees.search import find_bins
from unskew.trees.splits import Floats, Splitter
from unskew.trees.sums import FINE, Draw, Ints, apart

LEAST_IN_NODE = 10  # rows of the sample, were each as uncertain as can be
CROWD = 5.0  # and their squared gradients must be expected to add up to this many of the largest
TOLL = 0.8  # on a split, in gains of one at random, for each e-fold of its rivals
CUT_OFF = 0.01  # the share of the gradients' summed size that may lie beyond their reach
_SETTLING = 8  # sums, at most, to find the first reaches

Total = Callable[[Question], Ints]


@dataclass(frozen=True)
class Course:
    """What boosting carries from round to round, beside the trees. It is JSON."""

    reaches: list[list[float]]
    open: list[int]  # the outputs whose gradients are spread over enough rows for a tree
    validating: bool
    gained: float = 0.0  # in the validation rows' mean loss, since the best round
    best: int = 0  # rounds
    finished: bool = False


@dataclass(frozen=True)
class Booster:
    columns: Sequence[InputGroup]
    rows: int
    start: Tensor  # the outputs before any tree
    grown: int
    depth: int
    rate: float
    l2: float
    patience: int  # 0: no rows validate

    def begin(self, total: Total) -> tuple[Forest, Course]:
        """Find the bins, and the scale of the gradients."""
        inputs = sum(column.width for column in self.columns)
        bins = find_bins(self.columns, self.rows, lambda cells, length: total(Counts(cells, length, inputs)))
        forest, reaches = Forest.bare(bins, self.start, self.grown, self.depth), np.ones((self.grown, 2))
        validating = self.patience > 0 and not is_repetitive(total(Variety()))
        for _ in range(_SETTLING):
            query = self._roots(forest, Course(reaches.tolist(), [], validating))
            spread = Spread(reaches, total(query)[2:].reshape(-1, 2, 4))
            if (abs(np.log((reaches := spread.adapted()) / spread.reaches)) < 0.2).all():
                break
        return forest, Course(reaches.tolist(), spread.open(), validating)

    def round(self, forest: Forest, course: Course, total: Total, last: bool) -> tuple[Forest, Course]:
        """One more tree for each output; or, once they have stopped helping, the forest as it was at best."""
        query = self._roots(forest, course)
        histograms, (gain, rows), sizes = np.split(total(query), [query.cells, query.cells + 2])
        gained = course.gained + course.validating * gain * FINE / max(rows, 1)
        if gained >= 0 or not len(forest):
            course = replace(course, gained=0.0, best=len(forest))
        elif last or len(forest) - course.best >= self.patience:
            return forest.first(course.best), replace(course, finished=True)
        else:
            course = replace(course, gained=float(gained))
        spread = Spread(np.array(course.reaches), sizes.reshape(-1, 2, 4))
        forest = forest.with_round(*self._grow(query, histograms, spread, total))
        reaches, opened = spread.adapted().tolist(), spread.open()
        return forest, replace(course, reaches=reaches, open=opened, finished=last or not opened)

    def _roots(self, forest: Forest, course: Course) -> Level:
        draw = Draw(tuple(map(tuple, course.reaches)), course.validating)
        return Level(
            forest, draw, np.zeros((self.grown, 0, SPLIT), np.float32), np.array(course.open, np.int64)
        )

    def _grow(
        self, query: Level, first: Ints, spread: Spread, total: Total
    ) -> tuple[NDArray[np.float32], Floats]:
        """All trees of a round, a level at a time. Only the smaller child of a split is asked for."""
        forest, splitter, least = query.forest, Splitter(query.forest), spread.least
        units, l2 = spread.reaches / sums.LEVELS, self.l2 * least
        nodes, histograms, splits = query.nodes, _checked(first, forest), query.splits
        weights = np.zeros((self.grown, 2))  # of each node in the level
        weights[nodes] = histograms[..., : forest.offsets[1]].sum(2) * units[nodes]
        for level in range(self.depth):
            trees = nodes >> level
            best = splitter(histograms, units[trees], least[trees], l2[trees], TOLL * spread.noise[trees])
            made = best.gains > 0
            nodes, histograms, trees = nodes[made], histograms[made], trees[made]
            row, left = np.zeros((len(weights), SPLIT), np.float32), weights.copy()
            row[nodes], left[nodes] = packed_splits(best.columns, best.rights)[made], best.left[made]
            splits = np.concatenate([splits, row.reshape(self.grown, -1, SPLIT)], 1)
            weights = np.stack([left, weights - left], 1)
            # A node is opened only if it could be split again, and the smaller's sibling is then known too.
            opened = weights[nodes, :, 1].max(1) >= 2 * least[trees] if level + 1 < self.depth else []
            nodes, histograms = nodes[opened], histograms[opened]
            smaller, weights = 2 * nodes + weights[nodes, :, 1].argmin(1), weights.reshape(-1, 2)
            if len(nodes):
                own = _checked(total(replace(query, splits=splits, nodes=smaller)), forest)
                nodes, histograms = (
                    np.concatenate([smaller, smaller ^ 1]),
                    np.concatenate([own, histograms - own]),
                )
        gradients, hessians = weights.reshape(self.grown, -1, 2).transpose(2, 0, 1)
        return splits, -self.rate * gradients / np.maximum(hessians + l2[:, None], least[:, None])


def _checked(total: Ints, forest: Forest) -> Ints:
    """Histograms [nodes, 2, bins]. Every column of a node must hold the same rows."""
    histograms = apart(total.reshape(-1, forest.offsets[-1]))
    by_column = np.add.reduceat(histograms, forest.offsets[:-1], 2)
    if (histograms[:, 1] < 0).any() or (by_column != by_column[..., :1]).any():
        raise BadMessage("no rows could have these histograms")
    return histograms


@dataclass(frozen=True)
class Spread:
    """How large each output's gradients and Hessians are, from `SiteSums.spread`."""

    reaches: Floats
    sums: Ints

    @property
    def hessians(self) -> Floats:
        return np.asarray(np.maximum(self.sums[:, 1, 1], 1) * FINE * self.reaches[:, 1])

    @property
    def noise(self) -> Floats:
        """The squared gradient that goes with a unit of Hessian, which is what a split at random gains."""
        return np.asarray(np.maximum(self.sums[:, 0, 3], 1) * FINE * self.reaches[:, 0] ** 2 / self.hessians)

    @property
    def least(self) -> Floats:
        """The Hessian that each child of a split must have, so that no row's gradient stands out in it."""
        return np.maximum(LEAST_IN_NODE * self.reaches[:, 1], CROWD * self.reaches[:, 0] ** 2 / self.noise)

    def open(self) -> list[int]:
        return np.flatnonzero(sums.SAMPLED * self.hessians >= 2 * self.least).tolist()

    def adapted(self) -> Floats:
        """Reaches that cut off about CUT_OFF of the values' summed size."""
        half, whole, double = (self.sums[..., at] / np.maximum(self.sums[..., 2], 1) for at in range(3))
        factors = np.select(
            [double - whole > CUT_OFF, double - half < CUT_OFF, double - whole < CUT_OFF / 2],
            [np.minimum(2, 1 + 3 * (double - whole)), 0.5, 0.95],
            1,
        )
        return np.asarray((self.reaches * factors).clip(1e-4, 1e4).astype(np.float32), np.float64)
