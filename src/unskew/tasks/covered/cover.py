"""What every task's cover provides, and the groups that its histograms are made of."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.census.guarded.figures import UNIT, Blur, Floats, People
from unskew.data.samples import Samples
from unskew.secagg.blind.counts import FIVE
from unskew.tasks.task import Task, outputs_in_batches

Ints = NDArray[np.int64]
Rows = NDArray[np.intp]

MOST_GROUPS = 40


@dataclass(frozen=True)
class ScoreCover:
    """By itself it suits a tally that has only sums over all rows."""

    task: Task

    def tallies(self, model: nn.Module, samples: Samples, blur: Blur) -> tuple[Ints, Ints]:
        """As `Task.tallies`, but fit to leave the site. The total has to be `restored`."""
        task = self.task
        if type(self) is ScoreCover or not len(samples):
            return task.tallies(model, samples)
        total, own = np.zeros(task.tally_length, np.int64), np.zeros(task.own.tally_length, np.int64)
        facts = []
        for _, outputs, targets in outputs_in_batches(model, samples, task.own.step):
            total += task.tally_batch(outputs, targets)
            if task.own.metrics:
                own += task.own.tally_batch(*task.in_own_terms(outputs, targets))
            facts.append(self.facts(outputs, targets).double())
        self.hide(total, torch.cat(facts).numpy(), blur)
        return total, own

    def facts(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """What `hide` needs of each row, [n, k]."""
        raise NotImplementedError

    def hide(self, tally: Ints, facts: Floats, blur: Blur) -> None:
        """Overwrite all that is finer than a sum over the rows."""

    def restored(self, total: NDArray[Any]) -> NDArray[Any]:
        """A tally or its routine part, from the sites' total. Its counts may be fractions."""
        return total


def parts(tally: NDArray[Any], *lengths: int) -> list[NDArray[Any]]:
    """Views, which are empty beyond the tally's end."""
    return np.split(tally, np.cumsum(lengths))[:-1]


def groups(values: Floats, rows: Rows, people: People, most: int = MOST_GROUPS) -> list[Rows]:
    """These rows in runs of like `values`, with five people or more in each; none if there are fewer."""
    ranked, count = rows[values[rows].argsort(kind="stable")], min(most, len(rows) // FIVE)
    while count:
        runs = np.array_split(ranked, count)
        if people.codes is None or all(len(np.unique(people.codes[run])) >= FIVE for run in runs):
            return runs
        count //= 2
    return []


def tamed(values: Floats) -> Floats:
    """A group's values, with either end pulled in if it lies far out. It would smear all the others."""
    _, low, *_, high, _ = np.sort(values).tolist()
    return values.clip(low - 3 * (high - low), high + 3 * (high - low))


def spread(mean: Floats | float, deviation: float, edges: Floats) -> Floats:
    """A normal distribution's share in each bin, for each mean. The outer bins take the tails."""
    inner = (edges[1:-1] - np.asarray(mean)[..., None]) / max(deviation, 1e-9)
    return np.asarray(np.diff(torch.special.ndtr(torch.from_numpy(inner)).numpy(), prepend=0.0, append=1.0))


def moved(values: Floats, rows: Rows, blur: Blur, purpose: str) -> tuple[float, float, float]:
    """The number, mean and deviation of fewer than five people's rows, with noise.

    Half of it is the same for every model, so that the evaluations of a run cannot average it away.
    """
    own, scale = values[rows], max(float(values.std()), 0.1 + 0.3 * abs(float(values[rows].mean())))
    steady = blur.normal(purpose, [len(rows)], 3)
    shift, stretch = (steady[1:] + blur.normal(purpose, own, 2)) / math.sqrt(2)
    people = blur.people.count(np.isin(np.arange(len(values)), rows))
    deviation = max(float(own.std()), scale / 5) * math.exp(stretch / 3)
    return len(rows) * math.exp(steady[0] / 2 - 1 / 8), own.mean() + shift * scale / (2 * people), deviation


def histogram(values: Floats, chosen: NDArray[np.bool_], edges: Floats, blur: Blur, purpose: str) -> Ints:
    """Of the `chosen` rows, in units."""

    def clouds(rows: Rows) -> Iterator[tuple[float, float, float]]:
        runs = groups(values, rows, blur.people)
        yield from ((len(own), own.mean(), own.std()) for own in (tamed(values[run]) for run in runs))
        if len(rows) and not runs:
            yield moved(values, rows, blur, purpose)

    values = np.nan_to_num(values).clip(edges[0], edges[-1])
    found = (
        rows * spread(mean, deviation, edges) for rows, mean, deviation in clouds(np.flatnonzero(chosen))
    )
    return in_units(sum(found, np.zeros(len(edges) - 1)))


def in_units(counts: Floats) -> Ints:
    """Rounded so that the sum is kept."""
    return np.asarray(np.diff(np.rint(counts.ravel().cumsum() * UNIT), prepend=0).clip(min=0), np.int64)


def apportioned(noisy: Floats, total: float, most: Floats | float = math.inf) -> Floats:
    """The whole numbers nearest to `noisy`, from 0 to `most`, that add up to `total`."""
    low, high = noisy.min() - total, noisy.max()
    for _ in range(60):
        level = (low + high) / 2
        low, high = (level, high) if (noisy - level).clip(0, most).sum() > total else (low, level)
    return np.asarray(np.diff((noisy - high).clip(0, most).cumsum().round(), prepend=0.0))
