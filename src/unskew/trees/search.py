"""Finding the bins from summed counts, without any site's values and without a fine histogram.

Numbers lie on a grid that all know. The server asks for the counts in the four quarters of a cell, and goes
on only into quarters that are too full for one bin.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from unskew.trees.bins import MOST_BINS, Bins
from unskew.trees.columns import InputGroup

LEAST_IN_BIN = 20  # rows. The server could follow a lone row of a bin through every tree
BINS_PER_ROOT = 0.7  # a number has at most this many bins times the root of the rows: 16 for 500 rows
FINE_ENDS = 1 / 16  # of a bin's rows, for the first and last, where a tail has most of its effect
DEPTH = 13  # times that the grid can be quartered
GRID = 4**DEPTH
_STEP = 2 * math.asinh(2.0**63) / GRID  # even in asinh: a millionth near zero, and a millionth part far out

Ints = NDArray[np.int64]
# For cells [k, 2] (column, first point) whose quarters have this length: the quarters' counts [k * 4].
# Where the cell is the whole grid, the count of each input's raised flags follows.
Count = Callable[[Ints, int], Ints]


def grid_points(values: NDArray[np.float32]) -> NDArray[np.int32]:
    places = np.arcsinh(np.nan_to_num(values.astype(np.float64))) / _STEP + GRID // 2
    return np.asarray(places.clip(0, GRID - 1), np.int32)


def grid_values(points: Ints) -> NDArray[np.float64]:
    return np.asarray(np.sinh((points - GRID // 2) * _STEP))


@dataclass(frozen=True)
class BinRules:
    """How full bins must be. The defaults are for exact counts, and histograms with no noise to hide in."""

    least: float = LEAST_IN_BIN
    least_flagged: float = LEAST_IN_BIN  # for a category, and for a number's gaps
    empty: float = 0.0  # the most that noise makes of no rows
    finest: float = 1.0  # the part of a bin's due rows that is enough at the ends of a column

    @classmethod
    def under(cls, noise: float, rows_a_person: float) -> BinRules:
        """`noise` is the deviation of a count."""
        return cls(LEAST_IN_BIN * rows_a_person, LEAST_IN_BIN * rows_a_person / 2, 2.3 * noise, FINE_ENDS)

    def due(self, usual: float, from_end: Ints | int) -> NDArray[np.float64]:
        """The rows of a bin with so many between it and the nearer end. Bins double from there."""
        return np.asarray(np.clip(from_end, max(self.least, self.finest * usual), usual), np.float64)


def find_bins(columns: Sequence[InputGroup], rows: int, count: Count, rules: BinRules) -> Bins:
    starts = np.cumsum([0, *(column.width for column in columns)])
    most = min(MOST_BINS - 1, max(8, round(BINS_PER_ROOT * math.sqrt(rows))))  # and one for gaps
    cells, raised = _cells(columns, count, most, rules)
    edges = np.full((len(columns), MOST_BINS), np.inf, np.float32)
    marks = np.zeros(starts[-1], np.int64)
    for index, column in enumerate(columns):
        flags = slice(starts[index] + column.is_number, starts[index + 1])
        if not column.is_number:
            marks[flags] = _category_marks(raised[flags], rows, rules.least_flagged)
            continue
        found = _edges(cells[index], most, rules)
        edges[index, : len(found)] = found
        # Too few gaps for a bin of their own count as the column's mean, which they hold.
        if raised[flags].sum() >= rules.least_flagged <= cells[index][:, 2].sum():
            marks[flags] = len(found) + 2
    return Bins(*map(torch.from_numpy, (starts, edges, marks)))


def _cells(
    columns: Sequence[InputGroup], count: Count, most: int, rules: BinRules
) -> tuple[dict[int, Ints], Ints]:
    """For each number its cells [k, 3] (first point, length, rows) in order; and the flags' counts."""
    cells = {at: np.array([[0, GRID, 1]]) for at, column in enumerate(columns) if column.is_number}
    asked, raised = {at: np.ones(1, bool) for at in cells}, np.zeros(0, np.int64)
    for length in (4**power for power in reversed(range(DEPTH))):
        places = [(at, first) for at, own in cells.items() for first in own[asked[at], 0].tolist()]
        if not places and len(raised):
            break
        counts = count(np.array(places, np.int64).reshape(-1, 2), length)
        raised = raised if len(raised) else counts[4 * len(places) :]
        for at, own in cells.items():
            firsts = (own[asked[at], :1] + length * np.arange(4)).ravel()
            quarters = np.stack([firsts, np.full_like(firsts, length), counts[: len(firsts)]], 1)
            own, counts = (
                np.concatenate([own[~asked[at]], quarters[quarters[:, 2] > rules.empty]]),
                counts[len(firsts) :],
            )
            cells[at] = own = own[np.argsort(own[:, 0])]
            held, before = own[:, 2], own[:, 2].cumsum() - own[:, 2]
            due = rules.due(_due(held, most, rules), np.minimum(before, held.sum() - before - held))
            asked[at] = (own[:, 1] == length) & (held >= np.maximum(2 * rules.least, due))
    return cells, raised


def _due(counts: Ints, most: int, rules: BinRules) -> float:
    """The rows of a bin, if all bins are to be used and a full cell takes only one."""
    falling = np.sort(counts)[::-1][: most - 1]
    shares = (counts.sum() - np.cumsum(falling) + falling) / (most - np.arange(len(falling)))
    return max(rules.least, float(next(iter(shares[falling <= shares]), 0)))


def _edges(cells: Ints, most: int, rules: BinRules) -> NDArray[np.float32]:
    """Cells joined into bins. An edge lies midway in the empty stretch between two cells."""
    counts, due = cells[:, 2], _due(cells[:, 2], most, rules)
    while len(cuts := _cuts(counts.tolist(), due, rules)) >= most:
        due *= 1.05
    after, before = cells[cuts], cells[np.array(cuts, int) - 1]
    lower, upper = grid_values(before[:, 0] + before[:, 1]), grid_values(after[:, 0])
    return np.unique(((lower + upper) / 2).astype(np.float32))


def _cuts(counts: list[int], due: float, rules: BinRules) -> list[int]:
    """The cells that begin a new bin: where adding one would overshoot by more than it falls short."""
    cuts, held, left = [], 0, (whole := sum(counts))
    for place, count in enumerate(counts):
        from_end = min(whole - left - held, left)
        if held >= rules.least <= left and held + count / 2 >= rules.due(due, from_end):
            cuts.append(place)
            held = 0
        held, left = held + count, left - count
    return cuts


def _category_marks(counts: Ints, rows: int, least: float) -> Ints:
    """Gaps, unseen and rare categories share bin 0; if they are too few, with the commonest category."""
    common = np.argsort(-counts, kind="stable")[: MOST_BINS - 1]
    common = common[counts[common] >= least]
    if rows - counts[common].sum() < least:
        common = common[1:]
    marks = np.zeros(len(counts), np.int64)
    marks[common] = np.arange(len(common)) + 2
    return marks
