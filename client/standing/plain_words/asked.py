"""One run as it would go at one site, and what can be said of it whatever its kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from unskew.base.text import listed, printable
from unskew.base.wording import joined
from unskew.client.policy import Policy
from unskew.client.standing.setup import Setup
from unskew.job import Job
from unskew.job.prospect import Prospect
from unskew.queries import disclosures
from unskew.queries.branches import Branches
from unskew.queries.census import GuardedCensus
from unskew.sums.query import Disclosed, Query

NO_ROW = "No patient's record: no row leaves this site, only figures that are worked out from the rows."
SERVER = "The coordinator's server, and whoever runs it"
CHEATING = "The server must be trusted to follow the rules. One that was tampered with could learn more."
FOR_GOOD = "What has left cannot be called back. Refusing later stops only what has not yet been sent."
_BRANCHES = (
    "A yes or no: whether the job's conditions single out one to four people, and which do. If so, the job"
    " stops."
)


@dataclass(frozen=True)
class Asked(ABC):
    """In `leaves` and `seen_by`, each point begins with what or who, and a colon."""

    job: Job
    hash: str
    sites: tuple[str, ...]  # none, while the server has not said
    setup: Setup
    policy: Policy

    does: ClassVar[str]  # as in "It trains a model"
    takes_part: ClassVar[bool] = True
    columns: ClassVar[str] = "The columns that it reads"

    @abstractmethod
    def aim(self) -> Iterator[str]: ...

    @abstractmethod
    def leaves(self) -> Iterator[str]: ...

    @abstractmethod
    def seen_by(self) -> Iterator[str]: ...

    @abstractmethod
    def risks(self) -> Iterator[str]: ...

    def request(self, operator: str) -> str:
        company = f"together with {self.others}" if self.others else "alone"
        if not self.sites:
            company = "with others that the server has not yet named"
        return f"{operator} asks this site, {self.setup.site}, to take part in a job {company}."

    def details(self) -> str:
        return disclosures.page(self.job, standing=True, sites=len(self.sites))

    @property
    def prospect(self) -> Prospect:
        return Prospect(self.job, sites=len(self.sites))

    @property
    def is_summed(self) -> bool:
        """Whether the server gets this site's figures only within a sum over several sites."""
        return self.prospect.may_mask

    @property
    def others(self) -> str:
        names = [name for name in self.sites if name != self.setup.site]
        return joined(names) if 0 < len(names) <= 30 else listed(names, 30)

    def _of_queries(self) -> Iterator[str]:
        """All that the site would answer. A query that has no plain words here is given in its own."""
        for each in disclosures.listed_for(self.prospect):
            if words := _BRANCHES if each is Branches else self._in_short(each):
                yield words
            else:
                yield from (f"Also: {line}." for line in each.lines(self.prospect))

    def _in_short(self, sent: type[Disclosed]) -> str:
        if issubclass(sent, Query):
            return ""
        if sent is GuardedCensus:
            return (
                "Totals: the columns' names and, slightly blurred, each column's average and spread and how"
                " often each outcome and category occurs. An outcome or category that fewer than five people"
                " have, over all sites, is never named."
            )
        return (
            "Totals: the names of the columns, which outcomes and categories occur and how often, and each"
            " column's average and spread."
        )

    def _code(self) -> Iterator[str]:
        model = self.job.model
        if self.job.code:
            yield f"It runs program code at this site: the site's own copy of {joined(self.job.code)}."
        if model.hub:
            yield f"This site downloads {printable(model.name)} from huggingface.co, unless it has a copy."

    def _other_sites(self, shared: str, own: str) -> Iterator[str]:
        if len(self.sites) == 2:
            yield (
                f"The other site, {self.others}: {shared}. With only two sites it can subtract its own part,"
                f" and is left with this site's own {own}."
            )
        elif len(self.sites) != 1:
            names = self.others and f" ({self.others})"
            yield f"The other sites{names}: {shared}. They do not get this site's own part."

    def _standing_alone(self) -> Iterator[str]:
        """How this site's part of a sum could come to light."""
        if len(self.sites) == 2 and self.is_summed:
            yield f"With only two sites, nothing in the sums is hidden from {self.others}."
        if not self.is_summed or 0 < len(self.sites) < 3:
            return
        if not self.job.guarantee:
            yield (
                "Figures of this site alone can come to light: if only this site has some category, if all"
                " the other sites work together, or if one of them works with the server."
            )
        if self.policy.min_sites < 3:
            yield (
                "This site's rules let the job go on with fewer than three sites. If it does, the one other"
                " site can subtract its part and see this site's."
            )
