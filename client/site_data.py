"""What a site holds of a run: its job, rows, census and model. Queries and guards read it.

All that must outlive a message is in `store`, so a site that restarts, or that gets a new process for each
message, has lost nothing.
"""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from unskew.analyses.study import CohortRows, Seat, StudyContext
from unskew.client.doubts import counts_people
from unskew.client.guards.guard import Guard
from unskew.client.guards.order import census_of, guards_of
from unskew.client.guards.rescoring import Scored, scored
from unskew.client.policy import Policy
from unskew.client.training.briefing import Briefing, key_for
from unskew.client.training.grower import Grower
from unskew.client.training.plans import plan_for
from unskew.client.training.rows import Rows
from unskew.client.training.worker import Worker
from unskew.data.holdout import hold_back
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Schema
from unskew.data.tables.table import Table
from unskew.dp.releases import Releases
from unskew.dp.units import owners_of
from unskew.errors import InputError, Unbriefed, touching_rows
from unskew.job import Job
from unskew.job.job import job_hash
from unskew.job.prospect import Prospect
from unskew.kits.kit import Kit
from unskew.models.flat import FlatModel
from unskew.queries.census import ExactCensus, stages_of
from unskew.secagg.party import Party
from unskew.secagg.secret import Secret
from unskew.secagg.survey import Tally
from unskew.sums.query import Context
from unskew.sums.share import Share
from unskew.tasks.verdict import validation_split

SECRET = "secret"
_OF_ONE_MODEL = ("briefing", "_settled", "fitting", "worker", "grower")


class SiteData:
    secret: bytes | None = None  # for its noise. A simulation sets it; a real site draws its own
    follows_server = False  # in a simulation that goes on with a run, of which the site has no folder
    trial: str | None = None  # the network that the request in hand is about, while `auto` tries several
    _terms_told: dict[str, Any] | None = None
    _features: MutableMapping[str, bytes] | None = None  # keeps a frozen backbone's, across restarts

    def __init__(
        self,
        kit: Kit,
        load: Callable[[Job], Rows],
        store: MutableMapping[str, bytes],
        policy: Policy,
        shared: dict[str, Any] | None = None,
    ) -> None:
        """Sites in one process that never work at the same time may share a cache, `shared`."""
        self.name, self.policy, self.store = kit.name, policy, store
        self._kit, self._load, self._shared = kit, load, {} if shared is None else shared
        self._set_aside: dict[str | None, dict[str, Any]] = {}

    def turn_to(self, trial: str | None) -> None:
        """From now on, the briefing and all that follows from it are this trial's."""
        if trial != self.trial:
            self._set_aside[self.trial], self.trial = self._let_go_of_model(), trial
            self.__dict__.update(self._set_aside.pop(trial, {}))

    def _let_go_of_model(self) -> dict[str, Any]:
        return {name: self.__dict__.pop(name) for name in _OF_ONE_MODEL if name in self.__dict__}

    @property
    def guards(self) -> Sequence[Guard]:
        """All that leaves passes these, in this order. Before it has a job, a site can only be pinged."""
        return self._job_guards if "greeting" in self.__dict__ or "hello" in self.store else ()

    @cached_property
    def _job_guards(self) -> Sequence[Guard]:
        return guards_of(self)

    def _stored(self, key: str) -> dict[str, Any]:
        if key not in self.store:
            raise Unbriefed
        values: dict[str, Any] = json.loads(self.store[key])
        return values

    @cached_property
    def greeting(self) -> dict[str, Any]:
        return self._stored("hello")

    @cached_property
    def job(self) -> Job:
        if (wire := self.greeting["job"]) not in self._shared:
            self._shared[wire] = self.policy.admit(wire, self.greeting["defaults"])
        job: Job = self._shared[wire]
        return job

    @cached_property
    def rows(self) -> Rows:
        with touching_rows():
            rows = self._load(self.job)
            self.policy.check_data(self.job, rows.train)
            return Rows(*self.census.split(rows.train, rows.held))

    @cached_property
    def noise_secret(self) -> Secret:
        """The guard's. It stays in the site's folder, so that a run resumes to the same weights."""
        if SECRET not in self.store:
            self.store[SECRET] = self.secret or secrets.token_bytes(32)
        return Secret(self.store[SECRET])

    @cached_property
    def shared_secret(self) -> Secret:
        """Of this run. All sites have it, and the server does not."""
        return Secret(self._kit.group_secret).branch(f"run {self.greeting['run']}")

    @cached_property
    def releases(self) -> Releases:
        assert self.job.guarantee is not None
        return Releases(self.job.guarantee, self.store, self.secret)

    @cached_property
    def census(self) -> ExactCensus:
        return census_of(self)

    def usable(self, raw: RawData) -> RawData:
        return self.census.usable(raw, self.context.schema)

    @cached_property
    def party(self) -> Party:
        run, wire = self.greeting["run"], self.greeting["job"]
        tag, check = self.census.noise_tag, self._check_roster
        return Party(self._kit, run, job_hash(wire), self.store, self.policy.min_sites, tag, check)

    def _check_roster(self, purpose: str, sites: tuple[str, ...]) -> None:
        for guard in self.guards:
            guard.roster(purpose, sites)

    def tallies(self) -> dict[str, Tally]:
        return {
            stage: found for stage in stages_of(self.job) if (found := self.party.tally(f"census/{stage}"))
        }

    def _concluded(self) -> Schema:
        if len(tallies := self.tallies()) < len(stages_of(self.job)):
            raise Unbriefed
        if self._shared.get("tallies") != tallies:  # simulated sites all open the same
            self._shared |= {"tallies": tallies, "schema": self.census.conclude(tallies)}
        concluded: Schema = self._shared["schema"]
        return concluded

    @property
    def context(self) -> Context:
        return self.briefing if self._is_briefed else Context(self.job, self._concluded())

    @property
    def _is_briefed(self) -> bool:
        return "briefing" in self.__dict__ or key_for("brief", self.trial) in self.store

    def prospect(self) -> Prospect:
        return self._settled if self._is_briefed else Prospect(self.job)

    @cached_property
    def _settled(self) -> Prospect:
        return Prospect(self.job, self.briefing.plan)

    def hold(self, purpose: str, share: Share) -> None:
        """Keep a share for the query that follows. It passes the guards then."""
        self.store[key_for("held", self.trial)] = purpose.encode() + b"\n" + share.saved()

    def held_for(self, purpose: str) -> Share:
        label, _, saved = self.store.get(key_for("held", self.trial), b"").partition(b"\n")
        if label.decode() != self.context.stage + purpose:
            raise Unbriefed
        return Share.loaded(saved)

    @cached_property
    def cohort(self) -> CohortRows:
        """This site's rows as an analysis reads them."""
        study, table = StudyContext.of(self.context), self.usable(self.rows.train)
        if not isinstance(table, Table):
            raise InputError(
                f"An analysis needs a table, and {table.name} is none.", public="it has no table"
            )
        return CohortRows.of(study, self.seat(self.tallies()[stages_of(self.job)[-1]].roster), table)

    def seat(self, roster: Sequence[str]) -> Seat:
        """For exact statistics among these sites. The secret of their noise outlives the job."""
        keys = self._kit.group_secret, self.secret or self._kit.key_pem
        common, own = (Secret(key).branch("analyses") for key in keys)
        return Seat(self.name, self.greeting["run"], tuple(sorted(roster)), common, own, self.released())

    def released(self) -> MutableMapping[str, bytes] | None:
        """Where it remembers whom its analyses covered."""
        return None

    @cached_property
    def briefing(self) -> Briefing:
        brief = self._stored(key_for("brief", self.trial))
        model, trial = brief.get("model"), bool(brief.get("trial"))
        without = tuple(brief.get("without", ()))
        if (key := f"briefing {model} {trial} {without}") not in self._shared:
            job = (self.job.with_model(model, trial=trial) if model else self.job).without(without)
            schema = self._concluded() if self.job.privacy.blind_server else Schema.from_json(brief["schema"])
            plan = plan_for(job, brief, self.store, self._terms_told, follows_server=self.follows_server)
            built = Briefing.build(job, schema, plan, self.store, self.policy, self.own_model(), trial=trial)
            self._shared[key] = replace(built, without=without)
        briefing: Briefing = self._shared[key]
        return briefing

    def own_model(self) -> FlatModel | None:
        """Where the program around the site has the model, and no job builds it."""
        return None

    @cached_property
    def fitting(self) -> tuple[RawData, RawData]:
        """The rows to train on, and those that judge a refit or a trial."""
        if self.briefing.trial:
            return validation_split(self.usable(self.rows.train), self.job.data.validation, self.job.seed)
        share = self.job.data.validation if self.briefing.plan.validates else 0.0
        return hold_back(self.usable(self.rows.train), share, self.job.seed, "refit")

    def encode(self, rows: RawData) -> Samples:
        with touching_rows():
            return self.briefing.model.encode(self.briefing.schema, rows, self._features)

    @cached_property
    def worker(self) -> Worker:
        rows, stage = self.fitting[0], self.briefing.stage

        def hold(purpose: str, share: Share) -> None:
            self.hold(stage + purpose, share)

        return Worker(self.name, self.briefing, self.encode(rows), hold, owners_of(rows))

    @cached_property
    def grower(self) -> Grower:
        secret = self.noise_secret if self.job.is_guarded else None
        return Grower(self.briefing, self.fitting[0], self.worker, self.store, secret)

    def scored_before(self) -> MutableMapping[str, bytes] | None:
        """Where it remembers whom its guarded jobs have scored."""
        return None

    @cached_property
    def scored(self) -> Scored:
        return self.scorable(self.usable(self.rows.held))

    def scorable(self, held: RawData) -> Scored:
        if not counts_people(self.job) or (memory := self.scored_before()) is None:
            return Scored(held)
        run = hashlib.sha256(self.greeting["run"].encode()).hexdigest()[:32]
        return scored(held, memory, run, self.noise_secret.seed("scored"))

    @property
    def held_rows(self) -> RawData:
        return self.scored.rows

    @cached_property
    def held(self) -> Samples:
        return self.encode(self.held_rows)
