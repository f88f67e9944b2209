"""Keeping rows back from training."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from unskew.base.rng import seed_for
from unskew.data.raw import RawData, mixed

Raw = TypeVar("Raw", bound=RawData)

BUCKETS = 16

_FEW_CASES = 200
_COPIES = 8  # identical rows that stay together; more than that is a common case, not a duplicate
_SLACK = 0.03  # how far a class's held rows may stray from their due number, if that is more than one row


def hold_back(raw: Raw, share: float, seed: int, purpose: str) -> tuple[Raw, Raw]:
    """Split into the rows kept for training and about `share` of each class held back, both in order.

    A unit (a group, or the copies of a row) goes where a hash of its content sends it, unless that would
    take its class too far from `share`. Each choice looks only at earlier rows, so appending rows moves
    none, and reordering a large file leaves most where they were. The first row of every class is kept.
    """
    if share <= 0 or not len(raw):
        return raw, raw.take([])
    groups = raw.groups()
    keys = _copies(raw.fingerprints()) if groups is None else groups
    keys, first, unit_of = np.unique(keys, return_index=True, return_inverse=True)
    codes = raw.targets.codes if raw.targets else np.zeros(len(raw), np.intp)
    wanted = mixed(keys ^ np.uint64(seed_for(seed, "holdout", purpose))) < share * 2.0**64
    pinned = np.zeros(len(keys), bool)
    pinned[unit_of[np.unique(codes, return_index=True)[1]]] = True

    held = np.zeros(len(keys), bool)
    in_order = np.lexsort((first, codes[first]))
    for units in np.split(in_order, np.flatnonzero(np.diff(codes[first][in_order])) + 1):
        held[units] = _balanced(wanted[units], pinned[units], share)
    return raw.take(~held[unit_of]), raw.take(held[unit_of])


def _copies(fingerprints: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One key for every `_COPIES` identical rows."""
    order = np.argsort(fingerprints, kind="stable")
    ranked = fingerprints[order]
    occurrence = np.empty(len(order), np.uint64)
    occurrence[order] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
    return fingerprints + occurrence // np.uint64(_COPIES)


def _balanced(wanted: NDArray[np.bool_], pinned: NDArray[np.bool_], share: float) -> list[bool]:
    """Follow `wanted` through one class's units, overruling it to stay near `share` of them."""
    due = share * np.arange(1, len(wanted) + 1)
    slack = np.maximum(1 - 1e-9, _SLACK * due)
    choices, held = [], 0
    bounds = zip((due - slack).tolist(), (due + slack).tolist(), strict=True)
    for want, pin, (fewest, most) in zip(wanted.tolist(), pinned.tolist(), bounds, strict=True):
        choice = not pin and (held < fewest or (want and held + 1 <= most))
        choices.append(choice)
        held += choice
    return choices


def content_keys(raw: RawData) -> NDArray[np.uint64]:
    """What keeps a group, or the copies of a row, together."""
    groups = raw.groups()
    return raw.fingerprints() if groups is None else groups


def by_content(keys: NDArray[np.uint64], share: float, seed: int) -> NDArray[np.bool_]:
    """About `share` of the rows. Each goes by its own key alone, so it doesn't matter which site holds it."""
    return mixed(keys ^ np.uint64(seed_for(seed, "by content"))) < share * 2.0**64


def buckets(keys: NDArray[np.uint64]) -> NDArray[np.intp]:
    return (mixed(keys) % np.uint64(BUCKETS)).astype(np.intp)


def is_repetitive(counts: NDArray[np.int64], inputs: int = 1) -> bool:
    """Whether rows with these counts by bucket are copies of so few that `by_content` hides whole cases.

    With about as many cases as `inputs`, as from one column of codes, no case tells of any other.
    """
    mean = max(float(counts.mean()), 1.0)
    copies = float(counts.var(ddof=1)) / mean  # 1 for rows that all differ
    rows = mean * BUCKETS
    return copies > max(_COPIES, rows / _FEW_CASES) or copies > max(3, rows / (3 * inputs))
