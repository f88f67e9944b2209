"""A step's gradient as few bits that still add up exactly under masks.

Sums wrap round, so a site's own values need not fit: only their total must. Under skew the sites' gradients
mostly cancel, and the bits then go where they count. A checksum shows a total that did not fit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from unskew.errors import BadMessage
from unskew.secagg import encoding
from unskew.secagg.masks import Mask

WIDTHS = (12, 16)  # bits of a narrow word
_STRETCH = 2**15

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Words:
    """One site's numbers, or a running total. `wide` ends in the checksum and then spare zeros."""

    narrow: NDArray[np.uint16]
    wide: NDArray[np.uint64]

    def mask(self, mask: Mask) -> None:
        mask.apply(self.wide, self.narrow)

    @property
    def unmasked(self) -> bool:
        return not self.wide[-encoding.SPARE :].any()


@dataclass(frozen=True)
class Format:
    """For each tensor, its size and the value of one narrow step; with a unit of 0 it takes 64 bits."""

    sizes: Sequence[int]
    units: Sequence[float]
    bits: int

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.units) or self.bits not in WIDTHS or min(self.units) < 0:
            raise BadMessage("the format of the sum does not fit the model")

    @cached_property
    def _lengths(self) -> tuple[int, int]:
        narrow = sum(size for size, unit in zip(self.sizes, self.units, strict=True) if unit)
        return narrow + narrow % 2, sum(self.sizes) - narrow + 1 + encoding.SPARE

    @property
    def nbytes(self) -> int:
        return self._lengths[0] * self.bits // 8 + self._lengths[1] * 8

    def zeros(self) -> Words:
        return Words(np.zeros(self._lengths[0], np.uint16), np.zeros(self._lengths[1], np.uint64))

    def encode(self, vector: Floats, rng: np.random.Generator) -> Words:
        """Narrow values round at random, so that they are right on average."""
        encoding.check_range(vector)
        words, checksum = self.zeros(), 0
        for values, place, unit in self._pieces(vector):
            if unit:
                scaled = np.clip(values / np.float32(unit), -(2.0**62), 2.0**62)
                whole = np.floor(scaled + rng.random(len(values), np.float32)).astype(np.int64)
                words.narrow[place], checksum = whole, checksum + _checksum(whole, place)
            else:
                words.wide[place] = np.rint(values / np.float64(encoding.MEAN_UNIT)).astype(np.int64)
        words.wide[-encoding.SPARE - 1] = checksum % 2**64
        return words

    def decode(self, total: Words) -> Floats | None:
        """None if some total was too large for its bits."""
        vector, checksum, spare = np.empty(sum(self.sizes), np.float32), 0, 16 - self.bits
        for values, place, unit in self._pieces(vector):
            if unit:
                whole = (total.narrow[place] << spare).view(np.int16) >> spare
                values[:], checksum = whole * np.float32(unit), checksum + _checksum(whole, place)
            else:
                values[:] = total.wide[place].view(np.int64) * encoding.MEAN_UNIT
        return vector if checksum % 2**64 == int(total.wide[-encoding.SPARE - 1]) else None

    def pack(self, words: Words) -> bytes:
        narrow = words.narrow
        if self.bits == 12:  # the low bytes, and then the high halves in pairs
            high = (narrow >> 8).astype(np.uint8)
            packed = narrow.astype(np.uint8).tobytes() + (high[::2] & 15 | high[1::2] << 4).tobytes()
        else:
            packed = narrow.astype("<u2", copy=False).tobytes()
        return words.wide.astype("<u8", copy=False).tobytes() + packed

    def add(self, total: Words, packed: bytes) -> None:
        if len(packed) != self.nbytes:
            raise BadMessage("its masked vector has the wrong length")
        (n, wide), narrow = self._lengths, total.narrow
        total.wide[:] += np.frombuffer(packed, "<u8", wide)
        rest = np.frombuffer(packed, np.uint8, offset=8 * wide)
        if self.bits == 12:
            high = rest[n:].astype(np.uint16)
            narrow += rest[:n]
            narrow[::2] += high << 8  # what lands above the twelfth bit is never read
            narrow[1::2] += high << 4 & 0xF00
        else:
            narrow += rest.view("<u2")

    def _pieces(self, vector: Floats) -> Iterator[tuple[Floats, slice, float]]:
        """Stretches of values that fit a cache, their place among the narrow or the wide words, and unit."""
        start, ends = 0, [0, 0]
        for whole, unit in zip(self.sizes, self.units, strict=True):
            for size in (min(_STRETCH, left) for left in range(whole, 0, -_STRETCH)):
                ends[not unit] += size
                yield vector[start : start + size], slice(ends[not unit] - size, ends[not unit]), unit
                start += size


def whole_numbers(length: int) -> Format:
    """For integers, which a site puts straight into the first `length` of `Words.wide`."""
    return Format([length], [0.0], WIDTHS[-1])


def _checksum(whole: NDArray[np.int64] | NDArray[np.int16], place: slice) -> int:
    """Linear, so that the sites' checksums add up to that of their true total, and say nothing more."""
    weights = np.arange(place.start + 1, place.stop + 1, dtype=np.int64)
    return int(np.dot(np.square(weights, out=weights), whole))


def split_words(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Whole parts and then fractions, for statistics whose sizes range too widely for one word."""
    if not np.all(abs(values) < 2.0**48):
        raise encoding.OutOfRange("a number is not finite, or is absurdly large")
    fraction, whole = np.modf(values)
    parts = [whole, np.rint(fraction * 2.0**48), np.zeros(encoding.SPARE)]
    return np.concatenate(parts).astype(np.int64).view(np.uint64)


def joined_words(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    if words[-encoding.SPARE :].any():
        raise BadMessage("the masks of the BatchNorm statistics did not cancel")
    whole, fraction = words[: -encoding.SPARE].view(np.int64).reshape(2, -1)
    return np.asarray(whole + fraction / 2.0**48, np.float64)
