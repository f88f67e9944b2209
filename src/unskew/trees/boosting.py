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
from unskew.trees.queries import IN_BINS, IN_COUNTS, Counts, Leaves, Level, Question, Variety
from unskew.trees.search import FINE_ENDS, BinRules, find_bins
from unskew.trees.splits import TOLL, Floats, NodeNoise, Splits, Splitter
from unskew.trees.spread import GradientSpread, rows_a_person
from unskew.trees.sums import FINE, Draw, Ints, apart

SMALL_CROWD = 16.0  # rows of a least node, for the trees that look closely at a long tail
_TOO_LARGE = 60.0, 0.01  # a least node beyond so many rows, and this share of all, is the mark of a long tail
_WIDE_NODES = 30  # the other trees have room for so many least nodes
_SETTLING = 8  # sums, at most, to find the first reaches
_ABSURD = 50.0  # deviations of the noise

Total = Callable[[Question], Ints]


@dataclass(frozen=True)
class Course:
    """What boosting carries from round to round, beside the trees. It is JSON.

    A long tail leaves a choice: small nodes need gradients that are cut short, and those can't see what
    makes the largest values large. So the rounds take turns, and `waiting` are the reaches of the other kind.
    """

    reaches: list[list[float]]
    open: list[int]  # the outputs whose gradients are spread over enough rows for a tree
    validating: bool
    gained: float = 0.0  # in the validation rows' mean loss, since the best round
    best: int = 0  # rounds
    finished: bool = False
    blur: float = 0.0  # the guard's noise that hides one person, in rows
    waiting: list[list[float]] | None = None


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
    has_tails: bool = False  # whether the gradients have no bound, and the Hessians count rows

    def begin(self, total: Total) -> tuple[Forest, Course]:
        """Find the bins, and the scale of the gradients."""
        variety, blur = Variety.read(total(Variety()))
        forest = self._bare(
            total, BinRules.under(IN_COUNTS * blur, rows_a_person(blur)) if blur else BinRules()
        )
        validating = self.patience > 0 and not is_repetitive(variety)
        course = Course(np.ones((self.grown, 2)).tolist(), [], validating, blur=blur)
        course, spread = self._settled(forest, course, total)
        if not self._is_long_tailed(spread):
            return forest, replace(course, open=spread.open())
        forest = forest if blur else self._bare(total, BinRules(finest=FINE_ENDS))
        wide, _ = self._settled(forest, course, total, self._most_crowd(1))
        close, _ = self._settled(forest, wide, total, self._most_crowd(0))
        return forest, replace(close, open=list(range(self.grown)), waiting=wide.reaches)

    def _bare(self, total: Total, rules: BinRules) -> Forest:
        inputs = sum(column.width for column in self.columns)
        bins = find_bins(
            self.columns, self.rows, lambda cells, length: total(Counts(cells, length, inputs)), rules
        )
        return Forest.bare(bins, self.start, self.grown, self.depth)

    def _settled(
        self, forest: Forest, course: Course, total: Total, most_crowd: float = np.inf
    ) -> tuple[Course, GradientSpread]:
        for _ in range(_SETTLING):
            sizes = total(self._roots(forest, course))[2:].reshape(-1, 2, 4)
            spread = GradientSpread(np.array(course.reaches), sizes, course.blur)
            course = replace(course, reaches=(reaches := spread.adapted(most_crowd)).tolist())
            if (abs(np.log(reaches / spread.reaches)) < 0.2).all():
                break
        return course, spread

    def _is_long_tailed(self, spread: GradientSpread) -> bool:
        rows, share = _TOO_LARGE
        return self.has_tails and self.rows > 2 * rows and spread.crowd.max() > max(rows, share * self.rows)

    def _most_crowd(self, round_: int) -> float:
        return max(2 * SMALL_CROWD, self.rows / _WIDE_NODES) if round_ % 2 else SMALL_CROWD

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
        spread = GradientSpread(np.array(course.reaches), sizes.reshape(-1, 2, 4), course.blur)
        splits, weights = self._grow(query, histograms, spread, total)
        if (course.blur or course.waiting) and len(query.nodes):  # histograms then only serve to find splits
            whole = total(Leaves(forest, query.draw, splits, query.nodes[:0])).reshape(2, -1).T * FINE
            weights = np.where(weights[:, 1:] > 0, whole, 0)
        (gradients, hessians), least = weights.reshape(self.grown, -1, 2).transpose(2, 0, 1), spread.least
        leaves = -self.rate * gradients / np.maximum(hessians + (self.l2 * least)[:, None], least[:, None])
        return forest.with_round(splits, leaves), self._next(course, spread, len(forest), last)

    def _next(self, course: Course, spread: GradientSpread, round_: int, last: bool) -> Course:
        if course.waiting or self._is_long_tailed(spread):
            adapted, every = spread.adapted(self._most_crowd(round_)).tolist(), list(range(self.grown))
            return replace(
                course, reaches=course.waiting or adapted, waiting=adapted, open=every, finished=last
            )
        opened = spread.open()
        return replace(course, reaches=spread.adapted().tolist(), open=opened, finished=last or not opened)

    def _roots(self, forest: Forest, course: Course) -> Level:
        draw = Draw(tuple(map(tuple, course.reaches)), course.validating)
        return Level(
            forest, draw, np.zeros((self.grown, 0, SPLIT), np.float32), np.array(course.open, np.int64)
        )

    def _grow(
        self, query: Level, first: Ints, spread: GradientSpread, total: Total
    ) -> tuple[NDArray[np.float32], Floats]:
        """The splits of a round's trees, a level at a time; and each leaf's gradient and Hessian."""
        splitter, least, units = Splitter(query.forest), spread.least, spread.reaches / sums.LEVELS
        nodes, splits = _OpenNodes.roots(query, first, IN_BINS * sums.LEVELS * spread.blur), query.splits
        weights = np.zeros((self.grown, 2))  # of each node in the level
        weights[nodes.places] = nodes.best_sums()[..., : nodes.offsets[1]].sum(2) * units[nodes.places]
        for level in range(self.depth):
            places, trees = nodes.places, nodes.places >> level
            terms = units[trees], least[trees], self.l2 * least[trees], TOLL * spread.noise[trees]
            best = splitter(nodes.best_sums(), *terms, nodes.noise if nodes.deviation else None)
            # Columns that matter only as a pair gain nothing at a root, and under noise never by chance.
            made = best.gains > (-np.inf if nodes.deviation and not level else 0)
            row, left = np.zeros((len(weights), SPLIT), np.float32), weights.copy()
            row[places[made]] = packed_splits(best.columns, best.rights)[made]
            left[places[made]] = best.left[made]
            splits = np.concatenate([splits, row.reshape(self.grown, -1, SPLIT)], 1)
            weights = np.stack([left, weights - left], 1)
            # A node is opened only if it could be split again, and the smaller's sibling is then known too.
            opened = made & (weights[places, :, 1].max(1) >= 2 * least[trees]) & (level + 1 < self.depth)
            smaller = (2 * places + weights[places, :, 1].argmin(1))[opened]
            own = total(replace(query, splits=splits, nodes=smaller)) if len(smaller) else smaller
            nodes, weights = nodes.children(opened, best, smaller, own), weights.reshape(-1, 2)
        return splits, weights


@dataclass(frozen=True)
class _OpenNodes:
    """The nodes of a level that have histograms [nodes, 2, bins]. Only the smaller child's is asked for."""

    places: Ints
    histograms: Ints
    noise: NodeNoise
    offsets: Ints
    deviation: float  # of the noise in a histogram that was asked for

    @classmethod
    def roots(cls, query: Level, total: Ints, deviation: float) -> _OpenNodes:
        count, offsets = len(query.nodes), query.forest.offsets
        noise = NodeNoise(np.full(count, deviation**2), np.ones((count, offsets[-1]), bool))
        return cls(query.nodes, _checked(total, offsets, deviation), noise, offsets, deviation)

    def best_sums(self) -> Ints | Floats:
        return self.noise.reconciled(self.histograms, self.offsets) if self.deviation else self.histograms

    def children(self, opened: NDArray[np.bool_], best: Splits, smaller: Ints, total: Ints) -> _OpenNodes:
        own, sizes = _checked(total, self.offsets, self.deviation), np.diff(self.offsets)
        columns = np.arange(len(sizes)).repeat(sizes)
        elsewhere = columns != best.columns[opened, None]
        in_smaller = (
            best.rights[opened][:, np.arange(len(columns)) - self.offsets[columns]] == smaller[:, None] % 2
        )
        noise = NodeNoise(
            np.append(np.zeros(len(smaller)), self.noise.variances[opened]) + self.deviation**2,
            np.concatenate(
                [self.noise.possible[opened] & (elsewhere | side) for side in (in_smaller, ~in_smaller)]
            ),
        )
        histograms = np.concatenate([own, self.histograms[opened] - own])
        return replace(self, places=np.append(smaller, smaller ^ 1), histograms=histograms, noise=noise)


def _checked(total: Ints, offsets: Ints, deviation: float) -> Ints:
    """Histograms [nodes, 2, bins]. But for the noise, every column of a node must hold the same rows."""
    histograms, room = apart(total.reshape(-1, offsets[-1])), _ABSURD * deviation
    by_column = np.add.reduceat(histograms, offsets[:-1], 2)
    if (histograms[:, 1] < -room).any() or (abs(by_column - by_column[..., :1]) > 16 * room).any():
        raise BadMessage("no rows could have these histograms")
    return histograms
