"""Sums whose whole privacy budget goes on the first roster that is tried."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, MutableMapping
from contextlib import suppress
from typing import TypeVar

from unskew.base.text import listed
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.exchange import MOST_REPEATS

T = TypeVar("T")


class _RosterChanged(SumFailed):
    pass


class FirstRosters:
    """Such a roster is asked again if one of it fails, and `kept` for a restart."""

    def __init__(self) -> None:
        self.kept: MutableMapping[str, bytes] = {}
        self._purpose = ""  # of the sum in hand, if it is one of these

    def add_up(self, purpose: str, sites: Collection[str], over: Callable[[Collection[str]], T]) -> T:
        self._purpose = purpose
        try:
            for _ in range(MOST_REPEATS - 1):
                with suppress(_RosterChanged):
                    return over(self._first() or sites)
            return over(self._first())
        finally:
            self._purpose = ""

    def check(self, roster: Collection[str]) -> None:
        """Before these sites are asked for their shares."""
        if not self._purpose:
            return
        if not (first := self._first()):
            self.kept[f"roster {self._purpose}"] = json.dumps(sorted(roster)).encode()
        elif missing := sorted(set(first).difference(roster)):
            raise _RosterChanged(
                self._purpose,
                f"it lacks {listed(missing)}. Under privacy.epsilon only the sites that began it can finish"
                " it, which they can when the job is resumed, at no new charge",
            )

    def _first(self) -> list[str]:
        return list(json.loads(self.kept.get(f"roster {self._purpose}", b"[]")))
