"""The guard's noise for trees: under every count, bin and leaf, as much as one person can add to it."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from unskew.client.guards.guard import Guard
from unskew.client.guards.noise import COVERED
from unskew.protos.requests import Request
from unskew.secagg.handshake import Peers
from unskew.secagg.secret import Secret
from unskew.strategies.rounds.boosting import TreeSum
from unskew.sums.share import Bounded, Share
from unskew.trees.queries import NoiseNeed
from unskew.trees.sums import Ints

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData

PER_VISIT = 0.7  # deviations


def person_size(people: NDArray[np.intp]) -> float:
    """The rows of the typical person, or a part of the largest's; rounded, since noise shows its size."""
    rows = np.bincount(people)
    size = max(math.sqrt(np.mean(np.square(rows))), rows.max() / COVERED)
    return float(2 ** (round(2 * math.log2(size)) / 2))


def most_visits(people: NDArray[np.intp], sites: int) -> int:
    """How many of a person's rows a tree's histograms may hold: like visits make a peak in every column.

    The other sites may have one row a person, so each further one must hide in this site's own noise.
    """
    return 1 + int(PER_VISIT * person_size(people) / math.sqrt(max(sites - 1, 1)))


def with_noise(values: Ints, need: NoiseNeed, part: float, secret: Secret) -> Ints:
    """`part` multiplies the deviations that the sites share."""
    deviations = np.hypot(part * need.shared, need.own)
    drawn_for = hashlib.sha256(values.tobytes() + deviations.tobytes()).hexdigest()
    normal = secret.rough_normal(drawn_for, len(values) + need.pairs)
    noise = np.rint(normal * np.append(deviations, deviations[: need.pairs])).astype(np.int64)
    noise[: need.pairs] += noise[len(values) :] << 32
    return np.asarray(values + noise[: len(values)], np.int64)


@dataclass
class TreeNoise(Guard):
    """Drawn from the site's secret, its rows and the request, so that only a repeat gets the same."""

    site: SiteData

    @cached_property
    def _person(self) -> float:
        return person_size(self.site.grower.people)

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        if not isinstance(request, TreeSum):
            return share
        grower = self.site.grower
        assert isinstance(share, Share) and grower.secret
        part = self._person / math.sqrt(max(peers.sharers - 1, 1))  # enough without any one site's
        secret = grower.secret.branch(request.terms().hex())
        return Share(with_noise(share.values, grower.need(request), part, secret))
