"""Two runs whose data differs by one person are subtracted: their means, counts and first sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from unskew.audit.attacks.attack import RowAttack
from unskew.audit.attacks.division import quotients
from unskew.audit.attacks.histograms import binned, opened
from unskew.audit.finding import NotTried
from unskew.audit.observations import Observation
from unskew.audit.population import Misses, Population
from unskew.audit.recording import Trace
from unskew.audit.viewpoint import Neighbour, Viewpoint
from unskew.reports.audit_result import Count
from unskew.trees.columns import columns_of
from unskew.trees.search import GRID, grid_values
from unskew.trees.sums import Ints

Guesses = Iterator[tuple[Population, Tensor]]  # with the population as they describe it
Subtract = Callable[[Trace, Trace, Viewpoint, int], Guesses]  # with, without, and the rows between them


def _means(whole: Trace, rest: Trace, view: Viewpoint, lacking: int) -> Guesses:
    """The columns that have no gaps, since the count of a column's gaps is not published."""
    ours, theirs, population = whole.scaling, rest.scaling, whole.population
    if not (whole.schema.columns or len(whole.schema.mean) == whole.inputs):
        return
    has_gaps = (population.rows == 0).any(0)
    if (used := ~ours.is_flag & ~has_gaps).any():
        count = sum(len(own.train) for own in view.run.rows.values())
        guess = (ours.centre - theirs.centre) / ours.spread * (count - lacking) / lacking
        yield population.seen_as(lambda rows: rows[:, used]), guess[used].float()[None]


def _first(seen: list[Observation]) -> list[Observation]:
    return [one for one in seen if one.round == seen[0].round]


def _gradients(whole: Trace, rest: Trace, view: Viewpoint, lacking: int) -> Guesses:
    """Both runs start from one model, so whatever else is the same in both cancels, noise included."""
    if not whole.starts_dense:
        return
    units, inputs = whole.shapes[0]
    for ours, theirs in zip(_first(view.seen_in(whole)), _first(view.seen_in(rest)), strict=False):
        theirs = whole.translated(theirs, rest)
        for gain in {1.0, float(ours.weights.mean() / theirs.weights.mean())}:
            difference = ours.vector - gain * theirs.vector
            weight, bias = (
                difference[: units * inputs].view(units, inputs),
                difference[units * inputs :][:units],
            )
            best = bias @ weight / bias.dot(bias)  # the least squares of all the units' quotients
            yield whole.population, torch.cat([best[None], quotients(difference, whole.shapes)])


def _roots(whole: Trace, rest: Trace, view: Viewpoint, lacking: int) -> Guesses:
    """Only in the columns whose bins hold the same rows in both runs."""
    if view.site or not (whole.histograms and rest.histograms):
        return
    bins, other = (own.histograms[-1].question.forest.bins for own in (whole, rest))
    values = whole.population.rows * whole.scaling.spread + whole.scaling.centre
    rescaled = ((values - rest.scaling.centre) / rest.scaling.spread).float()
    alike = (bins.codes(whole.population.rows) == other.codes(rescaled)).all(0) & (bins.sizes == other.sizes)
    if not alike.any():
        return
    population = binned(whole.population, bins).seen_as(lambda rows: rows[:, alike], norm=0)
    for ours, theirs in zip(opened(whole.histograms), opened(rest.histograms), strict=False):
        columns = (np.split(own.hessians[0], own.offsets[1:-1]) for own in (ours, theirs))
        guess = [(a - b).argmax() for a, b, same in zip(*columns, alike, strict=True) if same]
        yield population, torch.tensor([guess]).float()


def _cells(trace: Trace) -> tuple[dict[tuple[int, int, int], Ints], Ints]:
    """The totals in the quarters of each cell (column, first point, length); and of each input's flag."""
    cells, flags = defaultdict[tuple[int, int, int], Ints](lambda: np.zeros(4, np.int64)), []
    for sent in trace.counts:
        for at, (column, first) in enumerate(sent.cells.tolist()):
            cells[column, first, sent.length] = cells[column, first, sent.length] + sent.values[4 * at :][:4]
        flags += [sent.values[4 * len(sent.cells) :]] * (4 * sent.length == GRID)
    return dict(cells), np.sum(flags, 0)


def _counts(whole: Trace, rest: Trace, view: Viewpoint, lacking: int) -> Guesses:
    """The search for the trees' bins: in each column, the narrowest range that has lost a row."""
    if view.site or not (whole.counts and rest.counts and whole.histograms):
        return
    (ours, our_flags), (theirs, their_flags) = _cells(whole), _cells(rest)
    guess = (our_flags - their_flags > lacking / 2).astype(np.float32)
    starts = np.cumsum([0, *(group.width for group in columns_of(whole.schema))])
    for column, first, length in sorted(ours.keys() & theirs.keys(), key=lambda cell: -cell[2]):
        lost = ours[column, first, length] - theirs[column, first, length]
        if 0 < lost.sum() <= lacking:
            guess[starts[column]] = grid_values(np.array(first + lost.argmax() * length + length // 2))
    bins = whole.histograms[-1].question.forest.bins
    yield binned(whole.population, bins), bins.codes(torch.from_numpy(guess)[None]).float()


class Subtraction(RowAttack):
    name, title, unit = "subtraction", "Subtracting two runs", "person"
    how = (
        "Runs the job again without one person, as happens when a table has grown, and subtracts what the two"
        " runs published and summed. It is tried for a few people, one at a time."
    )
    ways: tuple[Subtract, ...] = (_means, _gradients, _roots, _counts)

    def __call__(self, view: Viewpoint) -> Count:
        view.run.traces[0].require_vectors()  # before the further runs are paid for
        pairs = (pair for pair in view.neighbours() if pair.site != view.site)
        if not (trials := [Misses.best(ways) for pair in pairs if (ways := list(self._misses(view, pair)))]):
            raise NotTried("The run publishes no means of columns, and has no sums that this can subtract.")
        people = torch.stack([trial.rows.min() for trial in trials])
        return Misses(people, torch.cat([trial.others for trial in trials])).counted()

    def _misses(self, view: Viewpoint, pair: Neighbour) -> Iterator[Misses]:
        """Of the person's rows, for each way that applies."""
        whole, rest = view.run.traces[0], pair.run.traces[0]
        for way in self.ways if whole.is_like(rest) and whole.inputs == rest.inputs else ():
            for population, guesses in way(whole, rest, view, len(pair.rows)):
                yield population.misses(guesses).among(pair.rows)
