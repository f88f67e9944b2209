"""The arithmetic of the `vetted` rule: finding sites that move together, and weighing the rest.

To shift a mean by more than its noise, liars have to stand far out, or to push the same way. Honest sites
differ from the mean by their own samples, which are independent. So the rule keeps, for each pair of sites,
the running correlation of their offsets from the result, and leaves out the most alike. FoolsGold (Fung et
al. 2020) uses the same sign. Everything here works on the rows' inner products [n, n].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from unskew.base.lazy import np, torch
from unskew.strategies.robust import kernels

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from unskew.strategies.robust.stack import Floats
    from unskew.strategies.state import State

DECAY = 0.97  # of a pair's record, each time that both sites are seen


class Similarities:
    """The run's record of how alike these sites have been, over all rounds and strata."""

    def __init__(self, state: State, sites: Sequence[str], liars: int, *, learns: bool) -> None:
        """At most `liars` sites may be left out. One that `learns` adds what the rule sees to the record."""
        known: list[str] = state.values.setdefault("vetted", [])
        known += [site for site in sites if site not in known]
        record = state.tensors.get("vetting", torch.zeros(2, 0, 0, dtype=torch.float64))
        if grown := len(known) - record.shape[1]:
            state.tensors["vetting"] = record = torch.nn.functional.pad(record, (0, grown, 0, grown))
        places = [known.index(site) for site in sites]
        self._sums, self._weights = record.numpy()
        self._pairs, self.liars, self._learns = np.ix_(places, places), liars, learns

    def likeness(self) -> Floats:
        return self._sums[self._pairs] / np.maximum(self._weights[self._pairs], 1.0)  # type: ignore[no-any-return]

    def note(self, products: Floats, weights: Floats) -> None:
        if self._learns:
            self._sums[self._pairs] = DECAY * self._sums[self._pairs] + _correlations(products, weights)
            self._weights[self._pairs] = DECAY * self._weights[self._pairs] + 1


def _correlations(products: Floats, weights: Floats) -> Floats:
    pull = products @ weights
    centred = products - pull - pull[:, None] + weights @ pull
    # The floor keeps rounding from giving a direction to a row that sits on the mean.
    lengths = np.sqrt(np.maximum(centred.diagonal(), 1e-4 * abs(np.median(centred.diagonal())) + 1e-300))
    return np.clip(centred / lengths / lengths[:, None], -1, 1)


def cleared(likeness: Floats, threshold: float, most: int) -> NDArray[np.bool_]:
    """All sites but the tightest rings whose likeness passes the threshold, `most` sites at the most."""
    excess, kept = np.maximum(likeness - threshold, 0), np.ones(len(likeness), dtype=bool)
    np.fill_diagonal(excess, 0)
    left = min(most, len(likeness) - 1)
    while left > 1 and excess.any():
        closest = np.argsort(-excess, axis=1, kind="stable")[:, : left - 1]
        leader = np.take_along_axis(excess, closest, 1).sum(1).argmax()
        ring = [leader, *(site for site in closest[leader] if excess[leader, site] > 0)]
        kept[ring], excess[ring], excess[:, ring] = False, 0, 0
        left -= len(ring)
    return kept


def weigh(products: Floats, liars: int, kept: NDArray[np.bool_], reach: float) -> Floats:
    """Equal weights for the kept rows, less for those far from the tightest n - f rows.

    That anchor ignores who was kept, so a wrong verdict moves the result by a bounded multiple of the honest
    rows' spread. Where liars may be half of the rows, the kept ones are all there is to go by.
    """
    n = len(products)
    pool = np.arange(n) if n > 2 * liars else np.flatnonzero(kept)
    size = n - liars if n > 2 * liars else len(pool) // 2 + 1
    distances = kernels.distances_from(products)[np.ix_(pool, pool)]
    nearest = np.argsort(distances, axis=1, kind="stable")[:, :size]
    radii = np.take_along_axis(distances, nearest[:, -1:], 1)[:, 0]
    core = pool[nearest[radii.argmin()]]
    squares = products.diagonal() - 2 * products[:, core].mean(1) + products[np.ix_(core, core)].mean()
    limit = reach**2 * radii.min()
    weights = np.divide(limit, squares, out=np.ones(n), where=squares > limit)
    weights[core] = 1.0
    weights = weights * kept if (weights * kept).any() else weights
    return weights / weights.sum()  # type: ignore[no-any-return]
