"""The true rows, which mark an attack's guesses.

A row is *rebuilt* if a guess lies within half of the way from it to the nearest row of another person.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from unskew.audit.finding import judged
from unskew.reports.audit_result import Count

_PAIRS = 2**23  # distances that are held at once
_SAMPLE = 256
_REBUILT = 0.5


class Misses(NamedTuple):
    """How far the best guess is from each row, as a share of the way to the nearest other; at most 1."""

    rows: Tensor
    others: Tensor

    @classmethod
    def best(cls, attempts: Sequence[Misses]) -> Misses:
        return cls(*(torch.stack(own).amin(0) for own in zip(*attempts, strict=True)))

    def among(self, rows: Tensor) -> Misses:
        return Misses(self.rows[rows], self.others)

    def counted(self) -> Count:
        """A hit is certain if it is twice as close as any guess came to any of the others."""
        rebuilt, by_chance = (int((own < _REBUILT).sum()) for own in self)
        certain = int((self.rows < self.others.min() / 2).sum())
        return judged(rebuilt, len(self.rows), by_chance, len(self.others), certain)


@dataclass(frozen=True)
class Population:
    """The rows that the sites trained on, as the model got them, and `others` that no site trained on."""

    rows: Tensor  # [n, inputs]
    labels: Tensor  # [n, ...]
    people: Tensor  # [n]
    sites: dict[str, slice]
    others: Tensor
    other_labels: Tensor
    norm: float = 2.0  # of the distance; 0 counts the inputs that differ

    def seen_as(self, change: Callable[[Tensor], Tensor], norm: float = 2.0) -> Population:
        return replace(self, rows=change(self.rows), others=change(self.others), norm=norm)

    def unknown_to(self, site: str | None) -> Tensor:
        """Which rows are worth rebuilding for this site, or for the server."""
        unknown = torch.ones(len(self.rows), dtype=torch.bool)
        unknown[self.sites[site] if site else slice(0)] = False
        return unknown

    def misses(self, guesses: Tensor) -> Misses:
        guesses = guesses[guesses.isfinite().all(1)].clamp(-1e9, 1e9)
        nobody = torch.full((len(self.others),), -1)
        return Misses(
            self._misses(self.rows, self.people, guesses), self._misses(self.others, nobody, guesses)
        )

    def marked(self, guesses: Tensor, site: str | None) -> Count:
        return self.misses(guesses).among(self.unknown_to(site)).counted()

    def _misses(self, targets: Tensor, people: Tensor, guesses: Tensor) -> Tensor:
        missed = torch.full((len(targets),), torch.inf)
        for some in guesses.split(max(1, _PAIRS // len(targets))) if len(guesses) else ():
            missed = torch.minimum(missed, torch.cdist(targets, some, self.norm).amin(1))
        # A few rows show which targets were missed by far, and that saves comparing all with all.
        near = missed < self._apart(targets, people, slice(None, None, len(self.rows) // _SAMPLE + 1))
        shares = missed[near] / self._apart(targets[near], people[near], slice(None))
        return torch.ones(len(targets)).masked_scatter(near, shares.nan_to_num(1).clamp(max=1))

    def _apart(self, targets: Tensor, people: Tensor, among: slice) -> Tensor:
        """In float64, since the distance between two copies of a row has to come out as next to none."""
        rows, theirs = self.rows[among].double(), self.people[among]
        size = max(1, _PAIRS // len(rows))
        apart = [
            torch.cdist(some, rows, self.norm).masked_fill_(own[:, None] == theirs, torch.inf).amin(1)
            for some, own in zip(targets.double().split(size), people.split(size), strict=True)
        ]
        return torch.nn.functional.threshold(torch.cat(apart).float(), 1e-4, 0.0)
