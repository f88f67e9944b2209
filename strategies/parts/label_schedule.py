"""Stratify's bookkeeping: the schedule of labels, and who still has which."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, TypedDict

import numpy as np

from unskew.protos.requests import CYCLE, Draw
from unskew.strategies.parts.loops import Stratified
from unskew.strategies.state import Profile


def frequencies(loop: Stratified, counts: Sequence[int]) -> list[int]:
    """How often an epoch lists each label."""
    held = [count for count in counts if count > 0]
    if loop.schedule == "capped":
        cap = loop.per_class or int(np.median(held))
        return [min(count, cap) for count in counts]
    if loop.schedule == "uniform":
        return [(loop.per_class or min(held)) if count else 0 for count in counts]
    return list(counts)


def longest_runs(
    labels: Sequence[int], candidates: Mapping[int, Sequence[str]], rng: np.random.Generator
) -> list[Any]:
    """Cut a chunk into [site, labels] tasks: at each place, the candidate that can serve the longest run."""
    tasks, start = [], 0
    while start < len(labels):
        running, end = list(candidates[labels[start]]), start + 1
        while end < len(labels) and (able := [site for site in running if site in candidates[labels[end]]]):
            running, end = able, end + 1
        tasks.append([running[rng.integers(len(running))], list(labels[start:end])])
        start = end
    return tasks


class LabelProgress(TypedDict):
    """Of one label, as the state keeps it."""

    epoch: int
    lap: int
    at: dict[str, int]  # by site
    spent: list[str]


class Pools:
    """For each label, how far each holder has got in its rows, and who has run out.

    It works on copies of the saved entries that it touches, so a round that is cut short leaves no trace.
    """

    def __init__(
        self,
        loop: Stratified,
        saved: Mapping[str, LabelProgress],
        holders: Mapping[int, list[str]],
        epoch: int,
    ) -> None:
        self._loop, self._saved, self._holders, self._epoch = loop, saved, holders, epoch
        self.changed: dict[str, LabelProgress] = {}

    def _entry(self, label: int) -> LabelProgress:
        key = str(label)
        if key not in self.changed:
            old = self._saved.get(key, {"epoch": self._epoch, "lap": 0, "at": {}, "spent": []})
            self.changed[key] = old | {"at": dict(old["at"]), "spent": list(old["spent"])}
            if old["epoch"] != self._epoch and self._loop.when_spent == "leave":
                self._refill(self.changed[key])
        return self.changed[key]

    def _refill(self, entry: LabelProgress) -> None:
        entry.update({"epoch": self._epoch, "lap": entry["lap"] + 1, "at": {}, "spent": []})

    def pool(self, label: int, present: AbstractSet[str]) -> list[str]:
        entry, holders = self._entry(label), self._holders.get(label, [])
        oversampled = self._loop.schedule == "uniform" and self._loop.per_class is not None
        if oversampled and set(entry["spent"]).issuperset(holders) and any(entry["at"].values()):
            self._refill(entry)
        spent = set(entry["spent"])
        return [site for site in holders if site in present and site not in spent]

    def used_up(self, label: int) -> bool:
        """Whether nobody, present or not, has any of the label left for this epoch."""
        return not self.pool(label, set(self._holders.get(label, [])))

    def choose(
        self,
        label: int,
        pool: list[str],
        count: int,
        members: Mapping[str, Profile],
        rng: np.random.Generator,
    ) -> dict[str, int]:
        """Draw `count` times from the pool, with replacement."""
        if len(pool) == 1:
            return {pool[0]: count}
        weighted = self._loop.selection == "weighted"
        odds = np.array([members[site].counts[label] + 1e-9 if weighted else 1.0 for site in pool])
        return {
            site: int(n) for site, n in zip(pool, rng.multinomial(count, odds / odds.sum()), strict=True) if n
        }

    def take(self, site: str, label: int, count: int) -> Draw:
        entry = self._entry(label)
        start = entry["at"].get(site, 0)
        entry["at"][site] = start + count
        return [label, start, count, entry["lap"] if self._loop.when_spent == "leave" else CYCLE]

    def settle(self, site: str, draw: Draw, served: int) -> int:
        """Note how much of a draw the site served. Returns how many entries are left to redraw."""
        label, start, count, lap = draw
        entry = self._entry(label)
        if served < count:
            entry["at"][site] = min(entry["at"][site], start + served)
            if lap != CYCLE and site not in entry["spent"]:
                entry["spent"].append(site)
        return count - served

    def give_back(self, site: str, draw: Draw) -> int:
        """Undo a draw whose site did not answer."""
        entry = self._entry(draw[0])
        entry["at"][site] = min(entry["at"][site], draw[1])
        return draw[2]
