"""Reading rows from the histograms that grow trees. A guess is a bin for each column."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from unskew.audit.attacks.attack import OnTrace
from unskew.audit.finding import NotTried
from unskew.audit.population import Misses, Population
from unskew.audit.recording import SentHistograms, Trace
from unskew.audit.viewpoint import Viewpoint
from unskew.reports.audit_result import Count
from unskew.trees.bins import Bins
from unskew.trees.sums import Ints, apart

_NEAR = 20  # nodes of about the same weight, which are tried as differing by one row
_WORK = 2e9  # comparisons of bins, to mark one reading's guesses


@dataclass(frozen=True)
class NodeSums:
    """The gradients' and the Hessians' sums [nodes, bins]; each column's bins begin at its offset."""

    gradients: Ints
    hessians: Ints
    offsets: Ints

    def peaks(self, values: Ints) -> Ints:
        return np.stack([own.argmax(1) for own in np.split(values, self.offsets[1:-1], 1)], 1)


def opened(sent: Iterable[SentHistograms]) -> Iterator[NodeSums]:
    """For each set of sites that is seen by itself, its nodes; with siblings, which follow by subtraction."""
    sums, streams = defaultdict(list), defaultdict(list)
    for one in sent:
        sums[one.mask].append(one)
    for parts in sums.values():
        streams[frozenset(one.site for one in parts)].append(parts)
    for stream in streams.values():
        if found := list(_with_siblings(stream)):
            gradients, hessians = np.array(found).transpose(1, 0, 2)
            yield NodeSums(gradients, hessians, stream[-1][0].question.forest.offsets)


def _with_siblings(stream: Sequence[Sequence[SentHistograms]]) -> Iterator[Ints]:
    known: dict[tuple[int, int], Ints] = {}
    for parts in (parts for parts in stream if len(parts[0].question.nodes)):
        question, total = parts[0].question, np.sum([one.values for one in parts], 0)
        level, nodes = question.splits.shape[1].bit_length(), question.nodes.tolist()
        for node, own in zip(nodes, apart(total[: question.cells].reshape(len(nodes), -1)), strict=True):
            known[level, node] = own
            yield own
            if (level - 1, node >> 1) in known and not question.is_first:
                known[level, node ^ 1] = known[level - 1, node >> 1] - own
                yield known[level, node ^ 1]


def linked(nodes: NodeSums) -> Ints:
    """A bin that holds one row has that row's gradient and Hessian, and so have its bins in other columns."""
    sizes, guesses = np.diff(nodes.offsets), []
    columns = np.repeat(np.arange(len(sizes)), sizes)
    for pairs in nodes.gradients + (nodes.hessians << 32):
        values, counts = np.unique(pairs[pairs != 0], return_counts=True)
        for value in values[abs(counts - len(sizes)) <= 0.1 * len(nodes.offsets)]:
            places, guess = np.flatnonzero(pairs == value), np.full(len(sizes), -1)
            guess[columns[places]] = places - nodes.offsets[columns[places]]
            guesses.append(guess)
    return np.array(guesses, np.int64).reshape(-1, len(sizes))


def standing_out(nodes: NodeSums) -> Ints:
    """The row with a node's largest gradient makes a peak in every column."""
    return np.concatenate([nodes.peaks(nodes.gradients), nodes.peaks(-nodes.gradients)])


def differenced(nodes: NodeSums) -> Ints:
    """Two nodes, of any two trees, may hold the same rows but for one."""
    hessians = nodes.hessians[np.argsort(nodes.hessians.sum(1))]
    more = (hessians[step:] - hessians[:-step] for step in range(1, _NEAR))
    return np.concatenate([nodes.peaks(own[(own >= 0).all(1) & own.any(1)]) for own in more])


def binned(population: Population, bins: Bins) -> Population:
    return population.seen_as(lambda rows: bins.codes(rows).float(), norm=0)


class HistogramReading(OnTrace):
    name, title = "histograms", "The trees' histograms"
    how = (
        "Looks in the trees' sums for a row that is alone in its ranges, that stands out from all others, or"
        " that is the only difference between two sums. It learns each value only as a range."
    )
    readings = (linked, standing_out, differenced)

    def on(self, trace: Trace, view: Viewpoint) -> Count:
        if not trace.histograms:
            raise NotTried("No trees were grown.")
        if view.site:
            raise NotTried("A site is sent the trees, and no histogram.")
        misses = [found for own in (trace, *view.repeats(trace)) for found in self._misses(own, view.effort)]
        if not misses:
            raise NotTried("The rows were too few for any tree to be grown.")
        return Misses.best(misses).counted()

    def _misses(self, trace: Trace, effort: float) -> Iterator[Misses]:
        population = binned(trace.population, trace.histograms[-1].question.forest.bins)
        most = max(1, int(effort * _WORK / population.rows.numel()))
        for reading in self.readings:
            if guesses := [reading(nodes) for nodes in opened(trace.histograms)]:
                distinct = np.unique(np.concatenate(guesses), axis=0)
                yield population.misses(torch.from_numpy(distinct[:: len(distinct) // most + 1]).float())
