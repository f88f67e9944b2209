"""A site's side of boosting: its rows, and the whole numbers that they add to each sum.

Under the guard, whatever is random about a person is the site's secret. Without it, it follows from the
row's content, so no sum depends on who holds which row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.base.rng import seed_for
from unskew.data.holdout import BUCKETS, buckets
from unskew.data.raw import distinct, mixed
from unskew.errors import BadMessage
from unskew.trees.bins import MOST_BINS
from unskew.trees.columns import InputGroup
from unskew.trees.forest import Forest, unpacked_splits
from unskew.trees.search import GRID, grid_points

LEVELS = 3  # of a rounded gradient on each side of zero. An exact one would link a row's bins across columns
SAMPLED = 0.8  # of the rows, for one tree. Else two trees' nodes could differ by just one row
LEANING = 0.2  # under the guard, each person's own chance is this far off, so no mean over trees is exact
FINE = 2.0**-20  # the unit of the sums that are not by bin
_CHUNK = 2**17  # inputs that are read at once
_MOST_LOSS = 1e3  # of one row
_MOST_SLOPE = 1e4  # of one row
_EXACT = 2**22  # rows whose weights a float64 adds exactly

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class CurvedLoss(Protocol):
    def rows(self, outputs: Tensor, y: Tensor, /) -> Tensor: ...

    def slope(self, outputs: Tensor, y: Tensor, divisor: int, /) -> Tensor: ...

    def curvature(self, outputs: Tensor, y: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Draw:
    """One round's sample of the rows, and how it is rounded."""

    reaches: tuple[tuple[float, ...], ...]  # for each tree, the largest gradient and Hessian that count
    validating: bool  # whether the validation rows are left out


class SiteSums:
    def __init__(
        self,
        inputs: Callable[[Tensor], Tensor],
        y: Tensor,
        keys: NDArray[np.uint64],
        validates: NDArray[np.bool_],
        columns: Sequence[InputGroup],
        loss: CurvedLoss,
        seed: int,
        people: NDArray[np.intp] | None = None,
        most_visits: int | None = None,
    ) -> None:
        """`inputs` gives the rows at some indices. `keys` hash their content.

        Under the guard, `people` numbers each row's person, and the `seed` is secret. A tree's histograms
        then hold `most_visits` rows of a person, and its leaves all.
        """
        self._inputs, self._y, self._keys, self._columns, self._loss = inputs, y, keys, columns, loss
        self._validates, self._seed, self._numbers = validates, seed, np.arange(len(y))
        self._forest: Forest | None = None
        self._losses = (np.zeros(0, np.int64),) * 2  # of the validation rows, before the last round and now
        self.people, self._lots, self._chances = self._numbers, keys, np.array(SAMPLED)
        if people is not None:
            self.people, self._lots = people, mixed(people.astype(np.uint64) + np.uint64(seed))
            self._chances = SAMPLED + np.where(self._lots >> np.uint64(63), LEANING, -LEANING)
        self._most_visits = most_visits
        self._sample: tuple[Draw, tuple[Floats, NDArray[np.bool_]]] | None = None
        self._path: tuple[NDArray[np.float32], NDArray[np.intp]] | None = None  # splits, and where they lead
        self._slopes: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None

    def _batches(self) -> Iterator[Tensor]:
        size = max(1, _CHUNK // sum(column.width for column in self._columns))
        return (self._inputs(rows).flatten(1).float() for rows in torch.arange(len(self._y)).split(size))

    @cached_property
    def _points(self) -> tuple[dict[int, NDArray[np.int32]], Ints]:
        """Each number's grid points in order, without its gaps; and how often each input is raised."""
        starts = np.cumsum([0, *(column.width for column in self._columns)])
        points = {
            at: list[NDArray[np.int32]]() for at, column in enumerate(self._columns) if column.is_number
        }
        raised = np.zeros(starts[-1], np.int64)
        for batch in map(Tensor.numpy, self._batches()):
            raised += (batch > 0.5).sum(0)
            for at, own in points.items():
                values = batch[:, starts[at]]
                own.append(
                    grid_points(values[batch[:, starts[at] + 1] < 0.5] if self._columns[at].flags else values)
                )
        raised[starts[list(points)]] = 0
        return {at: np.sort(np.concatenate(own)) for at, own in points.items()}, raised

    def counts(self, cells: Ints, length: int) -> Ints:
        """As `search.Count`."""
        points, raised = self._points
        if (
            not points.keys() >= set(cells[:, 0].tolist())
            or np.bincount(cells[:, 0], minlength=1).max() > 2 * MOST_BINS
        ):
            raise BadMessage("the server asked for counts that the search for bins does not need")
        counts = np.zeros((len(cells), 4), np.int64)
        for at in np.unique(cells[:, 0]):
            bounds = cells[own := cells[:, 0] == at, 1:] + length * np.arange(5)
            counts[own] = np.diff(points[at].searchsorted(bounds.astype(np.int32)))
        return np.concatenate([counts.ravel(), raised[: len(raised) * (4 * length == GRID)]])

    def variety(self) -> Ints:
        """The rows in each bucket, for `holdout.is_repetitive`."""
        return np.bincount(buckets(self._keys), minlength=BUCKETS)

    def follow(self, forest: Forest) -> None:
        """Bring the rows' outputs up to this forest. It is quick if that is the last one, with more trees."""
        known = self._forest
        if known is forest:
            return
        if known is None or not forest.vector[: len(known.vector)].equal(known.vector):
            self._restart(known := forest.first(0))
        for number in range(len(known), len(forest)):
            splits, leaves = forest.round(number)
            values = leaves.ravel().take(self._nodes(splits))
            self._outputs.numpy()[:, -forest.grown :] += values.T
            self._losses = self._losses[1], self._validation_loss()
        self._forest, self._sample, self._slopes = forest, None, None

    def _restart(self, bare: Forest) -> None:
        if len(bare.bins.marks) != sum(column.width for column in self._columns):
            raise BadMessage("the trees are for other columns")
        codes = torch.cat([bare.bins.codes(batch).to(torch.uint8) for batch in self._batches()])
        self._codes, self._offsets, self._path = codes.T.contiguous().numpy(), bare.offsets, None
        self._outputs = bare.start.double().repeat(len(self._y), 1)
        self._losses = (loss := self._validation_loss()), loss
        self.__dict__.pop("_points", None)

    def _validation_loss(self) -> Ints:
        rows = torch.from_numpy(np.flatnonzero(self._validates))
        losses = self._loss.rows(self._outputs.index_select(0, rows), self._y.index_select(0, rows))
        return losses.nan_to_num(_MOST_LOSS).clamp(-_MOST_LOSS, _MOST_LOSS).div(FINE).round().long().numpy()

    def validation(self) -> Ints:
        """How much the last round lowered the validation rows' loss, and how many they are."""
        return np.array([(self._losses[0] - self._losses[1]).sum(), self._validates.sum()], np.int64)

    def gains(self) -> Floats:
        """Each validating person's part of that."""
        people = np.unique(self.people[self._validates], return_inverse=True)[1]
        return np.asarray(np.bincount(people, self._losses[0] - self._losses[1]), np.float64)

    def _derivatives(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Gradients and Hessians [grown, n]."""
        assert self._forest is not None
        if self._slopes is None:
            outputs, y, grown = self._outputs, self._y, self._forest.grown
            both = self._loss.slope(outputs, y, 1), self._loss.curvature(outputs, y).clamp(min=0)
            first, second = (np.ascontiguousarray(part[:, -grown:].nan_to_num(0).numpy().T) for part in both)
            self._slopes = first, second
        return self._slopes

    def spread(self, draw: Draw) -> Ints:
        """[grown, 2, 4]: gradients' and Hessians' sizes, cut at 1/2, 1 and 2 reaches; and squares, at 1."""
        found, reaches = np.zeros((len(draw.reaches), 2, 4), np.int64), np.array(draw.reaches)
        for kind, values in enumerate(self._derivatives()):
            sizes = np.minimum(abs(values) * (1 / FINE / reaches[:, kind, None]), 2 / FINE).astype(np.int64)
            cut = [np.minimum(sizes, int(limit / FINE)) for limit in (0.5, 1)]
            found[:, kind] = np.stack([part.sum(1) for part in (*cut, sizes, cut[1] ** 2 >> 20)], 1)
        return found.ravel()

    def histograms(self, draw: Draw, splits: NDArray[np.float32], nodes: Ints) -> Ints:
        """[nodes, bins], each the gradients' sum plus 2^32 times the Hessians'.

        `splits` [grown, 2^level - 1, SPLIT] are the levels above the `nodes`.
        """
        slots = np.full(len(splits) * (splits.shape[1] + 1), -1)
        slots[nodes] = np.arange(len(nodes))
        slots, weights = slots.take(self._nodes(splits).ravel()), self._drawn(draw)[0].ravel()
        wanted, total = (
            np.flatnonzero((slots >= 0) & (weights != 0)),
            np.zeros((self._offsets[-1], len(nodes)), np.int64),
        )
        for start in range(0, len(wanted), _EXACT):
            entries = wanted[start : start + _EXACT]
            rows, own = entries % len(self._y) if len(splits) > 1 else entries, weights.take(entries)
            found = np.concatenate(list(self._by_column(rows, slots.take(entries), own, len(nodes)))).astype(
                np.int64
            )
            total += found + (found + 2**25 >> 26) * (2**32 - 2**26)
        return total.T.ravel()

    def in_leaves(self, draw: Draw, splits: NDArray[np.float32]) -> tuple[NDArray[np.intp], Ints]:
        """For each tree and row of its sample: the leaf, and the whole gradient and Hessian [2, entries]."""
        taken = np.flatnonzero(self._drawn(draw)[1])
        values = np.stack([own.take(taken).clip(-_MOST_SLOPE, _MOST_SLOPE) for own in self._derivatives()])
        return self._nodes(splits).take(taken), np.rint(values / FINE).astype(np.int64)

    def _by_column(
        self, rows: NDArray[np.intp], slots: Ints, weights: Floats, nodes: int
    ) -> Iterator[Floats]:
        """Each column's sums [bins, nodes]. One column at a time stays in the processor's cache."""
        slots, places = slots * MOST_BINS, np.empty_like(slots)
        for codes, size in zip(self._codes, np.diff(self._offsets).tolist(), strict=True):
            sums = np.bincount(np.add(slots, codes.take(rows), out=places), weights, nodes * MOST_BINS)
            yield np.asarray(sums, np.float64).reshape(nodes, MOST_BINS).T[:size]

    def _nodes(self, splits: NDArray[np.float32]) -> NDArray[np.intp]:
        """[grown, n]: where each row is below these splits, as tree * 2^level + place in the level."""
        rows = len(self._y)
        if not (self._path and np.array_equal(splits[:, : self._path[0].shape[1]], self._path[0])):
            self._path = splits[:, :0], np.arange(len(splits)).repeat(rows).reshape(-1, rows)
        while (done := self._path[0].shape[1]) < splits.shape[1]:
            columns, rights = unpacked_splits(splits[:, done : 2 * done + 1], len(self._codes))
            places = (columns * rows).take(nodes := self._path[1])
            bins = self._codes.take(np.add(places, self._numbers, out=places))
            np.add(np.multiply(nodes, MOST_BINS, out=places), bins, out=places)
            nodes += nodes
            nodes += rights.take(places)
            self._path = splits[:, : 2 * done + 1], nodes
        return self._path[1]

    def _drawn(self, draw: Draw) -> tuple[Floats, NDArray[np.bool_]]:
        if self._sample is None or self._sample[0] != draw:
            self._sample = draw, self._weights(draw)
        return self._sample[1]

    def _weights(self, draw: Draw) -> tuple[Floats, NDArray[np.bool_]]:
        """[grown, n]: the gradient plus 2^26 times the Hessian, or 0 outside a tree's sample; and those.

        Both round at random, so that they are right on average.
        """
        assert self._forest is not None
        weights, trains = np.empty((len(draw.reaches), len(self._y))), ~(self._validates & draw.validating)
        sampled = np.empty(weights.shape, bool)
        for tree, reaches in enumerate(draw.reaches):
            hashes = mixed(self._lots ^ np.uint64(seed_for(self._seed, "tree", len(self._forest), tree)))
            *dice, luck, turn = hashes.astype("<u8", copy=False).view("<u2").reshape(-1, 4).T
            gradient, hessian = (
                np.floor((values[tree] * (LEVELS / reach)).clip(-LEVELS, LEVELS) + (die + 0.5) * 2.0**-16)
                for values, reach, die in zip(self._derivatives(), reaches, dice, strict=True)
            )
            sampled[tree] = (luck < self._chances * 2**16) & trains
            weights[tree] = (gradient + 2.0**26 * hessian) * (sampled[tree] & self._in_turn(turn))
        return weights, sampled

    def _in_turn(self, turn: NDArray[np.uint16]) -> NDArray[np.bool_] | bool:
        """Which rows are among the `most_visits` of their person, counted round from a `turn`."""
        if self._most_visits is None:
            return True
        number, visits = self._visits
        return visits.max() == 1 or (number + turn) % visits < self._most_visits

    @cached_property
    def _visits(self) -> tuple[Ints, Ints]:
        """Each row's number among its person's, and how many those are."""
        keys = self.people.astype(np.uint64) << np.uint64(32)
        return (distinct(keys) - keys).astype(np.int64), np.bincount(self.people)[self.people]


def apart(sums: Ints) -> Ints:
    """From histograms [nodes, bins] to their gradients and Hessians [nodes, 2, bins]."""
    hessians = sums + 2**31 >> 32
    return np.stack([sums - (hessians << 32), hessians], 1)
