"""One site: its data, its guards, and its answer to each request that is no query.

All that must outlive a message is in `store`, so a site that restarts, or that gets a new process for each
message, has lost nothing.
"""

from __future__ import annotations

import json
import logging
import secrets
from collections.abc import Callable, MutableMapping, Sequence
from functools import cached_property
from typing import Any

from torch import nn

from unskew.analyses.run import Holdings
from unskew.analyses.study import CohortRows, Seat, StudyContext
from unskew.base.text import printable
from unskew.census import stages
from unskew.client.door import Door
from unskew.client.guards.analysis import NoDifferences
from unskew.client.guards.branches import PopulousBranches
from unskew.client.guards.consent import Explained, WithinPolicy
from unskew.client.guards.differential import Charged, DifferentialPrivacy
from unskew.client.guards.guard import Guard
from unskew.client.guards.noise import NoiseGuard
from unskew.client.guards.people import FivePeople
from unskew.client.guards.tree_noise import TreeNoise
from unskew.client.policy import Policy
from unskew.client.training.briefing import Briefing
from unskew.client.training.grower import Grower
from unskew.client.training.plans import LATE, check_terms, plan_for
from unskew.client.training.rows import Rows
from unskew.client.training.worker import Worker
from unskew.data.holdout import hold_back
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Schema
from unskew.data.spec import SCALE_KEYS
from unskew.data.tables.table import Table
from unskew.dp.releases import Releases
from unskew.dp.units import owners_of
from unskew.errors import BadMessage, InputError, RunError, Stopped, Unbriefed, UnskewError, touching_rows
from unskew.job import Job
from unskew.job.job import job_hash
from unskew.job.models import CHOICES, tries_models, why_no_trees, why_no_trials
from unskew.job.prospect import Prospect
from unskew.kits.kit import Kit
from unskew.models.device import fault_of
from unskew.protos import requests
from unskew.protos.messages import excuse
from unskew.protos.payload import Body, Payload
from unskew.protos.requests import Kind
from unskew.queries import QUERIES, study
from unskew.queries.branches import counts_branches
from unskew.queries.census import ExactCensus, GuardedCensus, NoisyCensus, stages_of
from unskew.secagg.party import Party
from unskew.secagg.secret import Secret
from unskew.secagg.survey import Tally
from unskew.sums.query import Context
from unskew.sums.share import Answer, Share, SurveyShares
from unskew.tasks import task_of
from unskew.tasks.measures import MEASURES
from unskew.tasks.verdict import validation_split

log = logging.getLogger(__name__)

KNOWN = requests.REQUESTS | QUERIES  # all that a site can be asked, by kind
SECRET = "secret"
_TRAINING = frozenset({Kind.EPOCHS, Kind.SEQUENCE, Kind.RESERVE, Kind.GRADIENT})
_DECIDE_MASKS = ("sites", "small_quorum")  # facts; with others, a later model could be trained in clear


def refusal(error: BadMessage) -> RunError:
    return RunError(f"Refused a request: {error}.", public=str(error))


def _same_schema(one: str, other: str) -> bool:
    return one == other or Schema.from_json(one) == Schema.from_json(other)


def _says_the_same(before: dict[str, Any], brief: dict[str, Any]) -> bool:
    """By meaning, since an upgrade may add a fact or spell the schema otherwise."""
    respelt = before | {"facts": brief["facts"] | before["facts"], "schema": brief["schema"]}
    return respelt == brief and _same_schema(before["schema"], brief["schema"])


class Site:
    mistake: UnskewError | None = None  # what ends it, of which the server has heard only the public part
    secret: bytes | None = None  # for its noise. A simulation sets it; a real site draws its own
    follows_server = False  # in a simulation that goes on with a run, of which the site has no folder
    compares = True  # its data with the others'; not where a simulation has dealt or spoilt it by chance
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
        self._door = Door(self)

    def handle(self, kind: str, payload: Payload) -> Payload:
        try:
            return self.answer(KNOWN[kind].from_payload(payload)).payload()
        except InputError as error:
            self.mistake = error
            for guard in self.__dict__.get("_job_guards", ()):
                guard.fault(error)
            raise
        except RuntimeError as error:
            # After most of CUDA's errors the process can never use the GPU again, and a new one can.
            briefing = self.__dict__.get("briefing")
            if briefing and (problem := fault_of(str(briefing.model.device))):
                message = f"The GPU no longer works ({problem}). Run the same command, or add --device cpu."
                self.mistake = RunError(message, public="its GPU has failed")
                raise self.mistake from error
            raise

    def handle_directly(self, kind: str, payload: Payload) -> Payload:
        """For a simulation, without Flower's Message around it. What would be an Error is a BadMessage."""
        try:
            return self.handle(kind, payload)
        except Stopped:
            raise
        except Exception as error:
            cause = refusal(error) if isinstance(error, BadMessage) else error
            raise BadMessage(excuse(cause, self.name, kind)) from None

    def answer(self, request: requests.Request[Any]) -> Body:
        if isinstance(request, requests.Hello):
            self._greeted(request)
        return self._door.answer(request)

    @property
    def guards(self) -> Sequence[Guard]:
        """All that leaves passes these, in this order. Before it has a job, a site can only be pinged."""
        return self._job_guards if "greeting" in self.__dict__ or "hello" in self.store else ()

    @cached_property
    def _job_guards(self) -> Sequence[Guard]:
        guards: list[Guard] = [
            WithinPolicy(self.policy, self.job),
            Explained(self._prospect),
            NoDifferences(self),
        ]
        if self.job.guarantee:
            return [*guards, DifferentialPrivacy(self), Charged(self.policy, self.job, self.store)]
        if counts_branches(self.job):
            guards.append(PopulousBranches(self))
        return (
            [*guards, FivePeople(self), NoiseGuard(self), TreeNoise(self)] if self.job.is_guarded else guards
        )

    @cached_property
    def noise_secret(self) -> Secret:
        """The guard's. It stays in the site's folder, so that a run resumes to the same weights."""
        if SECRET not in self.store:
            self.store[SECRET] = self.secret or secrets.token_bytes(32)
        return Secret(self.store[SECRET])

    def respond(self, request: requests.Request[Any]) -> Answer:
        """By the method, of the site or of its worker, that is named like the request's kind."""
        owner = self.worker if request.kind in _TRAINING else self
        answer: Answer = getattr(owner, request.kind.partition(".")[2])(request)
        return answer

    def ping(self, request: requests.Ping) -> Body:
        if request.other_secrets:
            raise InputError(
                "This kit's secrets differ from those of the other sites, so it can't take part in their"
                " private sums. Either it or theirs dates from before `unskew provision --rotate`: ask"
                " whoever provisioned it for the current kit.",
                public="its kit has other secrets",
            )
        return Body()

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
            self._shared[wire] = self.policy.admit(wire).with_defaults(self.greeting["defaults"])
        job: Job = self._shared[wire]
        return job

    @cached_property
    def rows(self) -> Rows:
        with touching_rows():
            rows = self._load(self.job)
            self.policy.check_data(self.job, rows.train)
            return Rows(*self.census.split(rows.train, rows.held))

    @cached_property
    def releases(self) -> Releases:
        assert self.job.guarantee is not None
        return Releases(self.job.guarantee, self.store, self.secret)

    @cached_property
    def census(self) -> ExactCensus:
        if GuardedCensus.is_for(self.job):
            return GuardedCensus(self.job, self.noise_secret, self.shared_secret, lambda: self.rows.held)
        return NoisyCensus(self.job, self.releases) if self.job.guarantee else ExactCensus(self.job)

    def usable(self, raw: RawData) -> RawData:
        return self.census.usable(raw, self.context.schema)

    @property
    def context(self) -> Context:
        return self.briefing if self._is_briefed else Context(self.job, self._concluded())

    @property
    def _is_briefed(self) -> bool:
        return "briefing" in self.__dict__ or "brief" in self.store

    def _prospect(self) -> Prospect:
        return self._settled if self._is_briefed else Prospect(self.job)

    @cached_property
    def _settled(self) -> Prospect:
        return Prospect(self.job, self.briefing.plan)

    def _greeted(self, request: requests.Hello) -> None:
        greeting = request.payload().values
        greeting.pop("sites", None)
        if "hello" in self.store and self.greeting != greeting:
            raise InputError(
                "This site's folder holds another run, or the server has started the job afresh. Give"
                " `join` another --out.",
                public="its folder holds another run",
            )
        is_known = "hello" in self.store or self.follows_server
        if not (
            is_known or request.defaults.keys() <= {"model.norm", *(f"data.{key}" for key in SCALE_KEYS)}
        ):
            raise InputError(LATE, public="its folder does not show this run")
        if self.__dict__.setdefault("greeting", greeting) != greeting and "job" in self.__dict__:
            raise BadMessage("the server has changed its job")
        self.greeting = greeting

    def hello(self, request: requests.Hello) -> requests.Description:
        job, train = self.job, self.rows.train
        self.store["hello"] = json.dumps(self.greeting).encode()
        schema = None if "totals" in job.method.needs() else stages.schema_without_census(train, job.data)
        return (
            requests.Description(schema=schema.to_json(), size=len(train))
            if schema
            else requests.Description()
        )

    @cached_property
    def party(self) -> Party:
        run, wire = self.greeting["run"], self.greeting["job"]
        tag, check = self.census.noise_tag, self._door.check_roster
        return Party(self._kit, run, job_hash(wire), self.store, self.policy.min_sites, tag, check)

    @cached_property
    def shared_secret(self) -> Secret:
        """Of this run. All sites have it, and the server does not."""
        return Secret(self._kit.group_secret).branch(f"run {self.greeting['run']}")

    def cleared(self, request: requests.Cleared) -> Body:
        return Body()

    def validate(self, request: requests.Validate) -> requests.Validated:
        raise BadMessage("only a standing site scores a finished model")

    def survey(self, purpose: str) -> SurveyShares:
        kind, _, stage = purpose.partition("/")
        if kind != "census" or stage not in stages_of(self.job):
            raise BadMessage("this purpose is not an encrypted sum")
        return self.census.survey(stage, self.surveyed(), self.tallies())

    def surveyed(self) -> RawData:
        return self.rows.train

    def hold(self, purpose: str, share: Share) -> None:
        """Keep a share for the query that follows. It passes the guards then."""
        self.store["held"] = purpose.encode() + b"\n" + share.saved()

    def held_for(self, purpose: str) -> Share:
        label, _, saved = self.store.get("held", b"").partition(b"\n")
        if label.decode() != self.context.stage + purpose:
            raise Unbriefed
        return Share.loaded(saved)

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

    def totals(self, request: requests.Totals) -> requests.Description:
        schema, is_blind = self._concluded(), self.job.privacy.blind_server
        remarks = self.census.remarks(self.surveyed(), self.tallies(), compares=self.compares)
        for doubt in remarks.doubts:
            log.error("%s: %s.", printable(self.rows.train.name), doubt.own)
        return requests.Description(
            schema=(schema.blinded() if is_blind else schema).to_json(),
            left_out=remarks.has_left_out or None,
            doubt=next((doubt.blind if is_blind else doubt.public for doubt in remarks.doubts), None),
            holdings=self.holdings(requests.AskHoldings()).text
            if self.job.analysis and not remarks.doubts
            else None,
        )

    @cached_property
    def cohort(self) -> CohortRows:
        """This site's rows as an analysis reads them. The secret of its noise outlives the job."""
        study, kit, table = StudyContext.of(self.context), self._kit, self.usable(self.rows.train)
        if not isinstance(table, Table):
            raise InputError(
                f"An analysis needs a table, and {table.name} is none.", public="it has no table"
            )
        roster = tuple(sorted(self.tallies()[stages_of(self.job)[-1]].roster))
        common, own = (
            Secret(key).branch("analyses") for key in (kit.group_secret, self.secret or kit.key_pem)
        )
        return CohortRows.of(
            study, Seat(self.name, self.greeting["run"], roster, common, own, self.released()), table
        )

    def released(self) -> MutableMapping[str, bytes] | None:
        """Where it remembers whom its analyses covered."""
        return None

    def holdings(self, request: requests.AskHoldings) -> requests.HoldingsReply:
        with touching_rows():
            return requests.HoldingsReply(text=Holdings.of(self.cohort).model_dump_json())

    def conclude(self, request: requests.Conclude) -> Body:
        self.party.erase_run_key()
        return Body()

    def brief(self, request: requests.Brief) -> requests.Claims:
        brief = request.payload().values
        self._terms_told = brief.pop("terms", None)
        if request.model not in (CHOICES if self.job.model.name == "auto" else (None,)):
            raise BadMessage("the server's model is not the job's")
        if request.model == "trees" and (why := why_no_trials(self.job) or why_no_trees(self.job)):
            raise BadMessage(f"the server asked for trees, which are no part of the job, since {why}")
        before = self._stored("brief") if "brief" in self.store else brief
        if not _says_the_same(before, brief) or request.trial:
            self._next_model(before, request)
        self.store["fixed"] = request.fixed
        self.store["brief"] = json.dumps(brief).encode()
        check_terms(self.briefing.plan, request.terms)
        with touching_rows():
            for warning in self.census.warnings(self.briefing.schema, self.rows.train):
                log.warning("%s", warning)
        return requests.Claims(**self.worker.profile())

    def _next_model(self, before: dict[str, Any], request: requests.Brief) -> None:
        """While `auto` tries models, a brief may name another one."""
        same = all(before["facts"].get(key) == request.facts.get(key) for key in _DECIDE_MASKS)
        if not (tries_models(self.job) and same) or not _same_schema(before["schema"], request.schema_):
            raise BadMessage("the server has changed its brief")
        for cache in ("briefing", "_settled", "fitting", "worker", "grower"):
            self.__dict__.pop(cache, None)

    @cached_property
    def briefing(self) -> Briefing:
        brief = self._stored("brief")
        model, trial = brief.get("model"), bool(brief.get("trial"))
        if (key := f"briefing {model} {trial}") not in self._shared:
            job = self.job.with_model(model, trial=trial) if model else self.job
            schema = self._concluded() if self.job.privacy.blind_server else Schema.from_json(brief["schema"])
            plan = plan_for(job, brief, self.store, self._terms_told, follows_server=self.follows_server)
            self._shared[key] = Briefing.build(job, schema, plan, self.store, self.policy, trial=trial)
        briefing: Briefing = self._shared[key]
        return briefing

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

    @cached_property
    def held_rows(self) -> RawData:
        return self.usable(self.rows.held)

    @cached_property
    def held(self) -> Samples:
        return self.encode(self.held_rows)

    def module(self, request: requests.Finish) -> nn.Module:
        return self.briefing.model.write(request.params, request.buffers)

    def final_schema(self, request: requests.Finish) -> Schema:
        found = study.read_study(request.study)
        return study.calibrated(self.briefing, found.calibration if found else None)

    def finish(self, request: requests.Finish) -> requests.Receipt:
        self.party.erase_run_key()
        self.store.pop("model", None)
        schema = self.final_schema(request)
        if (scores := self.own_scores(schema, request)) is None:
            return requests.Receipt()
        score = scores[(main := MEASURES[schema.task][0]).key]
        return requests.Receipt(score=None if score is None else main.rounded(score))

    def own_scores(self, schema: Schema, request: requests.Finish) -> dict[str, Any] | None:
        """Of the final model on the held-back rows, if there are any."""
        try:
            task = task_of(schema, self.briefing.task.own)
            return task.score(self.module(request), self.held) if len(self.rows.held) else None
        except (ArithmeticError, ValueError, RuntimeError):
            # A crafted model may fail on just one row, and the server would see that the site has not ended.
            log.exception("The final model could not be scored.")
            return None
