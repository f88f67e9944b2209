"""One run of a job, over any Grid: its sites, its census, and the analysis that it then carries out."""

from __future__ import annotations

import copy
import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from unskew.base.folders import RESULT, write_json
from unskew.data.raw import RawData
from unskew.data.schema import Schema
from unskew.job import Job
from unskew.job.prospect import Prospect
from unskew.kits.kit import Kit
from unskew.protos.requests import Hello
from unskew.queries import QUERIES, disclosures
from unskew.queries.census import stages_of
from unskew.secagg.encoding import MAX_CENSUS_REPLY
from unskew.secagg.roster import SumFailed
from unskew.server.run.accounts import Accounts
from unskew.server.run.census import Census, take_census
from unskew.server.run.exchange import DirectCalls
from unskew.server.run.federation import GridFederation
from unskew.server.run.folder import RunFolder
from unskew.server.transport.grid import SiteGrid
from unskew.server.transport.presence import Presence
from unskew.strategies.rounds.aggregate import AttackHook
from unskew.sums.federation import Roster
from unskew.sums.query import Context
from unskew.trained.warm_start import starting_schema

Watch = Callable[[dict[str, Any]], None]  # gets each line of the metrics
Publish = Callable[[Path, dict[str, Any]], None]  # gets the run folder and the result, before result.json


@dataclass(frozen=True)
class Environment:
    """Where a job runs. Only a simulation has `direct_calls`, `attack`, `attackers` and `honest_share`."""

    grid: SiteGrid
    kit: Kit
    test: RawData | None
    expected: Callable[[], tuple[str, ...]]  # the sites to wait for
    barred: Callable[[], frozenset[str]] = frozenset
    device: str = "auto"
    long_lived: bool = True  # whether a site's process lives from one message to the next
    in_process: bool = False  # whether the sites and their kits end with this process
    sites_stay: bool = False  # whether they are standing ones, which are there after the run too
    direct_calls: DirectCalls | None = None
    attack: AttackHook | None = None
    attackers: frozenset[str] = field(default_factory=frozenset)
    honest_share: float = 1.0  # of the rows
    breaches: deque[tuple[str, str]] = field(default_factory=deque)  # site and cause, outside any reply
    warned: Collection[str] = ()  # of the model, before the sites joined
    allow: Sequence[str] = ()  # a standing server's `--allow`, which may say where it has a hub's model
    net: nn.Module | None = None  # where the caller has the model, and no job builds it
    publish: Publish = lambda folder, result: None
    watch_trial: Callable[[dict[str, Any]], None] = lambda line: (
        None
    )  # its metrics, with the model as `trial`


class Run:
    """Making one waits for the sites and takes the census, or picks up the one that the folder has kept."""

    def __init__(self, job: Job, env: Environment, folder: RunFolder, check_stop: Callable[[], None]) -> None:
        job = job.with_plug_ins()
        self.job, self.env, self.folder, self.accounts = job, env, folder, Accounts()
        self.presence = Presence(env.grid, check_stop, env.barred)
        self.hello = Hello(run=folder.mark["id"], job=job.to_wire(), defaults=job.defaults)
        # No later process could open a simulation's census, so it is taken anew at each start.
        self._kept: MutableMapping[str, bytes] = {} if env.in_process else folder.store()
        self.federation = self._federation()
        env.grid.limit_replies(MAX_CENSUS_REPLY)
        self.fresh = "census" not in self._kept  # whether the census is taken just now
        self.census = self._count() if self.fresh else self._recall()
        self.federation.context, self.federation.remind = Context(job, self.census.schema), self.greet

    def _federation(self) -> GridFederation:
        env, run_id = self.env, self.folder.mark["id"]
        federation = GridFederation(self.job, env.kit, run_id, self.presence, self.accounts, env.direct_calls)
        federation.first_rosters.kept = self._kept
        return federation

    def branch(self, trial: str | None) -> Run:
        """The same sites and census, with rounds and accounts of its own."""
        other = copy.copy(self)
        other.accounts = Accounts()
        other.federation = other._federation()
        other.federation.trial = trial
        return other

    def _count(self) -> Census:
        job, federation = self.job, self.federation
        sites = self.presence.wait_for_any(job.federation.sites, self.env.expected)
        hello = self.hello.model_copy(update={"sites": len(sites)})
        least = federation.needed(job.federation.sites or len(sites)) if job.guarantee else 1
        census = federation.with_retries(
            partial(take_census, federation, job, sites, hello, self._kept, least)
        )
        return replace(census, schema=starting_schema(job.model, census.schema))

    def _recall(self) -> Census:
        values = json.loads(self._kept["census"])
        return Census(Schema.from_json(values["schema"]), values["sites"], values["rows"])

    def keep_census(self) -> None:
        """For later starts, once the analysis has found that it can go on from it."""
        if "census" not in self._kept:
            census = self.census
            values = {"schema": census.schema.to_json(), "sites": census.sites, "rows": census.rows}
            self._kept["census"] = json.dumps(values).encode()

    def greet(self, sites: Collection[str], *, with_totals: bool = True) -> list[str]:
        """Tell sites that are new, or have forgotten, of the run. Returns those that have taken it in."""
        federation = self.federation
        with federation.optional():
            greeted = list(federation.ask_all(sites, self.hello))
            try:
                for stage in stages_of(self.job) if with_totals else ():
                    greeted = federation.sums.deliver(self._kept[stage], greeted)
            except SumFailed:  # the founding sites opened this total, so the fault lies with these
                for site in greeted:
                    federation.reject(site, "it could not open the encrypted total")
                return []
            return greeted

    def total(self, kind: str) -> Any:
        """What the query of this kind, which has no fields, reads in its sum over all the census's sites.

        None if the job does not allow it.
        """
        if QUERIES[kind] not in disclosures.listed_for(Prospect(self.job)):
            return None
        return self.federation.sum(QUERIES[kind](), Roster.whole(self.census.sites))

    def close(self, result: dict[str, Any]) -> dict[str, Any]:
        """Let the sites go, and write the result, which marks the run as finished."""
        self.env.grid.close("done")
        self.env.publish(self.folder.path, result)
        write_json(self.folder.path / RESULT, result)
        return result


class Analysis(ABC):
    """What a job does with its federation. It can be killed at any moment, and is then made and run again."""

    def __init__(self, run: Run) -> None:
        self.run, self.job, self.env, self.folder = run, run.job, run.env, run.folder
        self.federation, self.presence, self.accounts = run.federation, run.presence, run.accounts

    @abstractmethod
    def carry_out(self, watch: Watch) -> dict[str, Any]:
        """To its end, which is `Run.close`. Returns the result."""
