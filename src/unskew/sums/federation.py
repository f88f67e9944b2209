"""How the server asks the sites, whatever carries the messages."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from unskew.base.text import listed
from unskew.protos.requests import Reply, Request
from unskew.secagg.roster import SumFailed
from unskew.sums.query import Query

T = TypeVar("T")

Tailor = Callable[[Sequence[str]], Mapping[str, Mapping[str, Any]]]  # each site's own fields, for a roster


class BudgetSpent(SumFailed):
    """A site has made all the releases of this kind that its privacy budget has room for."""


@dataclass(frozen=True)
class Roster:
    """Whom a sum is over. It goes on without sites that drop out, unless `objection` says why it may not.

    A `dispensable` sum is not asked of other sites if it fails. Where no site is expected to drop out, it
    then takes one exchange instead of two.
    """

    sites: Collection[str]
    objection: Callable[[Sequence[str]], str | None] = lambda left: None
    dispensable: bool = False

    @classmethod
    def whole(cls, sites: Collection[str], present: Collection[str] | None = None) -> Roster:
        """All or nothing: beside another total of theirs, one that lacked a site would show that site's."""

        def objection(left: Sequence[str]) -> str | None:
            missing = sorted(set(sites).difference(left))
            return f"it needs every site, and lacks {listed(missing)}" if missing else None

        return cls([site for site in sites if present is None or site in present], objection)


class Federation(Protocol):
    def sites(self) -> list[str]:
        """The sites that may be asked now, in name order."""

    def sum(self, query: Query[T], over: Roster, tailor: Tailor | None = None) -> T:
        """What the query reads in its total. SumFailed, with no total seen, if it cannot be had."""

    def each(
        self, requests: Mapping[str, Request[Reply]], read: Callable[[str, Reply], T], *, few: bool = False
    ) -> Iterator[tuple[str, T]]:
        """Send the requests, and yield `read(site, reply)` lazily, in name order.

        A site is left out if it misses the deadline, fails, or `read` raises BadMessage. `few` says that the
        requests go to only some of a round's sites, so that the quorum counts the unasked as present.
        """

    def together(self, *works: Callable[[], object]) -> None:
        """Do things that do not depend on each other. Whenever each has a request, all go in one exchange.

        Every request is still guarded, masked, answered and checked by itself.
        """

    def fewest(self) -> int:
        """The fewest sites that a sum of training needs."""

    def reject(self, site: str, reason: str) -> None: ...

    @property
    def rejected_now(self) -> int:
        """How many sites were refused since this round began, and so have no update in it."""
