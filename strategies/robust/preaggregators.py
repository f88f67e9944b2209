"""Pre-aggregators: what is done to the updates before the rule, which keeps the same f."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import Field

from unskew.base.lazy import np, torch
from unskew.base.settings import Part, Slot
from unskew.strategies.robust import kernels
from unskew.strategies.robust.rules import clip_factors, require

if TYPE_CHECKING:
    from unskew.strategies.robust.stack import Floats, Stack


class Pre(Part):
    """Turns n rows into m others, each a weighted sum of them."""

    clips: ClassVar[bool] = False  # clipping goes first, or a huge row would be mixed into the others

    def check(self, n: int, f: int) -> int:
        """How many rows come out. Raises ValueError unless n are enough when f are hostile."""
        require(self.name, "2f + 1", 2 * f + 1, n, f)
        return n

    @abstractmethod
    def matrix(self, stack: Stack, f: int, seed: int) -> Floats:
        """The weights [m, n]."""

    def __call__(self, stack: Stack, f: int, seed: int) -> Stack:
        return stack.mixed(self.matrix(stack, f, seed))


class NNM(Pre):
    """Nearest-neighbour mixing: each update becomes the mean of its n - f nearest, itself included."""

    name: Literal["nnm"] = "nnm"

    def matrix(self, stack: Stack, f: int, seed: int) -> Floats:
        n = len(stack)
        if f == 0:
            return np.full((n, n), 1 / n)
        nearest = kernels.squared_distances(stack).argsort(axis=1, kind="stable")[:, : n - f]
        matrix = np.zeros((n, n))
        matrix[np.arange(n)[:, None], nearest] = 1 / (n - f)
        return matrix


class Bucketing(Pre):
    """Averages the updates in random groups, drawn anew each round."""

    name: Literal["bucketing"] = "bucketing"
    size: int | None = Field(
        None, ge=1, description="Updates in a group; by default (n - 1) // 2f, which leaves over 2f groups."
    )

    def _size(self, n: int, f: int) -> int:
        return self.size or (max(1, (n - 1) // (2 * f)) if f else 1)

    def check(self, n: int, f: int) -> int:
        return math.ceil(n / self._size(n, f))

    def matrix(self, stack: Stack, f: int, seed: int) -> Floats:
        n = len(stack)
        matrix = np.zeros((self.check(n, f), n))
        matrix[np.arange(n) // self._size(n, f), np.random.default_rng(seed).permutation(n)] = 1
        matrix /= matrix.sum(1, keepdims=True)
        return matrix


class Clip(Pre):
    """Shortens every update that is longer than a fixed radius."""

    name: Literal["clip"] = "clip"
    radius: float = Field(2.0, gt=0, description="The greatest Euclidean norm that an update keeps.")
    clips: ClassVar[bool] = True

    def check(self, n: int, f: int) -> int:
        return n

    def matrix(self, stack: Stack, f: int, seed: int) -> Floats:
        return np.diag(clip_factors(kernels.distances_to(stack), self.radius))


class ARC(Pre):
    """Adaptive robust clipping: shortens the 2f(n - f)/n longest updates to the length of the next."""

    name: Literal["arc"] = "arc"
    clips: ClassVar[bool] = True

    def matrix(self, stack: Stack, f: int, seed: int) -> Floats:
        n = len(stack)
        norms = kernels.distances_to(stack)
        return np.diag(clip_factors(norms, np.sort(norms)[n - 1 - 2 * f * (n - f) // n]))


class Foundation(Pre):
    """FoundationFL: adds copies of the update that is farthest from both coordinate-wise extremes.

    As published, attackers who set the extremes can win that score with a huge update and have it
    copied. Here only the n - f most central updates compete.
    """

    name: Literal["foundation"] = "foundation"
    copies: int | None = Field(None, ge=1, description="How many copies to add; by default n // 2.")

    def check(self, n: int, f: int) -> int:
        return super().check(n, f) + (self.copies or n // 2)

    def matrix(self, stack: Stack, f: int, seed: int) -> Floats:
        n = len(stack)
        radii = kernels.majority_radii(kernels.squared_distances(stack))
        winner = np.where(radii <= np.sort(radii)[n - f - 1], self.scores(stack), -1).argmax()
        return np.eye(n)[[*range(n), *[winner] * (self.check(n, f) - n)]]

    @staticmethod
    def scores(stack: Stack) -> Floats:
        """Each row's distance [n] from the nearer of the coordinate-wise maximum and minimum."""
        low, high = extremes = stack.rows.new_empty(2, stack.width, dtype=torch.float64)
        for span, block in stack.blocks():
            low[span], high[span] = block.amin(0), block.amax(0)
        scores: Floats = np.min([kernels.distances_to(stack, extreme) for extreme in extremes], axis=0)
        return scores


PREAGGREGATORS: Slot[Pre] = Slot("pre-aggregator", NNM, Bucketing, Clip, ARC, Foundation)
