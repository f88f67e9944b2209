"""Whether each branch of a job's expressions holds nobody or five people, over the federation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np

from unskew.errors import BadMessage
from unskew.protos import census_pb2 as pb
from unskew.secagg.blind.thresholds import Ints, Thresholds
from unskew.secagg.handshake import Peers, parse
from unskew.sums.layouts import Whole
from unskew.sums.query import Context, Query, Total, digest
from unskew.sums.share import Share

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.data.tables.table import Table
    from unskew.job import Job
    from unskew.job.prospect import Prospect
    from unskew.secagg.secret import Secret

_TOO_FEW = (1, 4)


def counts_branches(job: Job) -> bool:
    """Under `privacy.epsilon` noise covers a branch of any size, and an exact answer would not be covered."""
    return bool(job.data.expressions) and job.is_guarded and job.guarantee is None


def branches_of(job: Job) -> list[str]:
    from unskew.data.tables.views.view import branch_names

    return branch_names(job.data)


def thresholds(job: Job) -> Thresholds:
    return Thresholds.barring([_TOO_FEW] * len(branches_of(job)))


def secret_for(site: SiteData, sites: Sequence[str]) -> Secret:
    return site.shared_secret.branch(repr(("branches", sorted(sites))))


class Branches(Query[Ints]):
    """It comes before the census, whose means would give a rare branch's values away. It reads tickets."""

    kind: ClassVar[str] = "query.branches"
    needs_census: ClassVar[bool] = False
    one_roster: ClassVar[bool] = True  # its blinds are those of `sites`, and `share` takes no other roster
    reveals: ClassVar[str] = "whether any branch of the job's expressions holds one to four people, and which"

    sites: list[str]

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return counts_branches(run.job)

    @property
    def purpose(self) -> str:
        return f"{self.name()}/{digest(self.sites).hex()[:8]}"

    def layout(self, context: Context) -> Whole:
        return Whole(thresholds(context.job).length)

    def share(self, site: SiteData) -> Share:
        roster = Peers.of(parse(pb.Roster, self.roster or b"")).names
        if sorted(roster) != self.sites or site.name not in roster:
            raise BadMessage("the branches are to be counted over other sites than those of the sum")
        table = cast("Table", type(site.rows.train).concat([site.rows.train, site.rows.held]))
        people = table.people()
        counts = [len(np.unique(people[taken])) for taken in table.branches().values()]
        secret, place = secret_for(site, self.sites), self.sites.index(site.name)
        return Share(thresholds(site.job).share(counts, secret, place, len(self.sites)))

    def read(self, total: Total, context: Context) -> Ints:
        return thresholds(context.job).tickets(total.values)
