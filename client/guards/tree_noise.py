"""The guard's noise for trees: under every count, bin and leaf, as much as one person can add to it."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from unskew.client.guards.guard import Guard
from unskew.client.visits import person_size
from unskew.protos.requests import Request
from unskew.secagg.handshake import Peers
from unskew.secagg.secret import Secret
from unskew.strategies.rounds.boosting import TreeSum
from unskew.sums.share import Bounded, Share
from unskew.trees.queries import NoiseNeed
from unskew.trees.sums import Ints

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData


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
