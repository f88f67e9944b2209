"""Whether a count over the federation lies in a barred range, such as 1 to 4, without anybody learning it.

For each barred value k, the sites add up r(count - k) and rs(count - k) modulo a prime, where r and s are
random numbers that all sites know and the server does not. If the count is k, both totals are 0. Otherwise
the first is uniformly random, and their quotient is s. The sum of a cell's s is its ticket, which the server
can thus work out only if the count is none of the barred values. It can show the tickets to the sites later,
as proof.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from unskew.errors import BadMessage
from unskew.secagg.secret import Secret

PRIME = 2**31 - 1
MOST_SLOTS = 2**23

Ints = NDArray[np.int64]
Range = tuple[int, int]  # the lowest and the highest count that is barred; (1, 0) bars none


class Thresholds(NamedTuple):
    """For each cell, its lowest barred count and how many there are.

    A `secret` is one that all sites have and the server lacks. It must differ for each run, roster and query.
    """

    lows: Ints
    widths: Ints

    @classmethod
    def barring(cls, ranges: Sequence[Range]) -> Thresholds:
        lows, highs = np.array(ranges, np.int64).reshape(-1, 2).T
        if (widths := highs - lows + 1).sum() > MOST_SLOTS:
            raise BadMessage("the server asked about too many counts at once")
        return cls(lows, widths)

    @property
    def length(self) -> int:
        """Of a share, in whole numbers."""
        return 2 * int(self.widths.sum())

    def share(self, counts: ArrayLike, secret: Secret, place: int, sites: int) -> Ints:
        """Of the site that has this `place` in a roster of so many `sites`."""
        lows, widths = self
        own = np.minimum(np.asarray(counts, np.int64).ravel(), lows + widths)
        cell = np.repeat(np.arange(len(widths)), widths)
        turned = np.arange(len(cell)) + _draw(secret, "turn", len(widths))[cell]  # hides which k it was
        distance = (own[cell] - (place == 0) * (lows[cell] + turned % widths[cell])) % PRIME
        first = _draw(secret, "r", len(cell)) * distance % PRIME
        pair = np.concatenate([first, first * _draw(secret, "s", len(cell)) % PRIME])
        # Shares of zero, since the totals are of whole numbers, whose carries would tell of single sites.
        mine, next_one = (_draw(secret, f"zero {index % sites}", len(pair)) for index in (place, place + 1))
        return np.asarray((pair + mine - next_one) % PRIME)

    def tickets(self, total: Ints) -> Ints:
        """At the server: for each cell its ticket, or 0 if its count is barred."""
        first, second = total.reshape(2, -1) % PRIME
        tickets = self._by_cell(second * _inverse(first) % PRIME) % PRIME + 1
        return np.where(self._by_cell(first == 0) > 0, 0, tickets)

    def true_tickets(self, secret: Secret) -> Ints:
        """At a site."""
        return self._by_cell(_draw(secret, "s", self.length // 2)) % PRIME + 1

    def _by_cell(self, slots: Ints | NDArray[np.bool_]) -> Ints:
        totals = np.append(0, np.cumsum(slots, dtype=np.int64))
        return np.asarray(np.diff(totals[np.append(0, np.cumsum(self.widths))]), np.int64)


def _draw(secret: Secret, purpose: str, count: int) -> Ints:
    """From 1 to PRIME - 1."""
    return (secret.words(purpose, count) % np.uint64(PRIME - 1)).astype(np.int64) + 1


def _inverse(numbers: Ints) -> Ints:
    """Modulo PRIME, by Fermat's little theorem; 0 for 0."""
    result = np.ones_like(numbers)
    for bit in f"{PRIME - 2:b}":
        result = result * result % PRIME
        if bit == "1":
            result = result * numbers % PRIME
    return result
