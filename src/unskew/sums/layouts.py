"""How a share's values travel and add up. Each layout has the site's half and the server's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.errors import BadMessage
from unskew.protos.census_pb2 import Contribution
from unskew.protos.requests import PartReply
from unskew.secagg import encoding, fixed_point
from unskew.secagg.fixed_point import Format, Words
from unskew.secagg.handshake import parse
from unskew.secagg.sum_masks import SumMasks


class Layout(ABC):
    @abstractmethod
    def part(self, values: NDArray[Any], site: str, masks: SumMasks | None) -> PartReply:
        """At a site. OutOfRange if a value could spoil the total."""

    @abstractmethod
    def zeros(self) -> Any:
        """At the server: a running total."""

    @abstractmethod
    def add(self, total: Any, part: PartReply) -> None:
        """BadMessage, with the total as it was, if the part is malformed."""

    @abstractmethod
    def values(self, total: Any) -> NDArray[Any]:
        """Overflow if the total did not fit."""


class Overflow(ArithmeticError):
    """A total that was too large for its words, or of which some part was garbage."""


class Maskable(Layout):
    """Whole numbers that wrap round, so that masks cancel exactly."""

    @property
    @abstractmethod
    def form(self) -> Format: ...

    @abstractmethod
    def words(self, values: NDArray[Any], site: str, sites: int) -> Words: ...

    def part(self, values: NDArray[Any], site: str, masks: SumMasks | None) -> PartReply:
        words = self.words(values, site, len(masks.peers.names) if masks else 1)
        if masks:
            masks.mask(words)
        return PartReply(contribution=Contribution(masked=self.form.pack(words)).SerializeToString())

    def zeros(self) -> Words:
        return self.form.zeros()

    def add(self, total: Words, part: PartReply) -> None:
        self.form.add(total, parse(Contribution, contribution_in(part)).masked)


def contribution_in(part: PartReply) -> bytes:
    if part.contribution is None:
        raise BadMessage("it sent no part of the sum")
    return part.contribution


@dataclass(frozen=True)
class Whole(Maskable):
    """Integers of 64 bits, exactly. With `wraps`, only their total has to fit, and nobody checks that."""

    length: int
    wraps: bool = False

    @property
    def form(self) -> Format:
        return fixed_point.whole_numbers(self.length)

    def words(self, values: NDArray[Any], site: str, sites: int) -> Words:
        if values.shape != (self.length,) or values.dtype.kind not in "iub":
            raise BadMessage("this site's share is not the whole numbers that were asked for")
        if not self.wraps and values.size and max(int(values.max()), -int(values.min())) * sites >= 2**63:
            raise encoding.OutOfRange("a number is too large for a 64-bit total")
        words = self.form.zeros()
        words.wide.view(np.int64)[: self.length] = values
        return words

    def values(self, total: Words) -> NDArray[Any]:
        return total.wide[: self.length].view(np.int64)


class MeanLayout(Whole):
    """Each site's weighted part of a mean, to within 2^-33."""

    def words(self, values: NDArray[Any], site: str, sites: int) -> Words:
        encoding.check_range(values)
        return super().words(np.rint(values / np.float64(encoding.MEAN_UNIT)).astype(np.int64), site, 1)

    def values(self, total: Words) -> NDArray[np.float64]:
        return np.asarray(super().values(total) * encoding.MEAN_UNIT, np.float64)


@dataclass(frozen=True)
class Reals(Maskable):
    """Numbers below 2^48 in size, to within 2^-49 a site, in two words each."""

    length: int

    @property
    def form(self) -> Format:
        return fixed_point.whole_numbers(2 * self.length)

    def words(self, values: NDArray[Any], site: str, sites: int) -> Words:
        split = fixed_point.split_words(np.asarray(values, np.float64))[: -encoding.SPARE]
        return Whole(2 * self.length).words(split.view(np.int64), site, 1)

    def values(self, total: Words) -> NDArray[np.float64]:
        return fixed_point.joined_words(np.delete(total.wide, 2 * self.length))  # less the unused checksum
