"""A site's counts, means and deviations, under noise that is about twice what one person adds to them."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from unskew.data.moments import JUMP, Bulk, Moments
from unskew.data.raw import RawData, mixed
from unskew.secagg.blind.counts import FIVE
from unskew.secagg.secret import Secret

Floats = NDArray[np.float64]

COVER = 2.0  # the noise, over the most that one person adds
UNIT = 2**16  # real numbers travel as whole multiples of its inverse
RUNGS = np.append(0, 8.0 ** np.arange(-7, 21))  # distances from a site's median

_PIXEL = 1.5  # about how far one image's mean lies from the others', in deviations


@dataclass(frozen=True, eq=False)
class People:
    """Whose a site's rows are; `codes` is None if each row is a person."""

    codes: NDArray[np.intp] | None

    @classmethod
    def of(cls, raw: RawData) -> People:
        return cls(None if raw.groups() is None else raw.people())

    @cached_property
    def most_rows(self) -> int:
        return 1 if self.codes is None else int(np.bincount(self.codes).max(initial=1))

    def total(self, rows: int) -> int:
        return rows if self.codes is None else int(self.codes.max(initial=-1)) + 1

    def count(self, rows: NDArray[np.bool_]) -> int:
        return int(np.count_nonzero(rows)) if self.codes is None else len(np.unique(self.codes[rows]))

    def by(self, cells: NDArray[np.intp], count: int) -> NDArray[np.intp]:
        """The people in each of `count` cells, from each row's. A negative one is none."""
        if self.codes is None:
            return np.bincount(cells[cells >= 0], minlength=count)
        return np.bincount(np.unique((self.codes * count + cells)[cells >= 0]) % count, minlength=count)

    def each(self, values: Floats, combine: np.ufunc) -> Floats:
        """Each person's sum or maximum, from 0 up."""
        if self.codes is None:
            return values
        combine.at(total := np.zeros(self.codes.max(initial=0) + 1), self.codes, values)
        return total


class Spread(NamedTuple):
    """One column at one site. `offsets` are from its median, and NaN for gaps and for far values."""

    median: float
    offsets: Floats
    jump: float  # how many times further out than all others the far values lie; 1 if there are none

    @classmethod
    def of(cls, values: Floats, least_jump: float = JUMP) -> Spread:
        median, reach, jump = Bulk.of(values, least_jump)
        offsets = values - median
        offsets[np.abs(offsets) > reach] = np.nan
        return cls(median, offsets, jump)

    def beyond_rungs(self, people: People) -> list[int]:
        """How many people lie beyond each rung, up to five."""
        sizes = people.each(np.fmax(np.abs(self.offsets), 0), np.maximum)
        furthest = np.partition(sizes, -FIVE)[-FIVE:] if len(sizes) > FIVE else sizes
        return list((furthest > RUNGS[:, None]).sum(1).tolist())


@dataclass(frozen=True)
class Blur:
    """Noise from a site's secret and the very figures, so that other figures get other noise."""

    secret: Secret
    people: People
    sites: int

    def normal(self, purpose: str, figures: ArrayLike, count: int) -> Floats:
        drawn_for = purpose.encode() + np.asarray(figures, np.float64).round(6).tobytes()
        stream = hashlib.shake_256(self.secret.key + drawn_for).digest(8 * count)
        return _normal(np.frombuffer(stream, "<u8"))

    @property
    def person(self) -> float:
        """In rows, this site's part of a noise of one person."""
        return self.people.most_rows / math.sqrt(max(self.sites - 1, 1))

    def counts(self, purpose: str, rows: ArrayLike, worth: ArrayLike = 1.0) -> list[int]:
        """In units. The sites share out the noise, so that it is enough without any one of them."""
        counts, deviation = np.asarray(rows, np.float64), COVER / math.sqrt(max(self.sites - 1, 1))
        noise = self.normal(purpose, counts, len(counts)) * deviation * self.people.most_rows
        return [round(count * UNIT) for count in (counts + noise * np.asarray(worth)).tolist()]

    def cells(self, purpose: str, rows: NDArray[np.int64], *, keeps_sum: bool = False) -> NDArray[np.int64]:
        """Like `counts`, for a sum that recurs: a cell gets the same noise whenever it has the same count."""
        first, second = self.secret.words(purpose, 2 * len(rows)).reshape(2, -1)
        noise = _normal(mixed(mixed(first + rows.astype(np.uint64)) ^ second))
        if keeps_sum:
            noise = (noise - noise.mean()) * math.sqrt(len(rows) / (len(rows) - 1))
        return np.asarray(np.rint((rows + noise * self.person) * UNIT), np.int64)

    def column(self, purpose: str, spread: Spread, ceiling: float) -> Moments:
        """With the offsets cut off at `ceiling`. Each site adds all the noise that its own rows need."""
        offsets = spread.offsets.clip(-ceiling, ceiling)
        if not (n := np.count_nonzero(is_known := ~np.isnan(offsets))):
            return Moments(0, 0, 0)
        strays = np.where(is_known, offsets - (mean := float(offsets[is_known].sum() / n)), 0.0)
        squares = self.people.each(strays**2, np.add)
        largest = float(np.abs(self.people.each(strays, np.add)).max())
        total = float(squares.sum())
        share = float(squares.max()) / total if total else 0.0
        return self._moved(purpose, int(n), spread.median + mean, total / n, largest / n, share)

    def channel(self, purpose: str, own: Moments, rows: int) -> Moments:
        """For values of which each row has many, such as a colour's."""
        if not own.n:
            return own
        share = _PIXEL * self.people.most_rows / rows
        return self._moved(purpose, rows, own.mean, own.std**2, share * own.std, share * _PIXEL)

    def _moved(
        self, purpose: str, n: int, mean: float, variance: float, pull: float, share: float
    ) -> Moments:
        """One person moves the mean by at most `pull`, and has at most this `share` of the variance."""
        first, second, third = COVER * self.normal(purpose, [n, mean, variance], 3)
        rows = max(1, round(n + first * self.people.most_rows))
        return Moments.of_normal(rows, mean + second * pull, variance * math.exp(third * min(share, 0.5)))


def _normal(words: NDArray[np.uint64]) -> Floats:
    chances = ((words >> np.uint64(12)) + 0.5) / 2**52
    return np.asarray(torch.special.ndtri(torch.from_numpy(chances)).numpy())


def published(moments: Moments) -> tuple[float, float]:
    """A mean and a deviation, to two digits of the deviation."""
    if not moments.std:
        return moments.mean, 0.0
    digits = 1 - math.floor(math.log10(moments.std))
    return round(moments.mean, digits) + 0.0, round(moments.std, digits)
