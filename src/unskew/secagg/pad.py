"""The pad: one more mask, which keeps a late upload from completing an abandoned attempt.

Its key is released in shares (Shamir 1979), so that the sites that were left out cannot release it alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import combinations

from unskew.secagg.handshake import Agreement
from unskew.secagg.masks import KEY_BYTES, derive_key

_PRIME = 2**255 - 19
_FEWEST = 3  # shares that give the key, as many as a sum has sites
_TRIED = 8  # shares among which the right ones are looked for


def shares_needed(plan: Agreement) -> int:
    """One site may always drop out after its contribution."""
    return max(1, min(_FEWEST, len(plan.roster) - 1))


def pad_key(group_secret: bytes, plan: Agreement) -> bytes:
    return _on_polynomial(group_secret, plan, 0)


def pad_share(group_secret: bytes, plan: Agreement, site: str) -> bytes:
    return _on_polynomial(group_secret, plan, plan.roster.index(site) + 1)


def possible_keys(plan: Agreement, shares: Mapping[str, bytes]) -> Iterator[tuple[bytes, list[str]]]:
    """Each with the sites whose shares are wrong if it is right."""
    places = {site: place for place, site in enumerate(plan.roster, 1)}
    for sites in combinations(list(shares)[:_TRIED], shares_needed(plan)):
        points = {places[site]: int.from_bytes(shares[site]) for site in sites}
        weights = {x: y * pow(_apart(x, x, points), -1, _PRIME) for x, y in points.items()}
        yield (
            _through(weights, 0),
            [s for s, share in shares.items() if share != _through(weights, places[s])],
        )


def _on_polynomial(group_secret: bytes, plan: Agreement, place: int) -> bytes:
    drawn = derive_key(group_secret, b"pad", plan.digest, KEY_BYTES * shares_needed(plan))
    terms = (int.from_bytes(drawn[at : at + KEY_BYTES]) for at in range(0, len(drawn), KEY_BYTES))
    return (sum(term * place**power for power, term in enumerate(terms)) % _PRIME).to_bytes(KEY_BYTES)


def _through(weights: Mapping[int, int], place: int) -> bytes:
    """Lagrange's polynomial."""
    return (sum(own * _apart(place, x, weights) for x, own in weights.items()) % _PRIME).to_bytes(KEY_BYTES)


def _apart(place: int, left_out: int, points: Mapping[int, int]) -> int:
    return math.prod(place - x for x in points if x != left_out)
