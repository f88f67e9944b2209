"""The server's side of boosting. All that it learns of the rows comes through `total`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from unskew.data.holdout import is_repetitive
from unskew.trees import sums
from unskew.trees.columns import InputGroup
from unskew.trees.forest import SPLIT, Forest, packed_splits
from unskew.trees.nodes import OpenNodes, next_roots
from unskew.trees.queries import IN_BINS, IN_COUNTS, Counts, Leaves, Level, Question, Variety
from unskew.trees.search import FINE_ENDS, BinRules, find_bins
from unskew.trees.splits import TOLL, Floats, Splits, Splitter
from unskew.trees.spread import GradientSpread, rows_a_person
from unskew.trees.sums import FINE, Draw, Ints

SMALL_CROWD = 16.0  # rows of a least node, for the trees that look closely at a long tail
_TOO_LARGE = 60.0, 0.01  # a least node beyond so many rows, and this share of all, is the mark of a long tail
_WIDE_NODES = 30  # the other trees have room for so many least nodes
_SETTLING = 8  # sums, at most, to find the first reaches
_BETTER, _SURELY = 2.0, 20.0  # a guess gives way to a split that gains twice as much, and so much by chance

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
    guesses: list[list[float]] | None = None  # each root's split, so that the roots need no sum of their own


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
        validating = self.patience > 0 and not is_repetitive(variety, len(forest.bins.marks))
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
            sizes = total(self._first_level(forest, course))[2:].reshape(-1, 2, 4)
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
        query = self._first_level(forest, course)
        histograms, (gain, rows), sizes = np.split(total(query), [query.cells, query.cells + 2])
        gained = course.gained + course.validating * gain * FINE / max(rows, 1)
        if gained >= 0 or not len(forest):
            course = replace(course, gained=0.0, best=len(forest))
        elif last or len(forest) - course.best >= self.patience:
            return forest.first(course.best), replace(course, finished=True)
        else:
            course = replace(course, gained=float(gained))
        spread = GradientSpread(np.array(course.reaches), sizes.reshape(-1, 2, 4), course.blur)
        weights = (growth := _Growth(self, query, histograms, spread)).grow(total)
        if (course.blur or course.waiting) and len(query.nodes):  # histograms then only serve to find splits
            whole = total(Leaves(forest, query.draw, growth.splits, query.nodes[:0])).reshape(2, -1).T * FINE
            weights = np.where(weights[:, 1:] > 0, whole, 0)
        (gradients, hessians), least = weights.reshape(self.grown, -1, 2).transpose(2, 0, 1), spread.least
        leaves = -self.rate * gradients / np.maximum(hessians + (self.l2 * least)[:, None], least[:, None])
        after = self._next(replace(course, guesses=None), spread, len(forest), last)
        if self._can_guess(course, after):
            after = replace(after, guesses=growth.guesses(leaves, hessians.clip(min=0)))
        return forest.with_round(growth.splits, leaves), after

    def _can_guess(self, before: Course, after: Course) -> bool:
        """Exact sums give the best splits. The turns of a long tail see other gradients than the last did."""
        goes_on_alike = after.open == before.open and not (after.waiting or after.finished)
        return bool(after.blur) and self.depth > 1 and goes_on_alike

    def _next(self, course: Course, spread: GradientSpread, round_: int, last: bool) -> Course:
        if course.waiting or self._is_long_tailed(spread):
            adapted, every = spread.adapted(self._most_crowd(round_)).tolist(), list(range(self.grown))
            return replace(
                course, reaches=course.waiting or adapted, waiting=adapted, open=every, finished=last
            )
        opened = spread.open()
        return replace(course, reaches=spread.adapted().tolist(), open=opened, finished=last or not opened)

    def _first_level(self, forest: Forest, course: Course) -> Level:
        """The roots; or, below the splits that are guessed for them, both children of each."""
        draw, trees = (
            Draw(tuple(map(tuple, course.reaches)), course.validating),
            np.array(course.open, np.int64),
        )
        if course.guesses is None:
            return Level(forest, draw, np.zeros((self.grown, 0, SPLIT), np.float32), trees)
        splits = np.array(course.guesses, np.float32)[:, None]
        return Level(forest, draw, splits, (2 * trees[:, None] + np.arange(2)).ravel())

    def coast(self, forest: Forest) -> Forest:
        """In place of a round that failed: a part of the last trees again, or trees that add nothing."""
        if not len(forest):
            return forest.with_values(torch.zeros(forest.trees.shape[1:].numel()))
        splits, leaves = forest.round(len(forest) - 1)
        return forest.with_round(splits, leaves * np.clip(1 - self.rate, 0, 0.5))


class _Growth:
    """One round's trees, as they grow a level at a time."""

    def __init__(self, booster: Booster, query: Level, histograms: Ints, spread: GradientSpread) -> None:
        self._query, self._spread, self._l2 = query, spread, booster.l2 * spread.least
        self._splitter, self._units = Splitter(query.forest), spread.reaches / sums.LEVELS
        first = OpenNodes.first(query, histograms, IN_BINS * sums.LEVELS * spread.blur)
        self.splits, self._levels = query.splits, [first.parents(), first] if first.level else [first]
        if first.level and self._is_guessed_badly(*self._levels):
            self.splits, self._levels = query.splits[:, :0], self._levels[:1]

    def grow(self, total: Total) -> Floats:
        """Completes `splits`. Returns each leaf's gradient and Hessian."""
        nodes, forest = self._levels[-1], self._query.forest
        weights = np.zeros((forest.grown << nodes.level, 2))  # of each node in the level
        weights[nodes.places] = nodes.totals * self._units[nodes.trees]
        for level in range(nodes.level, forest.depth):
            best, places, least = self._best(nodes), nodes.places, self._spread.least[nodes.trees]
            # Columns that matter only as a pair gain nothing at a root, and under noise never by chance.
            made = best.gains > (-np.inf if nodes.deviation and not level else 0)
            row, left = np.zeros((len(weights), SPLIT), np.float32), weights.copy()
            row[places[made]] = packed_splits(best.columns, best.rights)[made]
            left[places[made]] = best.left[made]
            self.splits = np.concatenate([self.splits, row.reshape(forest.grown, -1, SPLIT)], 1)
            weights = np.stack([left, weights - left], 1)
            # A node is opened only if it could be split again, and the smaller's sibling is then known too.
            opened = made & (weights[places, :, 1].max(1) >= 2 * least) & (level + 1 < forest.depth)
            smaller = (2 * places + weights[places, :, 1].argmin(1))[opened]
            own = total(replace(self._query, splits=self.splits, nodes=smaller)) if len(smaller) else smaller
            nodes, weights = nodes.children(opened, row, smaller, own), weights.reshape(-1, 2)
            self._levels.append(nodes)
        return weights

    def guesses(self, leaves: Floats, hessians: Floats) -> list[list[float]] | None:
        """The splits that will be best for the next round's roots, if all of them have one."""
        in_steps = leaves * (self._units[:, 1] / self._units[:, 0])[:, None]
        best = self._best(roots := next_roots(self._levels, self.splits, in_steps, hessians))
        guesses = np.zeros((len(leaves), SPLIT))
        guesses[roots.places] = packed_splits(best.columns, best.rights)
        return guesses.tolist() if np.isfinite(best.gains).all() else None

    def _best(self, nodes: OpenNodes) -> Splits:
        trees, spread = nodes.trees, self._spread
        terms = self._units[trees], spread.least[trees], self._l2[trees], TOLL * spread.noise[trees]
        return self._splitter(nodes.best_sums, *terms, nodes.noise if nodes.deviation else None)

    def _is_guessed_badly(self, roots: OpenNodes, children: OpenNodes) -> bool:
        """Whether the best splits gain so much more that they are worth an exchange."""

        def score(nodes: OpenNodes) -> float:
            gradients, hessians = (nodes.totals * self._units[nodes.trees]).T
            return float(np.sum(gradients**2 / (hessians.clip(min=0) + self._l2[nodes.trees])))

        gained, chance = score(children) - score(roots), self._spread.noise[roots.trees].sum()
        return bool(self._best(roots).gains.clip(min=0).sum() > _BETTER * gained + _SURELY * chance)
