"""How a round talks to the sites, whatever carries the messages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np

from unskew.protos.requests import Reply, Request
from unskew.secagg.coordinator import Contribute
from unskew.secagg.fixed_point import Format, Words

T = TypeVar("T")


class Exchange(Protocol):
    @property
    def rejected_now(self) -> int:
        """How many sites were refused since this round began, and so have no update in it."""

    def sites(self) -> list[str]:
        """The sites that may be asked in this round, in name order."""

    def ask(
        self, requests: Mapping[str, Request[Reply]], read: Callable[[str, Reply], T], *, few: bool = False
    ) -> Iterator[tuple[str, T]]:
        """Send the requests, and yield `read(site, reply)` lazily, in name order.

        A site is left out if it misses the deadline, fails, or `read` raises BadMessage. `few` says that the
        requests go to only some of a round's sites, so that the quorum counts the unasked as present.
        """

    def reject(self, site: str, reason: str) -> None: ...

    def private_sum(
        self, purpose: str, sites: Sequence[str], length: int
    ) -> tuple[np.ndarray, Sequence[str]]:
        """The sum of the integer vectors that the sites hold ready under this purpose, and who is in it."""

    def private_mean(
        self, purpose: str, weights: Mapping[str, float], length: int
    ) -> tuple[np.ndarray, Sequence[str]]:
        """As `private_sum`, for a weighted mean of floats."""

    def agree_keys(self) -> int:
        """Have every site's key for masked steps. Returns the fewest sites in a sum that they all accept."""

    def masked_step(
        self, purpose: str, sites: Sequence[str], form: Format, contribute: Contribute
    ) -> tuple[Words, Sequence[str]]:
        """The total of the contributions, and who is in it."""
