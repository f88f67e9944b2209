"""Aggregation rules: n updates, of which at most f are hostile, become one."""

from __future__ import annotations

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from unskew.base.lazy import np
from unskew.base.settings import Part, Slot
from unskew.strategies.robust import kernels, vetting
from unskew.strategies.robust.stack import Stack
from unskew.strategies.state import State

if TYPE_CHECKING:
    from torch import Tensor

    from unskew.strategies.robust.stack import Floats

log = logging.getLogger(__name__)

MAX_SUBSETS = 100_000


def require(name: str, formula: str, least: int, n: int, f: int) -> None:
    if n < least:
        raise ValueError(
            f"{name} needs {formula} = {least} updates to tolerate f = {f}, and gets {n}; "
            "lower `tolerate` or have more sites in a round."
        )


class Rule(Part):
    """Turns the rows [n, d] into one vector [d]."""

    def recall(self, state: State, sites: Sequence[str], stratum: str, liars: int, learns: bool) -> Any:
        """The `memory` of a rule that has one. An attacker's trial, without `learns`, leaves no trace."""

    def remember(self, state: State, stratum: str, result: Tensor) -> None:
        """Keep what the next `recall` needs."""

    def check(self, n: int, f: int) -> None:
        """Raise ValueError unless n rows are enough when f of them are hostile."""
        require(self.name, "2f + 1", 2 * f + 1, n, f)

    @abstractmethod
    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor: ...


class Mean(Rule):
    """The average, weighted if nothing precedes it. One liar can move it anywhere."""

    name: Literal["mean"] = "mean"

    def check(self, n: int, f: int) -> None:
        """The mean promises nothing, so it takes any f: it is the baseline under attack."""

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        return stack.mean()


class Median(Rule):
    """The median of each coordinate; for an even number of sites, the mean of the middle two."""

    name: Literal["median"] = "median"

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        return kernels.trimmed_mean(stack, (len(stack) - 1) // 2)


class TrimmedMean(Rule):
    """In each coordinate, the mean without the f least and the f greatest values."""

    name: Literal["trimmed-mean"] = "trimmed-mean"

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        return kernels.trimmed_mean(stack, f)


class GeometricMedian(Rule):
    """The point with the least total distance to the updates.

    Smoothed Weiszfeld iterations. Every iterate is a mixture of the rows, so they run on the n weights
    and the Gram matrix, and their number does not change how often the data is read.
    """

    name: Literal["geometric-median"] = "geometric-median"
    smoothing: float = Field(1e-6, gt=0, description="Distances below this count as this much.")
    iterations: int = Field(100, ge=1, description="The most iterations; it stops once it has converged.")
    start: Literal["majority", "zero"] = Field(
        "majority", description="Start from the mean of the tightest majority, or from zero."
    )

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        products = kernels.gram(stack)
        if self.start == "zero":
            weights, left = self._weights(kernels.distances_to(stack)), self.iterations - 1
        else:
            distances = kernels.distances_from(products)
            radii = kernels.majority_radii(distances)
            near = distances[radii.argmin()] <= radii.min()
            weights, left = near / near.sum(), self.iterations
        for _ in range(left):
            pull = products @ weights
            squares = np.maximum(products.diagonal() - 2 * pull + weights @ pull, 0)
            before, weights = weights, self._weights(np.sqrt(squares))
            if (weights - before) @ products @ (weights - before) < (self.smoothing / 10) ** 2:
                break
        return stack.combine(weights)

    def _weights(self, distances: Floats) -> Floats:
        floored = np.maximum(distances, self.smoothing)
        inverse: Floats = floored.min() / floored
        return inverse / float(inverse.sum())


def krum_scores(distances: Floats, f: int) -> Floats:
    """Each row's sum of squared distances to its n - f - 2 nearest others.

    At least f count. With fewer, as at n = 2f + 1, attackers who agree would score zero from anywhere.
    """
    return _nearest_sums(distances, max(f, len(distances) - f - 2))


def _nearest_sums(distances: Floats, neighbours: int) -> Floats:
    sums: Floats = np.sort(distances, axis=1)[:, 1 : max(1, neighbours) + 1].sum(1)
    return sums


def _check_krum(name: str, n: int, f: int) -> None:
    if f:
        require(name, "max(2f + 1, f + 3)", max(2 * f + 1, f + 3), n, f)
        if n < 2 * f + 3:
            _warn_unproven(name, n, f)


@cache  # once, not in every round
def _warn_unproven(name: str, n: int, f: int) -> None:
    log.warning("%s is only proven for 2f + 3 = %d updates or more, and gets %d.", name, 2 * f + 3, n)


class Krum(Rule):
    """The one update that lies nearest to its n - f - 2 nearest neighbours."""

    name: Literal["krum"] = "krum"

    def check(self, n: int, f: int) -> None:
        _check_krum(self.name, n, f)

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        return stack.row(int(krum_scores(kernels.squared_distances(stack), f).argmin()))


class MultiKrum(Rule):
    """The mean of the updates that Krum scores best."""

    name: Literal["multi-krum"] = "multi-krum"
    keep: int | None = Field(None, ge=1, description="How many to average; by default n - f.")

    def check(self, n: int, f: int) -> None:
        _check_krum(self.name, n, f)
        if self.keep is not None and self.keep > n - f:
            raise ValueError(
                f"{self.name} can keep at most n - f = {n} - {f} = {n - f} updates, not {self.keep}; "
                "lower `keep` or leave it out."
            )

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        ranking = krum_scores(kernels.squared_distances(stack), f).argsort(kind="stable")
        return stack.mean(ranking[: self.keep or len(stack) - f])


class CenteredClipping(Rule):
    """Steps from the last result towards the updates, with each update's pull clipped.

    The published rule has a fixed radius, which protects only if it is tuned to the size of the updates.
    By default ours is the distance within which n - f of them lie.
    """

    name: Literal["centered-clipping"] = "centered-clipping"
    radius: float | None = Field(
        None, gt=0, description="The longest pull; by default the distance that takes in n - f updates."
    )
    iterations: int = Field(3, ge=1, description="How many steps to take in a round.")

    def recall(self, state: State, sites: Sequence[str], stratum: str, liars: int, learns: bool) -> Any:
        return state.tensors.get(f"previous/{stratum}")

    def remember(self, state: State, stratum: str, result: Tensor) -> None:
        state.tensors[f"previous/{stratum}"] = result.clone()

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        n = len(stack)
        centre = stack.rows.new_zeros(stack.width) if memory is None else memory.to(stack.rows)
        for _ in range(self.iterations):
            distances = kernels.distances_to(stack, centre)
            pulls = clip_factors(distances, self.radius or np.sort(distances)[n - f - 1])
            centre = stack.combine(pulls / n).add_(centre, alpha=1 - pulls.mean())
        return centre


def clip_factors(lengths: Floats, radius: float) -> Floats:
    """What to multiply vectors of these lengths by, so that none is longer than `radius`."""
    factors: Floats = np.divide(radius, lengths, out=np.ones(len(lengths)), where=lengths > radius)
    return factors


class Bulyan(Rule):
    """Krum picks n - 2f updates one by one; each coordinate averages the n - 4f nearest their median."""

    name: Literal["bulyan"] = "bulyan"

    def check(self, n: int, f: int) -> None:
        if f:
            require(self.name, "4f + 3", 4 * f + 3, n, f)

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        n = len(stack)
        if f == 0:
            return stack.mean()
        picks = self.picks(kernels.squared_distances(stack), f)
        return kernels.mean_around_median(stack.mixed(np.eye(n)[picks]), n - 4 * f)

    @staticmethod
    def picks(distances: Floats, f: int) -> list[int]:
        left = list(range(len(distances)))
        picks = []
        while len(left) > 2 * f:
            scores = _nearest_sums(distances[np.ix_(left, left)], len(left) - f - 2)
            picks.append(left.pop(scores.argmin()))
        return picks


class MDA(Rule):
    """Minimum-diameter averaging: the mean of the n - f updates whose greatest distance is least."""

    name: Literal["mda"] = "mda"

    def check(self, n: int, f: int) -> None:
        super().check(n, f)
        if (subsets := math.comb(n, f)) > MAX_SUBSETS:
            raise ValueError(
                f"{self.name} would try all {subsets:,} ways to leave out {f} of {n} updates, and its limit "
                f"is {MAX_SUBSETS:,}; lower `tolerate`, or use multi-krum or caf."
            )

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        n = len(stack)
        distances = kernels.squared_distances(stack)
        kept = _subsets(n, f)
        # From the farthest pair down, rule out the subsets that hold it, until that would leave none.
        pairs = np.triu_indices(n, 1)
        lengths = distances[pairs]
        for length in np.unique(lengths)[::-1]:
            a, b = (ends[lengths == length] for ends in pairs)
            narrower = ~(kept[:, a] & kept[:, b]).any(1)
            if not narrower.any():
                break
            kept = kept[narrower]
        return stack.mean(kept[0])


@lru_cache(maxsize=16)
def _subsets(n: int, f: int) -> np.typing.NDArray[np.bool_]:
    """Masks [n choose f, n] of the subsets of n - f, in lexicographic order."""
    left_out = np.array(list(combinations(range(n), f))[::-1], dtype=int)
    kept = np.ones((len(left_out), n), dtype=bool)
    np.put_along_axis(kept, left_out, False, axis=1)
    return kept


class CAF(Rule):
    """Covariance-bound agnostic filter: weighs down updates along the direction of greatest spread.

    The top eigenpair is exact, from the n x n Gram matrix, and not a power iteration's estimate.
    """

    name: Literal["caf"] = "caf"

    def __call__(self, stack: Stack, f: int, memory: Any = None) -> Tensor:
        n = len(stack)
        if f == 0:
            return stack.mean()
        products = kernels.gram(stack)
        trust = np.ones(n)
        least, best = np.inf, trust / n
        while trust.sum() > n - 2 * f:
            weights, alive = trust / trust.sum(), np.flatnonzero(trust)
            variance, outlying = _greatest_spread(products[np.ix_(alive, alive)], weights[alive])
            if variance < least:
                least, best = variance, weights
            if outlying.max() == 0:
                break
            trust[alive] *= 1 - outlying / outlying.max()
        return stack.combine(best)


def _greatest_spread(products: Floats, weights: Floats) -> tuple[float, Floats]:
    """The weighted covariance's top eigenvalue, and (to scale) each row's squared offset along it."""
    pull = products @ weights
    centred = products - pull - pull[:, None] + weights @ pull
    roots = np.sqrt(weights)
    values, vectors = np.linalg.eigh(roots[:, None] * centred * roots)
    return values[-1], (centred @ (roots * vectors[:, -1])) ** 2


class Vetted(Rule):
    """The mean, without sites that have kept moving together, and with less of those that stand far out."""

    name: Literal["vetted"] = "vetted"
    threshold: float = Field(
        0.5, gt=0, le=1, description="Sites are a ring when their offsets correlate by more than this."
    )
    reach: float = Field(
        1.5, ge=1, description="Rows count in full within this many times the radius of the tightest n - f."
    )

    def recall(self, state: State, sites: Sequence[str], stratum: str, liars: int, learns: bool) -> Any:
        return vetting.Similarities(state, sites, liars, learns=learns)

    def __call__(self, stack: Stack, f: int, memory: vetting.Similarities | None = None) -> Tensor:
        products, kept = kernels.gram(stack), np.ones(len(stack), dtype=bool)
        if memory is not None:
            kept = vetting.cleared(memory.likeness(), self.threshold, f := memory.liars)
        weights = vetting.weigh(products, f, kept, self.reach)
        if memory is not None:
            memory.note(products, weights)
        return stack.combine(weights)


RULES: Slot[Rule] = Slot(
    "rule",
    Mean,
    Median,
    TrimmedMean,
    GeometricMedian,
    Krum,
    MultiKrum,
    CenteredClipping,
    Bulyan,
    MDA,
    CAF,
    Vetted,
)


def dissimilarity(rows: Tensor) -> float:
    """The mean squared distance of the rows [n, d] from their mean."""
    stack = Stack(rows.detach())
    mean = stack.mean()
    squares = float(np.mean(kernels.distances_to(stack) ** 2))
    spread = squares - float(kernels.distances_to(Stack(mean[None]))[0] ** 2)
    if spread > squares / 16:
        return spread
    return float(np.mean(kernels.distances_to(stack, mean) ** 2))  # slower, and free of cancellation
