"""How a round talks to the sites, whatever carries the messages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    import numpy as np

    from unskew.protos.payload import Payload

T = TypeVar("T")


class Kind(StrEnum):
    """The requests a site answers, as Flower message types."""

    HELLO = "query.hello"  # the job
    SUM = "query.sum"  # one step of a private sum
    TOTALS = "query.totals"  # what the site concludes from the census
    BRIEF = "query.brief"  # the schema and frozen weights; answered with the site's profile
    PING = "query.ping"
    RESERVE = "query.reserve"  # how many of these samples could it serve?
    EPOCHS = "train.epochs"
    SEQUENCE = "train.sequence"  # a step for each of these samples
    GRADIENT = "train.gradient"
    NORM = "train.norm"  # the summed statistics that a paused gradient waits for
    TALLY = "evaluate.tally"
    REFIT = "evaluate.refit"
    FINISH = "query.finish"  # the final model


UNBRIEFED = 110  # the error code of a site that has lost what it was told, and needs telling again


class Exchange(Protocol):
    @property
    def rejected_now(self) -> int:
        """How many sites were refused since this round began, and so have no update in it."""

    def sites(self) -> list[str]:
        """The sites that may be asked in this round, in name order."""

    def ask(
        self,
        kind: Kind,
        requests: Mapping[str, Payload],
        read: Callable[[str, Payload], T],
        *,
        few: bool = False,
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
