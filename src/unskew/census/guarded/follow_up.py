"""A survival model's hazard, from intervals of time that each hold five people's events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from unskew.census.guarded.figures import UNIT, Blur, Floats, People
from unskew.census.layout import spoilt
from unskew.data.spec import DataSpec
from unskew.data.targets.survival import GRID, PARTS, EventTime, cells_of
from unskew.errors import InputError

_CELLS = len(GRID) - 1
_WIDTHS = [2**power for power in range(_CELLS.bit_length() + 1)]
_STRETCHES = [(first, min(first + width, _CELLS)) for width in _WIDTHS for first in range(0, _CELLS, width)]
_FLOOR = 3.0  # people, to whom noise may bring an interval's five
_WORTH = 0.75  # of the usual noise, since a hazard is far from showing anyone

LENGTH = _CELLS + len(_STRETCHES)


def headcounts(targets: Floats, people: People) -> list[int]:
    """The people who are followed into each cell of the grid, and then those with events in each stretch."""
    cells = cells_of(targets[:, 0])
    last = people.each(cells.astype(np.float64), np.maximum).astype(np.intp)
    counts = [np.bincount(last, minlength=_CELLS)[::-1].cumsum()[::-1]]
    for width in _WIDTHS:
        counts.append(people.by(np.where(targets[:, 1] == 1, cells // width, -1), -(-_CELLS // width)))
    return list(map(int, np.concatenate(counts)))


def _edges(passed: Sequence[int]) -> NDArray[np.intp]:
    """Places in the grid. The last is where fewer than five people are still followed."""
    end, edges = sum(passed[:_CELLS]), [0]
    full = [stretch for stretch, is_full in zip(_STRETCHES, passed[_CELLS:], strict=True) if is_full]
    if not full:
        problem = "fewer than five people have the event, at all the sites together"
        raise InputError(
            f"There is nothing to learn: {problem}. Check that data.label is 1 where the event happened.",
            public=problem,
        )
    for first, stop in sorted(full, key=lambda stretch: stretch[1]):
        if first >= edges[-1] and edges[-1] < end:
            edges.append(stop)
    return np.array([*edges[:-1], end])


def sums(targets: Floats, passed: Sequence[int], blur: Blur) -> list[int]:
    """For each interval the events, and then the time at risk in lengths of the interval."""
    times, ends = targets[:, 0], GRID[_edges(passed)]
    places = (np.searchsorted(ends, times[targets[:, 1] == 1]) - 1).clip(min=0)
    events = np.bincount(places, minlength=len(ends))[: len(ends) - 1]
    at_risk = [((times - start) / span).clip(0, 1).sum() for start, span in zip(ends, np.diff(ends))]  # noqa: B905
    return blur.counts("follow-up", [*events, *at_risk], _WORTH)


def concluded(totals: Sequence[int], passed: Sequence[int], rows: int, spec: DataSpec) -> EventTime:
    edges = _edges(passed)
    if len(totals) != 2 * (len(edges) - 1):
        raise spoilt("it has the wrong number of totals")
    events, at_risk = (np.array(totals, float) / UNIT).clip(min=_FLOOR).clip(max=rows).reshape(2, -1)
    events *= min(1.0, (rows - 0.5) / events.sum())
    interval, fine = np.repeat(np.arange(len(events)), np.diff(edges)), np.zeros((2, _CELLS))
    fine[0, : edges[-1]] = (events / np.diff(GRID[edges]))[interval] * np.diff(GRID[: edges[-1] + 1])
    fine[1, : edges[-1]] = at_risk[interval] * PARTS
    return EventTime.concluded(cast("list[int]", fine.ravel().tolist()), rows, spec)
