"""Sorting networks: order a few long rows, column by column, with nothing but `minimum` and `maximum`.

A sort pays for branches and bookkeeping in every column. A network makes the same comparisons in all
columns, so that each is one vectorised call on rows that are already in the cache.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import chain
from typing import TYPE_CHECKING, Any

from unskew.base.lazy import np, torch

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

Pair = tuple[int, int]  # two wires; the first gets the lesser of their values
Step = tuple[str, int, int, int]  # a numpy function, its two operands and its result


@dataclass(frozen=True)
class Program:
    """Steps on numbered rows: first the inputs, which are only read, then `spare` rows to work in."""

    steps: tuple[Step, ...]
    spare: int
    results: tuple[int, ...]

    def run(self, blocks: Iterable[tuple[slice, Tensor]]) -> Iterator[tuple[slice, list[NDArray[Any]]]]:
        """Yield each block's results, which last until the next block. No block is wider than the first."""
        steps = [(getattr(np, name), a, b, out) for name, a, b, out in self.steps]
        spare: list[NDArray[Any]] = []
        for span, block in blocks:
            width = block.shape[1]
            if not spare or len(spare[0]) != width:
                spare = list(torch.empty(self.spare, width, dtype=block.dtype).numpy())
            rows = [*block.numpy(), *spare]
            for function, a, b, out in steps:
                function(rows[a], rows[b], out=rows[out])
            yield span, [rows[index] for index in self.results]


@lru_cache(maxsize=1024)
def sorter(copies: tuple[int, ...]) -> Program:
    """The program for all the values in ascending order. Input i stands for `copies[i]` equal rows."""
    n = sum(copies)
    pairs: list[Pair] = []
    order = _extremes(list(range(n)), n, pairs)
    trace = _Trace(len(copies))
    wires = trace.follow(pairs, copies)
    return _allocate(trace.steps, len(copies), [wires[wire] for wire in order])


@lru_cache(maxsize=1024)
def trimmed_sum(copies: tuple[int, ...], trim: int) -> Program:
    """The program for the sum of the values, without `trim` (at least 1) at each end."""
    n = sum(copies)
    pairs: list[Pair] = []
    ends = _extremes(list(range(n)), trim, pairs)
    groups = [(wire in ends[trim:]) - (wire in ends[:trim]) for wire in range(n)]
    trace = _Trace(len(copies))
    wires = trace.follow(_across_groups(pairs, groups), copies)
    kept = [value for value, group in zip(wires, groups, strict=True) if group == 0]
    return _allocate(trace.steps, len(copies), [reduce(trace.add, kept)])


def _extremes(wires: list[int], count: int, pairs: list[Pair]) -> list[int]:
    """Merge sort that forgets all but the `count` least and greatest. Returns their wires, in order."""
    if len(wires) == 1:
        return wires
    half = len(wires) // 2
    a, b = _extremes(wires[:half], count, pairs), _extremes(wires[half:], count, pairs)
    if len(a) == len(b) == 2 * count:
        return _merge(a[:count], b[:count], pairs)[:count] + _merge(a[count:], b[count:], pairs)[count:]
    merged = _merge(a, b, pairs)
    return merged if len(merged) <= 2 * count else merged[:count] + merged[-count:]


def _merge(a: list[int], b: list[int], pairs: list[Pair]) -> list[int]:
    """Batcher's odd-even merge of two sorted runs of any lengths. Its comparisons go to `pairs`."""
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        pairs.append((a[0], b[0]))
        return a + b
    first, *even = _merge(a[::2], b[::2], pairs)
    odd = _merge(a[1::2], b[1::2], pairs)
    last = list(zip(odd, even, strict=False))
    pairs.extend(last)
    return [first, *chain.from_iterable(last), *odd[len(last) :], *even[len(last) :]]


def _across_groups(pairs: list[Pair], groups: list[int]) -> list[Pair]:
    """Drop the last comparisons where they only order values within one group: low, kept or high."""
    needed: list[Pair] = []
    compared_later: set[int] = set()
    for low, high in reversed(pairs):
        if groups[low] != groups[high] or low in compared_later or high in compared_later:
            needed.append((low, high))
            compared_later |= {low, high}
    return needed[::-1]


class _Trace:
    """Records the steps of a network on numbered values, leaving out those whose outcome is known."""

    def __init__(self, inputs: int) -> None:
        self.steps: list[Step] = []
        self._known: dict[tuple[str, int, int], int] = {}
        # For each value, bit sets of the values that are certainly no greater, and no less.
        self._under = [1 << value for value in range(inputs)]
        self._over = list(self._under)

    def follow(self, pairs: list[Pair], copies: tuple[int, ...]) -> list[int]:
        """The value that ends up on each wire."""
        wires = [value for value, count in enumerate(copies) for _ in range(count)]
        for low, high in pairs:
            wires[low], wires[high] = self._order(wires[low], wires[high])
        return wires

    def _order(self, a: int, b: int) -> tuple[int, int]:
        under, over = self._under, self._over
        if over[a] & under[b]:
            return a, b
        if over[b] & under[a]:
            return b, a
        return (
            self._step("minimum", a, b, under[a] & under[b], over[a] | over[b]),
            self._step("maximum", a, b, under[a] | under[b], over[a] & over[b]),
        )

    def add(self, a: int, b: int) -> int:
        return self._step("add", a, b, 0, 0)

    def _step(self, name: str, a: int, b: int, under: int, over: int) -> int:
        key = (name, min(a, b), max(a, b))
        if key not in self._known:
            self._known[key] = value = len(self._under)
            self._under.append(under | 1 << value)
            self._over.append(over | 1 << value)
            self.steps.append((*key, value))
        return self._known[key]


def _allocate(steps: list[Step], inputs: int, results: list[int]) -> Program:
    """Keep the steps that the results need, and fit their values into as few rows as possible."""
    row_of = {value: value for value in range(inputs)}
    free: list[int] = []
    spare = 0

    def row(value: int) -> int:
        nonlocal spare
        if value not in row_of:
            spare += not free
            row_of[value] = free.pop() if free else inputs + spare - 1
        return row_of[value]

    # Walking backwards, a value takes a row at its last use and gives it up at the step that makes it.
    outputs = tuple(row(value) for value in results)
    kept = []
    for name, a, b, value in reversed(steps):
        if value in row_of:
            free.append(out := row_of.pop(value))
            kept.append((name, row(a), row(b), out))
    return Program(tuple(reversed(kept)), spare, outputs)
