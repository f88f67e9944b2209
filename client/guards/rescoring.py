"""A site's memory of whom it has scored, so that no two jobs' exact scores can be subtracted for a person."""

from __future__ import annotations

import json
from collections.abc import MutableMapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unskew.data.raw import RawData, distinct, mixed
from unskew.errors import InputError
from unskew.secagg.blind.counts import FIVE

FORMAT = 1
SCORED = "scored"  # the name of the memory, which has an entry for each run

Keys = NDArray[np.uint64]
Mask = NDArray[np.bool_]


class Scored(NamedTuple):
    rows: RawData
    times: int = 1  # the most jobs that have scored any one of them, with this one


class _Set(NamedTuple):
    rows: Keys
    people: Keys  # for each row

    @classmethod
    def loaded(cls, entry: bytes) -> tuple[_Set, int]:
        line, _, keys = entry.partition(b"\n")
        if (head := json.loads(line))["format"] > FORMAT:
            raise InputError(
                "This site's memory of earlier scores is from a newer unskew. Upgrade unskew.",
                public="its unskew is older than its folder",
            )
        return cls(*np.frombuffer(keys, "<u8").reshape(2, -1)), head["times"]

    def saved(self, times: int) -> bytes:
        head = json.dumps({"format": FORMAT, "times": times}).encode()
        return head + b"\n" + np.array(self, "<u8").tobytes()

    def only(self, kept: Mask) -> _Set:
        return _Set(self.rows[kept], self.people[kept])

    def is_near(self, other: _Set) -> bool:
        apart = (own.people[~np.isin(own.rows, rest.rows)] for own, rest in ((self, other), (other, self)))
        return 0 < len(np.union1d(*apart)) < FIVE


def scored(held: RawData, memory: MutableMapping[str, bytes], run: str, seed: int) -> Scored:
    """Those of the `held` rows that the run may score. It keeps them when it resumes."""
    if not len(held):
        return Scored(held)
    keys, groups = distinct(held.row_keys()), held.groups()
    if run not in memory:
        earlier = [_Set.loaded(memory[other])[0] for other in list(memory)]
        own = (whole := _Set(keys, keys if groups is None else groups)).only(_apart(whole, earlier, seed))
        times = sum((np.isin(own.rows, other.rows) for other in earlier), np.ones(len(own.rows), int))
        memory[run] = own.saved(int(times.max(initial=1)))
    own, most = _Set.loaded(memory[run])
    return Scored(held if (kept := np.isin(keys, own.rows)).all() else held.take(kept), most)


def _apart(own: _Set, earlier: list[_Set], seed: int) -> Mask:
    """All, or else a near set once more, or else less as many random people as it takes."""

    def is_fine(kept: Mask) -> bool:
        return not any(map(own.only(kept).is_near, earlier))

    kept = np.ones(len(own.rows), bool)
    again = (np.isin(own.rows, other.rows) for other in earlier if own.is_near(other))
    if (found := next(filter(is_fine, [kept, *again]), None)) is not None:
        return found
    lots = mixed(own.people ^ np.uint64(seed))
    for lot in np.unique(lots):
        if is_fine(kept := lots > lot):
            break
    return kept
