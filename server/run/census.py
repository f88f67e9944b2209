"""The server's side of the census: it adds what it cannot read, and is then handed the totals."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field

from unskew.base.text import printable
from unskew.data.limits import MAX_ROWS
from unskew.data.schema import Schema
from unskew.errors import BadMessage, InputError, RunError
from unskew.job import Job
from unskew.protos.requests import Cleared, Description, Hello, Totals, within
from unskew.queries.branches import Branches, branches_of, counts_branches
from unskew.queries.census import stages_of
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.federation import GridFederation
from unskew.sums.federation import Roster
from unskew.sums.query import Context

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Census:
    schema: Schema
    sites: list[str]
    rows: int
    holdings: Mapping[str, str] = field(default_factory=dict)  # by site; only of a census just taken


def take_census(
    federation: GridFederation,
    job: Job,
    sites: list[str],
    hello: Hello,
    sealed: MutableMapping[str, bytes],
    least: int = 1,
) -> Census:
    """`sealed` keeps each encrypted sum before any site sees it: a second sum could be differenced.

    No sum is begun with fewer than `least` sites, since the first charges a private job's whole budget.
    """
    greeted = federation.ask_all(sites, hello)
    while 1 < least <= len(greeted) < len(sites):  # a site that needs more must hear so before it is charged
        sites = list(greeted)
        greeted = federation.ask_all(sites, hello.model_copy(update={"sites": len(sites)}))
    if not greeted:
        raise RunError(f"No site can take part. {federation.accounts.explain()}.")
    if len(greeted) < least:
        raise RunError(
            f"The job needs {least} sites and {len(greeted)} can take part, so it stops before it spends"
            f" their privacy budgets. {federation.accounts.explain()}."
        )
    if all(reply.schema_ for reply in greeted.values()):
        return _declared(federation, greeted)
    sites, cleared = list(greeted), list[str]()
    for stage in stages_of(job):
        try:
            if stage not in sealed:
                if counts_branches(job) and cleared != sites:
                    sites = cleared = _clear_branches(federation, job, sites)
                sealed[stage] = federation.encrypted_sum(f"census/{stage}", sites)
            sites = federation.sums.deliver(
                sealed[stage], [s for s in sites if s not in federation.accounts.rejected_now]
            )
        except SumFailed as error:
            sealed.pop(stage, None)
            raise RunError(f"{error} {federation.accounts.explain(str(error))}".strip()) from None
    schema, sites = _agreed(federation, said := federation.ask_all(sites, Totals()))
    _heed({site: said[site] for site in sites})
    holdings = {site: text for site in sites if (text := said[site].holdings)}
    return Census(schema, sites, sum(schema.counts or ()), holdings)


def _heed(said: Mapping[str, Description]) -> None:
    """A site that has found its own data at odds with the others' stops the job, before any training."""
    if doubts := [f"{site}: {printable(own.doubt, 400)}" for site, own in said.items() if own.doubt]:
        problem = f"The sites' data does not fit together. {'. '.join(doubts[:5])}"
        raise InputError(f"{problem}.", public=problem)
    if any(own.left_out for own in said.values()):
        log.warning(
            "Some rows are left out, as fewer than five people have their class; the log of each site that"
            " has such rows names it. A class in data.classes always trains."
        )


def _clear_branches(federation: GridFederation, job: Job, sites: list[str]) -> list[str]:
    """The sites that have taken in the proof that no branch of the job's expressions holds a few people."""
    federation.context, sites = Context.before_census(job), sorted(sites)
    tickets = federation.sum(Branches(sites=sites), Roster.whole(sites)).tolist()
    if rare := [name for name, ticket in zip(branches_of(job), tickets, strict=True) if not ticket]:
        problem = (
            f"Only one to four people, at all sites together, are in this branch of {rare[0]}. Each must "
            "hold nobody or five: join it to another, or leave those people out with data.where."
        )
        raise InputError(problem, public=problem)
    return list(federation.ask_all(sites, Cleared(sites=sites, tickets=tickets)))


def _declared(federation: GridFederation, greeted: Mapping[str, Description]) -> Census:
    log.info("The job lists its classes and needs no totals, so there is no census.")
    sizes = {}
    for site, reply in greeted.items():
        try:
            sizes[site] = within(reply.size, "claimed size", 1, MAX_ROWS)
        except BadMessage as error:
            federation.reject(site, str(error))
    schema, sites = _agreed(federation, {site: greeted[site] for site in sizes})
    return Census(schema, sites, sum(sizes[site] for site in sites))


def _agreed(federation: GridFederation, said: Mapping[str, Description]) -> tuple[Schema, list[str]]:
    """What most sites say; every honest one says the same."""
    if not (texts := {site: reply.schema_ or "" for site, reply in said.items()}):
        raise RunError(f"The census failed. {federation.accounts.explain()}.")
    ((usual, votes),) = Counter(texts.values()).most_common(1)
    if 2 * votes <= len(texts):
        raise RunError("The census failed: no majority of the sites agrees on the data's shape and totals.")
    for site in (site for site, text in texts.items() if text != usual):
        federation.reject(site, "its data's shape or totals differ from those of most sites")
    try:
        return Schema.from_json(usual), [site for site, text in texts.items() if text == usual]
    except BadMessage as error:
        raise RunError(f"The census failed: {error}.") from None
