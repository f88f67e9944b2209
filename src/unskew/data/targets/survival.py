"""The target of a survival model: how long a row was followed, and whether that ended in the event.

The census adds up events and time at risk over a fixed grid that suits any unit of time. Only the sites see
those totals. They merge the grid into a few intervals with about as many events each.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from unskew.base.wording import counted
from unskew.data.labels import Labels
from unskew.data.spec import DataSpec
from unskew.data.targets.target import Bands, NumericTarget, Values, as_numbers, require
from unskew.errors import InputError

MOST_INTERVALS = 20
EVENTS_PER_INTERVAL = 8

_STATES = ("censored", "event")
GRID = np.concatenate([[0.0], 2.0 ** (np.arange(-40, 249) / 4)])  # from a thousandth to beyond 4e18
_SPAN = np.diff(GRID)
PARTS = 2**20  # time at risk is counted in this fraction of a grid cell

Positive = Annotated[float, Field(gt=0)]


class EventTime(NumericTarget):
    """The federation's hazard: `hazards[k]` events for each unit of time, from `ends[k - 1]` to `ends[k]`."""

    task: Literal["survival"] = "survival"
    ends: tuple[Positive, ...] = Field(min_length=1, max_length=MOST_INTERVALS)
    hazards: tuple[Positive, ...]
    events: int = Field(ge=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.ends) != len(self.hazards) or any(a >= b for a, b in pairwise(self.ends)):
            raise ValueError("its intervals of time are out of order")
        return self

    @classmethod
    def is_flag(cls, position: int) -> bool:
        return position == 1

    @classmethod
    def read(cls, source: str, values: Values, spec: DataSpec) -> Labels:
        times, events = (pairs := as_numbers(source, values, 2, "a time and an event (1 or 0)")).T
        require(source, times, times >= 0, "a time must be a number from 0 up")
        require(source, events, np.isin(events, (0, 1)), "the event must be 1 (happened) or 0 (censored)")
        return Labels(_STATES, events.astype(np.intp), pairs)

    @classmethod
    def sums(cls, values: Values, spec: DataSpec) -> list[int]:
        """For each cell of the grid, the events; then for each, the time at risk."""
        cells = cells_of(values[:, 0])
        within = np.ceil((values[:, 0] - GRID[cells]) / _SPAN[cells] * PARTS).astype(np.int64)
        ended = np.bincount(cells, minlength=len(_SPAN))
        at_risk = (len(values) - ended.cumsum()) * PARTS
        np.add.at(at_risk, cells, within)
        return [*np.bincount(cells[values[:, 1] == 1], minlength=len(_SPAN)).tolist(), *at_risk.tolist()]

    @classmethod
    def concluded(cls, totals: Sequence[int], rows: int, spec: DataSpec) -> Self:
        if len(totals) != 2 * len(_SPAN) or not all(0 <= total <= rows * PARTS for total in totals):
            raise ValueError("a time at risk is impossible")
        events, parts = np.array(totals, dtype=np.float64).reshape(2, -1)
        if events.sum() > rows:
            raise ValueError("there are more events than rows")
        if not (events.any() and parts.any()):
            problem = "every time is 0" if events.any() else "no row has the event"
            raise InputError(
                f"There is nothing to learn: {problem}. Check data.time, and that data.label is 1 where the "
                "event happened.",
                public=f"at all the sites together, {problem}",
            )
        stops = _stops(events, int(np.flatnonzero(events + parts)[-1]))
        count, time = (np.diff(own.cumsum()[stops], prepend=0) for own in (events, parts / PARTS * _SPAN))
        hazards = count / time.clip(min=_SPAN[stops] / PARTS)
        ends = tuple(float(f"{end:.6g}") for end in GRID[stops + 1])  # so that all machines agree
        return cls(ends=ends, hazards=tuple(float(f"{h:.6g}") for h in hazards), events=int(events.sum()))

    @classmethod
    def bands(cls, values: Values, spec: DataSpec) -> Bands:
        used = np.unique(values[:, 1]).astype(np.intp)
        return Bands(tuple(_STATES[state] for state in used), lambda own: np.searchsorted(used, own[:, 1]))

    def expected(self, times: Values) -> NDArray[np.float64]:
        """The cumulative hazard at these times. After the last interval, its hazard goes on."""
        edges = np.array([0.0, *self.ends])
        within = np.interp(times, edges, np.append(0, (np.diff(edges) * self.hazards).cumsum()))
        return np.asarray(within + (times - edges[-1]).clip(min=0) * self.hazards[-1])

    def encode(self, values: Values) -> Values:
        """The time, the event, and the cumulative hazard up to that time."""
        return np.column_stack([values, self.expected(values[:, 0])])

    def describe(self) -> str:
        return f"the time to an event, with {counted(self.events, 'event')}"


def cells_of(times: Values) -> NDArray[np.intp]:
    """Of the grid; each ends with its upper edge."""
    return (np.searchsorted(GRID, times) - 1).clip(min=0)


def _stops(events: NDArray[np.float64], last: int) -> NDArray[np.intp]:
    """The last cell of each interval. Each has events, and the first is not just the moment 0."""
    total = (so_far := events.cumsum())[-1]  # a sum of fractions in another order may be larger
    count = int(np.clip(total // EVENTS_PER_INTERVAL, 1, MOST_INTERVALS))
    inner = np.unique(np.searchsorted(so_far, total * np.arange(1, count) / count))
    return np.append(inner[(so_far[inner] < total) & (inner > 0)], last)
