"""The sums that boosting asks for. Each knows its length, a site's part, and the noise that it needs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.data.holdout import BUCKETS
from unskew.trees.forest import Forest
from unskew.trees.search import GRID
from unskew.trees.sums import FINE, LEVELS, Draw, Floats, Ints, SiteSums

# The guard's noise, over the most that one row adds.
IN_BINS = 1.6  # with 1, the peaks of ten runs' nodes match one row in a hundred beyond chance
IN_LEAVES = 1.0
IN_COUNTS = 3.0  # a common value is counted again at each step of the search
IN_SPREAD = 0.5
BLANKS = 512
_STANDS_OUT = 3.0  # deviations, for the largest part of a sum whose parts have no bound


class NoiseNeed(NamedTuple):
    """The deviation that each value of an answer needs."""

    shared: Floats  # for a person with one row. The sites' noise adds up to it
    own: Floats | float = 0.0  # for a person who stands out, whose site adds all of it
    pairs: int = 0  # so many values come first that hold two numbers, of which one is times 2^32


class Question(ABC):
    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def answer(self, site: SiteSums) -> Ints: ...

    @abstractmethod
    def need(self, site: SiteSums) -> NoiseNeed:
        """Of the answer that the site has just given."""


class Variety(Question):
    """Whether the rows differ enough for some to stand for the others. Zeros follow, to show the noise."""

    @property
    def size(self) -> int:
        return BUCKETS + BLANKS

    def answer(self, site: SiteSums) -> Ints:
        return np.pad(site.variety(), (0, BLANKS))

    def need(self, site: SiteSums) -> NoiseNeed:
        return NoiseNeed(np.repeat([1, 1 / FINE], [BUCKETS, BLANKS]))

    @staticmethod
    def read(total: Ints) -> tuple[Ints, float]:
        """The rows by bucket; and the deviation, in rows, of the noise that hides one person."""
        return total[:BUCKETS], float(np.sqrt(np.mean(np.square(total[BUCKETS:] * FINE))))


@dataclass(frozen=True)
class Counts(Question):
    """One step of the search for bins."""

    cells: Ints
    length: int
    inputs: int

    @property
    def size(self) -> int:
        return 4 * len(self.cells) + (self.inputs if 4 * self.length == GRID else 0)

    def answer(self, site: SiteSums) -> Ints:
        return site.counts(self.cells, self.length)

    def need(self, site: SiteSums) -> NoiseNeed:
        return NoiseNeed(np.full(self.size, IN_COUNTS))


@dataclass(frozen=True)
class Level(Question):
    """The histograms of some nodes. With a round's first, also the validation and the gradients' spread."""

    forest: Forest
    draw: Draw
    splits: NDArray[np.float32]
    nodes: Ints

    @property
    def cells(self) -> int:
        return len(self.nodes) * int(self.forest.offsets[-1])

    @cached_property
    def is_first(self) -> bool:
        """The roots, or both children of each. Later, a node's sibling follows from their parent."""
        return not self.splits.size or len(set((self.nodes >> 1).tolist())) < len(self.nodes)

    @property
    def size(self) -> int:
        return self.cells + self.is_first * (2 + 8 * self.forest.grown)

    def answer(self, site: SiteSums) -> Ints:
        site.follow(self.forest)
        histograms = site.histograms(self.draw, self.splits, self.nodes)
        if not self.is_first:
            return histograms
        return np.concatenate([histograms, site.validation(), site.spread(self.draw)])

    def need(self, site: SiteSums) -> NoiseNeed:
        shared, own = np.full(self.size, IN_BINS * LEVELS), np.zeros(self.size)
        if self.is_first:
            shared[self.cells :] = 0, IN_COUNTS, *[IN_SPREAD / FINE] * 8 * self.forest.grown
            if len(gains := abs(site.gains())):
                own[self.cells] = max(np.sqrt(np.mean(gains**2)), gains.max() / _STANDS_OUT)
        return NoiseNeed(shared, own, self.cells)


class Leaves(Level):
    """[2, leaves]: the gradients and Hessians of finished trees' leaves, with nothing cut off or rounded."""

    @cached_property
    def _count(self) -> int:
        return int(self.forest.grown * 2**self.forest.depth)

    @property
    def size(self) -> int:
        return 2 * self._count

    def answer(self, site: SiteSums) -> Ints:
        site.follow(self.forest)
        return self._by_leaf(np.add, *site.in_leaves(self.draw, self.splits))

    def need(self, site: SiteSums) -> NoiseNeed:
        leaves, values = site.in_leaves(self.draw, self.splits)
        reaches = np.array(self.draw.reaches).T.repeat(2**self.forest.depth) / FINE
        return NoiseNeed(IN_LEAVES * reaches, self._by_leaf(np.maximum, leaves, abs(values)) / _STANDS_OUT)

    def _by_leaf(self, combine: np.ufunc, leaves: NDArray[np.intp], values: Ints) -> Ints:
        combine.at(
            found := np.zeros(self.size, np.int64), np.append(leaves, leaves + self._count), values.ravel()
        )
        return found
