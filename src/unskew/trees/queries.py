"""The sums that boosting asks for. Each knows its length, and how a site works out its part."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unskew.data.holdout import BUCKETS
from unskew.trees.forest import Forest
from unskew.trees.search import GRID
from unskew.trees.sums import Draw, Ints, SiteSums


class Question(ABC):
    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def answer(self, site: SiteSums) -> Ints: ...


class Variety(Question):
    """Whether the rows differ enough for some to stand for the others."""

    @property
    def size(self) -> int:
        return BUCKETS

    def answer(self, site: SiteSums) -> Ints:
        return site.variety()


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


@dataclass(frozen=True)
class Level(Question):
    """The histograms of some nodes. At the roots, also the validation and the gradients' spread."""

    forest: Forest
    draw: Draw
    splits: NDArray[np.float32]
    nodes: Ints

    @property
    def cells(self) -> int:
        return len(self.nodes) * int(self.forest.offsets[-1])

    @property
    def size(self) -> int:
        return self.cells + (0 if self.splits.size else 2 + 8 * self.forest.grown)

    def answer(self, site: SiteSums) -> Ints:
        site.follow(self.forest)
        histograms = site.histograms(self.draw, self.splits, self.nodes)
        if self.splits.size:
            return histograms
        return np.concatenate([histograms, site.validation(), site.spread(self.draw)])
