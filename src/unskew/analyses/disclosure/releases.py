"""A site's memory of whom each analysis covered. It holds hashes of rows, and never leaves the site."""

from __future__ import annotations

import json
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from unskew.analyses.study import Ints, Mask
from unskew.errors import BadMessage, InputError

FORMAT = 1

Keys = NDArray[np.uint64]
Kind = Literal["cohort", "labelled", "rows", "column", "branch"]

_WITHIN = {"branch": 1, "rows": 2}  # the place of the cover to which one of this kind is confined


class Cover(NamedTuple):
    """Names a set of people that a run has summed over. All sites name it alike.

    It is the run's `cohort`, or those of it that are `labelled`; the `rows` of a fit of `columns`, or of a
    group; a `column`'s filled rows; or those that take a `branch` of a condition in `data.derive`.
    """

    run: str
    place: int
    kind: Kind
    columns: tuple[str, ...] = ()

    def subtracts(self, other: Cover) -> bool:
        """Whether sums over the two may be of the same thing."""
        kinds = {self.kind, other.kind}
        if "branch" in kinds:
            return kinds <= {"branch", "cohort", "rows"}
        return kinds in ({"cohort"}, {"rows"}) or not set(self.columns).isdisjoint(other.columns)


@dataclass(frozen=True)
class Release:
    """For each of one run's covers, which of these rows are in it."""

    rows: Keys  # distinct
    people: Keys  # for each row
    members: Mask  # [covers, rows]
    where: str  # the cohort's condition

    def distances(self, earlier: Release | None, pairs: Sequence[tuple[Cover, Cover]]) -> list[int]:
        """For each pair of one of our covers and one of theirs, how many people are in only one."""
        if earlier is None:
            nobody = np.zeros((3 + max(other.place for _, other in pairs), 0), bool)
            earlier = Release(self.rows[:0], self.people[:0], nobody, "")
        if any(not 0 <= other.place < len(earlier.members) for _, other in pairs):
            raise BadMessage("the server named people that no earlier analysis covered")
        _, ours, theirs = np.intersect1d(self.rows, earlier.rows, assume_unique=True, return_indices=True)
        # In the same cohort, a row that has gone and one that has come may be one, which was corrected.
        may_be_one = self.where == earlier.where and np.array_equal(self.people, self.rows)
        found = []
        for own, other in pairs:
            new, old = (
                self._only(own, ours, earlier, other, theirs),
                earlier._only(other, theirs, self, own, ours),
            )
            corrected = min(new.sum() - new[ours].sum(), old.sum() - old[theirs].sum())
            found.append(len(np.union1d(self.people[new], earlier.people[old])) - corrected * may_be_one)
        return found

    def _only(self, own: Cover, ours: Ints, others: Release, other: Cover, theirs: Ints) -> Mask:
        """Our rows in `own` that are not in `other`. Beside a branch, only those count that both runs had."""
        is_outside = np.ones(len(self.rows), bool)
        if "branch" in (own.kind, other.kind) and other.kind in _WITHIN:
            is_outside[:] = False
            is_outside[ours] = others.members[_WITHIN[other.kind], theirs]
        is_outside[ours] &= ~others.members[other.place, theirs]
        return np.asarray(self.members[own.place] & is_outside)


def remembered(memory: MutableMapping[str, bytes]) -> list[Cover]:
    return [cover for run in memory for cover in _covers(run, memory[run])]


def remember(memory: MutableMapping[str, bytes], covers: Sequence[Cover], release: Release) -> None:
    arrays: dict[str, NDArray[Any]] = {
        "rows": release.rows,
        "people": release.people,
        "members": np.packbits(release.members, 1),
    }
    head = json.dumps({"format": FORMAT, "where": release.where, "covers": [own[2:] for own in covers]})
    memory[covers[0].run] = head.encode() + b"\n" + safetensors.numpy.save(arrays)


def recall(memory: MutableMapping[str, bytes], run: str) -> Release | None:
    """None for a run in which this site had no part."""
    if run not in memory:
        return None
    head, _, rest = memory[run].partition(b"\n")
    arrays = safetensors.numpy.load(rest)
    members = np.unpackbits(arrays["members"], 1, count=len(arrays["rows"])).view(bool)
    return Release(arrays["rows"], arrays["people"], members, json.loads(head)["where"])


def _covers(run: str, stored: bytes) -> list[Cover]:
    head = json.loads(stored[: stored.index(b"\n")])
    if head["format"] > FORMAT:
        raise InputError(
            "This site's memory of earlier analyses is from a newer unskew. Upgrade unskew.",
            public="its unskew is older than its folder",
        )
    return [Cover(run, place, kind, tuple(columns)) for place, (kind, columns) in enumerate(head["covers"])]
