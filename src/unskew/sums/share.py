"""What a site has worked out from its rows, on its way to the guards."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unskew.errors import Unbriefed
from unskew.protos.payload import Body
from unskew.secagg.secret import Secret


class Influence(NamedTuple):
    """How much one person has added to a share."""

    typical: NDArray[
        np.floating[Any]
    ]  # the root mean square of their parts' lengths: one, or one for each value
    largest: float  # over the typical
    people: int
    drawn: float  # the fraction of the site's rows that are in it
    weight: float = 0.0  # the site's fraction of a masked sum, where that is known
    exposures: float = 0.0  # how many such shares a person is in; left out, as the plan of training has it
    last: float = 0.0  # in place of `typical` for the last value, where that is a figure of its own

    @classmethod
    def of(cls, lengths: NDArray[np.float64], drawn: float) -> Influence:
        """From the length of each person's part."""
        typical = float(np.sqrt(np.mean(np.square(lengths)))) if len(lengths) else 0.0
        return cls(np.array(typical), float(lengths.max()) / typical if typical else 1.0, len(lengths), drawn)

    def times(self, factor: float) -> Influence:
        return self._replace(typical=self.typical * factor, last=self.last * factor)

    def repeated(self, exposures: float) -> Influence:
        """As one exposure that tells as much as so many, for vectors of one share that differ in that."""
        return self.times(max(exposures, 1) ** 0.5)._replace(exposures=1)


@dataclass(frozen=True)
class Share:
    """Numbers, or for the census names, that may leave once every guard has passed them."""

    values: NDArray[Any]
    public: bool = False  # whether they follow from the form of the file, and from no row
    influence: Influence | None = None  # for a gradient or an update, under the guard
    covered: bool = False  # whether five people or noise stand behind each, for the census and for scores
    counts_rows: bool = (
        False  # whether each is a number of training rows, which the guard can cover by itself
    )

    @classmethod
    def of(cls, items: Sequence[str] | Sequence[int], *, public: bool = False) -> Share:
        """For names, and for integers of any size."""
        return cls(np.array(items, object), public)

    def with_figure(self, parts: NDArray[np.float64]) -> Share:
        """With one more value, which is the sum of these people's `parts`."""
        typical = max(float(np.sqrt(np.mean(np.square(parts)))), 1e-9)
        return Share(
            np.append(self.values, parts.sum().astype(self.values.dtype)),
            influence=self.influence and self.influence._replace(last=typical),
        )

    def saved(self) -> bytes:
        np.savez(buffer := io.BytesIO(), self.values.reshape(-1), *self.influence or ())
        return buffer.getvalue()

    @classmethod
    def loaded(cls, saved: bytes) -> Share:
        if not saved.startswith(b"PK"):  # so the request that made it has to come again
            raise Unbriefed
        values, *parts = np.load(io.BytesIO(saved), allow_pickle=False).values()
        return cls(
            values, influence=Influence(parts[0], *(part.item() for part in parts[1:])) if parts else None
        )


@dataclass(frozen=True)
class Bounded:
    """A sum to which one unit adds a vector no longer than 1. It leaves only with noise, under `charge`.

    `draw` works it out, from the secret of this one release. `request` names the release, given the identity
    of the other sites in it. With `names`, the sum is their weights, and only the heavy ones leave; one unit
    then gives weight to at most `most`.
    """

    charge: str
    draw: Callable[[Secret], NDArray[Any]]
    request: Callable[[bytes], bytes] = lambda peers: peers
    names: Sequence[str] | None = None
    most: int = 1


class SurveyShares(NamedTuple):
    """A site's side of an encrypted sum: its names, and its numbers given the union of all sites' names."""

    words: Sequence[Share | Bounded]
    numbers: Callable[[Sequence[str]], Sequence[Share | Bounded]]
    bits: Literal[1, 64, 256] = 64


class Draft(NamedTuple):
    """A reply that is no part of a sum, such as a single update. `seal` makes it, from the guarded values."""

    share: Share
    seal: Callable[[NDArray[Any]], Body]


class Pause(NamedTuple):
    """Work that goes on once it has the total of this share, as BatchNorm across sites does."""

    share: Share
    resume: Callable[[Tensor], Answer]


Answer = Body | Draft | Share | Bounded | Pause
