"""A site's rows: what it keeps back, and which of the rest a request means."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from unskew.base.rng import stream
from unskew.data.holdout import hold_back
from unskew.data.raw import RawData
from unskew.job import Job
from unskew.protos.requests import ANY_CLASS, CYCLE, Draw


@dataclass(frozen=True)
class Rows:
    train: RawData
    held: RawData  # for scoring, when the server has no test set

    @classmethod
    def of(cls, raw: RawData, job: Job) -> Rows:
        return cls(*hold_back(raw, job.seeded_holdout, job.seed, "holdout"))


class Sampler:
    """Turns draws into row indices. Shuffles derive from the seed, so a repeated draw gives the same rows.

    A cycling draw is cut to the number of rows held, or to `repeats` if that is more, which hides the number.
    """

    def __init__(self, y: torch.Tensor, seed: int, site: str, repeats: int = 0) -> None:
        self._y, self._seed, self._site, self._repeats = y, seed, site, repeats
        self._rows: dict[int, torch.Tensor] = {ANY_CLASS: torch.arange(len(y))}
        self._laps: dict[int, tuple[int, torch.Tensor]] = {}

    def window(self, position: float, count: int) -> torch.Tensor:
        """Rows from `position` passes on. They wrap round within one shuffle, so that none comes twice."""
        order = self._shuffled(ANY_CLASS, lap := int(position + 1e-9))
        return order[(round((position - lap) * len(order)) + torch.arange(count)) % len(order)]

    def indices(self, draw: Draw) -> torch.Tensor:
        label, start, count, lap = draw
        if label not in self._rows:
            self._rows[label] = torch.where(self._y == label)[0]
        if not (n := len(self._rows[label])):
            return self._rows[label]
        if lap != CYCLE:
            return self._shuffled(label, lap)[start : start + count]
        (lap, start), count = divmod(start, n), min(count, max(n, self._repeats))
        pieces = [self._shuffled(label, lap)[start : start + count]]
        while count := count - len(pieces[-1]):
            pieces.append(self._shuffled(label, lap + len(pieces))[:count])
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _shuffled(self, label: int, lap: int) -> torch.Tensor:
        if label not in self._laps or self._laps[label][0] != lap:
            rows = self._rows[label]
            order = stream(self._seed, "rows", self._site, label, lap).permutation(len(rows))
            self._laps[label] = lap, rows[torch.from_numpy(order)]
        return self._laps[label][1]
