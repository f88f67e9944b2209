"""Ways to share rows among sites.

Each takes `y` [rows], the rows' classes as 0..C-1 with none absent, and returns every site's row numbers in
rising order. No row is given twice and no site is empty; rows that fit nowhere are given to nobody.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from unskew.base.text import printable
from unskew.errors import InputError

Ints = NDArray[np.int64]

SMALLEST_UNEQUAL_SITE = 10
UNEQUAL_ATTEMPTS = 100


def rows_by(key: Ints, groups: int) -> list[Ints]:
    """The row numbers of each value of `key` in 0..groups-1, rising. Rows with key -1 are in no group."""
    order = np.argsort(key, kind="stable")
    return np.split(order, np.searchsorted(key[order], np.arange(groups)))[1:]


def iid(y: Ints, sites: int, rng: Generator) -> list[Ints]:
    """Rows at random; sizes differ by one at most."""
    _need_rows(len(y), sites, 1, "row")
    return rows_by(rng.permutation(len(y)) % sites, sites)


def dirichlet(y: Ints, sites: int, alpha: float, rng: Generator) -> list[Ints]:
    """Equal sizes, each site's class mix drawn from Dirichlet(alpha C p) (Hsu et al. 2019).

    `alpha` is per class: the paper's is C times as large. Sites draw a row each in turn, so that classes
    that run out do not leave the last sites with only the remains.
    """
    _need_rows(len(y), sites, 1, "row")
    sizes = np.bincount(y)
    shares = rng.dirichlet(alpha * len(sizes) * sizes / len(y), size=sites)
    left = sizes.copy()
    edges = [row.data for row in shares.cumsum(axis=1)]  # as quick to search as lists, and free to make
    counts = np.zeros((sites, len(sizes)), dtype=np.int64)
    for turn in range(len(y) // sites * sites):
        site = turn % sites
        drawn = _draw(edges[site], rng)
        if drawn is None or not left[drawn]:  # exhausted classes leave a site's shares when it first notices
            remaining = shares[site] * (left > 0)
            edges[site] = remaining.cumsum().data
            drawn = _draw(edges[site], rng)
            if drawn is None:
                drawn = int(rng.choice(len(left), p=left / left.sum()))
        left[drawn] -= 1
        counts[site, drawn] += 1
    return _hand_out(y, counts, rng)


def dirichlet_unequal(y: Ints, sites: int, alpha: float, rng: Generator, key: str = "alpha") -> list[Ints]:
    """Each class shared among the sites by Dirichlet(alpha), so that sizes differ too (Li et al. 2022).

    `key` is the job's name for `alpha`, for the message when no draw gives every site enough rows.
    """
    _need_rows(len(y), sites, SMALLEST_UNEQUAL_SITE, "row")
    best = 0
    for _ in range(UNEQUAL_ATTEMPTS):
        counts = _unequal_counts(np.bincount(y), sites, alpha, rng)
        smallest = int(counts.sum(axis=1).min())
        if smallest >= SMALLEST_UNEQUAL_SITE:
            return _hand_out(y, counts, rng)
        best = max(best, smallest)
    raise InputError(
        f"Each of {sites:,} sites needs {SMALLEST_UNEQUAL_SITE} of the {len(y):,} rows, but in "
        f"{UNEQUAL_ATTEMPTS} draws with simulation.{key} = {alpha:g} the smallest site had {best} at best. "
        f"Raise simulation.{key} or lower simulation.sites."
    )


def classes(
    y: Ints, sites: int, each: int, rng: Generator, names: Sequence[str], noun: str = "classes"
) -> list[Ints]:
    """Site i holds class i mod C and `each` - 1 others; a class is shared evenly among its holders.

    `names` and `noun` are for messages: the rotations split shares out domains in the same way.
    """
    sizes = np.bincount(y)
    _check_coverage(len(sizes), sites, each, noun)
    _need_rows(len(y), sites, each, "row")
    holds = _choose_classes(len(sizes), sites, each, rng)
    counts = np.zeros(holds.shape, dtype=np.int64)
    for index, size in enumerate(sizes):
        holders = rng.permutation(np.flatnonzero(holds[:, index]))
        if size < len(holders):
            raise InputError(
                f"With {each} of the {len(sizes)} {noun} at each of {sites:,} sites, {len(holders):,} sites "
                f"share {printable(names[index])!r}, which has only {size:,} rows. Lower simulation.sites "
                f"or simulation.{noun}_per_site."
            )
        counts[holders, index] = size // len(holders) + (np.arange(len(holders)) < size % len(holders))
    return _hand_out(y, counts, rng)


def shards(y: Ints, sites: int, each: int, rng: Generator) -> list[Ints]:
    """Rows sorted by class, cut into equal shards, `each` to a site (McMahan et al. 2017).

    The remainder is dropped at random before sorting; cutting it off the end could remove the last class.
    """
    _need_rows(len(y), sites, each, "shard")
    size = len(y) // (sites * each)
    kept = rng.permutation(len(y))[: size * sites * each]
    owner = np.full(len(y), -1)
    owner[kept[np.argsort(y[kept], kind="stable")]] = np.repeat(rng.permutation(sites * each) // each, size)
    return rows_by(owner, sites)


def _need_rows(rows: int, sites: int, each: int, noun: str) -> None:
    if rows < sites * each:
        raise InputError(
            f"{sites:,} honest sites with at least {each} {noun}{'s' * (each != 1)} each need "
            f"{sites * each:,} rows, and there are {rows:,}. "
            + (f"Lower simulation.sites to {rows // each:,} or fewer." if rows >= each else "Use more data.")
        )


def _draw(edges: Sequence[float], rng: Generator) -> int | None:
    """An index with the chances whose running sums are `edges`; None if all are zero."""
    index = bisect_right(edges, rng.random() * edges[-1])
    return index if index < len(edges) else None


def _hand_out(y: Ints, counts: Ints, rng: Generator) -> list[Ints]:
    """Give site i `counts[i, c]` random rows of class c."""
    sites = len(counts)
    owner = np.full(len(y), -1)
    for rows, wanted in zip(rows_by(y, counts.shape[1]), counts.T, strict=True):
        owner[rng.permutation(rows)[: wanted.sum()]] = np.repeat(np.arange(sites), wanted)
    return rows_by(owner, sites)


def _unequal_counts(sizes: Ints, sites: int, alpha: float, rng: Generator) -> Ints:
    counts = np.zeros((sites, len(sizes)), dtype=np.int64)
    held = np.zeros(sites, dtype=np.int64)
    for index, size in enumerate(sizes):
        # Drawing among the sites with room equals zeroing the others and renormalising. Their order is
        # shuffled because rounding the cuts down would otherwise always starve the first.
        hungry = rng.permutation(np.flatnonzero(held * sites < sizes.sum()))
        cuts = (rng.dirichlet(np.full(len(hungry), alpha)).cumsum()[:-1] * size).astype(np.int64)
        counts[hungry, index] = np.diff(cuts, prepend=0, append=size)
        held += counts[:, index]
    return counts


def _check_coverage(total: int, sites: int, each: int, noun: str) -> None:
    if each > total:
        raise InputError(
            f"simulation.{noun}_per_site is {each}, but there are only {total} {noun}. Lower it to {total}."
        )
    if sites * each < total:
        raise InputError(
            f"{sites} honest sites × {each} each = {sites * each}, fewer than the {total} {noun}, so some "
            f"would be held by nobody. Use at least {-(-total // each)} honest sites (simulation.sites), "
            f"or set simulation.{noun}_per_site to {-(-total // sites)}."
        )


def _choose_classes(total: int, sites: int, each: int, rng: Generator) -> NDArray[np.bool_]:
    """[sites, total]: who holds what, with every class held."""
    order = rng.random((sites, total))
    own = (np.arange(sites), np.arange(sites) % total)
    order[own] = -1
    holds = np.zeros((sites, total), dtype=bool)
    np.put_along_axis(holds, order.argsort(axis=1)[:, :each], True, axis=1)
    holders, spare = holds.sum(axis=0), holds.copy()
    spare[own] = False
    places = np.flatnonzero(spare & (holders > 1)).tolist()  # of the classes that a site could give up
    for unheld in np.flatnonzero(holders == 0):
        site, index = divmod(places.pop(rng.choice(len(places))), total)
        holds[site, index], holds[site, unheld], spare[site, index] = False, True, False
        holders[index] -= 1
        for last in np.flatnonzero(spare[:, index]) if holders[index] == 1 else ():
            del places[bisect_left(places, last * total + index)]
    return holds
