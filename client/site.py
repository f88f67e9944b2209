"""One site: its data, its policy, and its answer to every request.

All that must outlive a message is in `store`, so a site that restarts, or that gets a new process for each
message, has lost nothing.
"""

from __future__ import annotations

import io
import json
import logging
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from unskew.census import stages as census
from unskew.client import study
from unskew.client.policy import Policy
from unskew.client.private import PrivateAnswers, discreetly
from unskew.client.training import refit
from unskew.client.training.briefing import Briefing
from unskew.client.training.grower import Grower
from unskew.client.training.plans import LATE, check_terms, plan_for
from unskew.client.training.rows import Rows
from unskew.client.training.worker import Unbriefed, Worker
from unskew.data.holdout import hold_back
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Schema
from unskew.data.spec import SCALE_KEYS
from unskew.data.tables.review import review
from unskew.dp import census as private_census
from unskew.dp.door import receipt_in
from unskew.dp.units import fitted
from unskew.errors import BadMessage, InputError, RunError, Stopped, UnskewError
from unskew.job import Job
from unskew.job.job import job_hash
from unskew.job.models import CHOICES, tries_models, why_no_trees, why_no_trials
from unskew.job.tasks import calibration_rows
from unskew.kits.kit import Kit
from unskew.models.device import fault_of
from unskew.protos import requests
from unskew.protos.messages import excuse
from unskew.protos.payload import Body, Payload
from unskew.protos.requests import Kind
from unskew.secagg.party import Party
from unskew.secagg.survey import Survey, Tally
from unskew.strategies.refit import class_weights
from unskew.strategies.rounds.boosting import trivial_outputs
from unskew.tasks import task_of
from unskew.tasks.measures import MEASURES
from unskew.tasks.verdict import validation_split, verdict_sums

log = logging.getLogger(__name__)

_TRAINING = frozenset({Kind.EPOCHS, Kind.SEQUENCE, Kind.RESERVE, Kind.GRADIENT, Kind.STEP, Kind.NORM})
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
    secret: bytes | None = None  # for a private job's noise. A simulation sets it; a real site draws its own
    follows_server = False  # in a simulation that goes on with a run, of which the site has no folder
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

    def handle(self, kind: Kind, payload: Payload) -> Payload:
        try:
            return self.answer(requests.REQUESTS[kind].read(payload)).payload()
        except InputError as error:
            self.mistake = error
            if self.__dict__.get("private"):
                discreetly(error)
            raise
        except RuntimeError as error:
            # After most of CUDA's errors the process can never use the GPU again, and a new one can.
            briefing = self.__dict__.get("briefing")
            if briefing and (problem := fault_of(str(briefing.model.device))):
                message = f"The GPU no longer works ({problem}). Run the same command, or add --device cpu."
                self.mistake = RunError(message, public="its GPU has failed")
                raise self.mistake from error
            raise

    def handle_directly(self, kind: Kind, payload: Payload) -> Payload:
        """For a simulation, without Flower's Message around it. What would be an Error is a BadMessage."""
        try:
            return self.handle(kind, payload)
        except Stopped:
            raise
        except Exception as error:
            cause = refusal(error) if isinstance(error, BadMessage) else error
            raise BadMessage(excuse(cause, self.name, kind)) from None

    def answer(self, request: requests.Request[Any]) -> Body:
        """By the method, of the site or of its worker, that is named like the request's kind."""
        if isinstance(request, requests.Hello):
            self._greeted(request)
        if (request.kind is not Kind.PING or "hello" in self.store) and self.private:
            return self.private.answer(request)
        name = request.kind.name.lower()
        reply: Body = getattr(self.worker if request.kind in _TRAINING else self, name)(request)
        return reply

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
        rows = self._load(self.job)
        self.policy.check_data(self.job, rows.train)
        return self.private.split(rows) if self.private else rows

    @cached_property
    def private(self) -> PrivateAnswers | None:
        return PrivateAnswers(self, self.job.guarantee) if self.job.guarantee else None

    def usable(self, raw: RawData) -> RawData:
        return fitted(raw, self.briefing.schema) if self.private else raw

    def _greeted(self, request: requests.Hello) -> None:
        greeting = request.payload().values
        if (sites := greeting.pop("sites", None)) is not None:
            self.policy.check_sites(sites)
        if "hello" in self.store and self.greeting != greeting:
            raise InputError(
                "This site's folder holds another run, or the server has started the job afresh. Give"
                " `join` another --out.",
                public="its folder holds another run",
            )
        is_known = "hello" in self.store or self.follows_server
        if not (is_known or request.defaults.keys() <= {f"data.{key}" for key in SCALE_KEYS}):
            raise InputError(LATE, public="its folder does not show this run")
        if self.__dict__.setdefault("greeting", greeting) != greeting and "job" in self.__dict__:
            raise BadMessage("the server has changed its job")
        self.greeting = greeting
        self.policy.check_budget(self.job, receipt_in(self.store))
        if sites is not None and self.job.guarantee:
            self.policy.check_census(self.job, sites)

    def hello(self, request: requests.Hello) -> requests.Description:
        job, train = self.job, self.rows.train
        self.store["hello"] = json.dumps(self.greeting).encode()
        schema = None if "totals" in job.method.needs() else census.schema_without_census(train, job.data)
        return (
            requests.Description(schema=schema.to_json(), size=len(train))
            if schema
            else requests.Description()
        )

    @cached_property
    def party(self) -> Party:
        run, wire = self.greeting["run"], self.greeting["job"]
        tag = self.private.door.secret.branch("tag").key if self.private else b""
        return Party(self._kit, run, job_hash(wire), self.store, self.policy.min_sites, tag, self.on_roster)

    def on_roster(self, roster: tuple[str, ...]) -> None:
        """Called before this site's part of each private sum, and may raise."""

    def validate(self, request: requests.Validate) -> requests.Validated:
        raise BadMessage("only a standing site scores a finished model")

    def sum(self, request: requests.SumStep) -> requests.SumPart:
        return requests.SumPart(body=self.party.answer(request.step, request.body, self._source))

    def _source(self, purpose: str) -> Survey | np.ndarray:
        kind, _, stage = purpose.partition("/")
        if kind == "census" and stage in census.STAGES:
            return census.survey(stage, self.surveyed(), self.job.data, self.tallies())
        label, _, vector = self.store.get("held", b"").partition(b"\n")
        if label.decode() != purpose:
            raise Unbriefed
        held: np.ndarray = np.load(io.BytesIO(vector), allow_pickle=False)
        return held

    def surveyed(self) -> RawData:
        return self.rows.train

    def _hold(self, purpose: str, vector: np.ndarray) -> None:
        np.save(buffer := io.BytesIO(), vector.reshape(-1))
        self.store["held"] = purpose.encode() + b"\n" + buffer.getvalue()

    def tallies(self) -> dict[str, Tally]:
        return {stage: found for stage in census.STAGES if (found := self.party.tally(f"census/{stage}"))}

    def _concluded(self) -> Schema:
        if len(tallies := self.tallies()) < len(census.STAGES):
            raise Unbriefed
        if self._shared.get("tallies") != tallies:  # simulated sites all open the same
            job = self.job
            conclude = (
                partial(private_census.conclude, guarantee=job.guarantee)
                if job.guarantee
                else census.conclude
            )
            schema = conclude(tallies, job.data, blind=job.privacy.blind_server)
            self._shared |= {"tallies": tallies, "schema": schema}
        concluded: Schema = self._shared["schema"]
        return concluded

    def totals(self, request: requests.Totals) -> requests.Description:
        schema = self._concluded()
        return requests.Description(
            schema=(schema.blinded() if self.job.privacy.blind_server else schema).to_json()
        )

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
        # Under noise, rare names are missing by design, and a fault in looking for them would be seen.
        for warning in () if self.private else review(self.briefing.schema, self.rows.train):
            log.warning("%s", warning)
        return requests.Claims(**self.worker.profile())

    def _next_model(self, before: dict[str, Any], request: requests.Brief) -> None:
        """While `auto` tries models, a brief may name another one."""
        same = all(before["facts"].get(key) == request.facts.get(key) for key in _DECIDE_MASKS)
        if not (tries_models(self.job) and same) or not _same_schema(before["schema"], request.schema_):
            raise BadMessage("the server has changed its brief")
        for cache in ("briefing", "_fitting", "worker", "grower"):
            self.__dict__.pop(cache, None)

    @cached_property
    def briefing(self) -> Briefing:
        brief = self._stored("brief")
        model, trial = brief.get("model"), bool(brief.get("trial"))
        if (key := f"briefing {model} {trial}") not in self._shared:
            job = self.job.with_model(model, trial=trial) if model else self.job
            schema = self._concluded() if self.job.privacy.blind_server else Schema.from_json(brief["schema"])
            plan = plan_for(job, brief, self.store, self._terms_told, follows_server=self.follows_server)
            built = Briefing.build(job, schema, plan, self.store, self.policy)
            self._shared[key] = replace(built, trial=trial)
        briefing: Briefing = self._shared[key]
        return briefing

    @cached_property
    def _fitting(self) -> tuple[RawData, RawData]:
        """The rows to train on, and those that judge a refit or a trial."""
        if self.briefing.trial:
            return validation_split(self.rows.train, self.job.data.validation, self.job.seed)
        share = self.job.data.validation if self.briefing.plan.validates and not self.private else 0.0
        return hold_back(self.usable(self.rows.train), share, self.job.seed, "refit")

    def encode(self, rows: RawData) -> Samples:
        return self.briefing.model.encode(self.briefing.schema, rows, self._features)

    @cached_property
    def worker(self) -> Worker:
        stage = requests.stage_of(self.briefing.job.model.name, trial=self.briefing.trial)
        return Worker(
            self.name,
            self.briefing,
            self.encode(self._fitting[0]),
            lambda purpose, vector: self._hold(stage + purpose, vector),
            lambda purpose, roster, asked: self.party.step_masks(stage + purpose, roster, asked),
        )

    @cached_property
    def grower(self) -> Grower:
        return Grower(self.briefing, self._fitting[0], self.worker, self.store, self.party.step_masks)

    def survey(self, request: requests.Survey) -> requests.Trained:
        return self.grower.survey(request)

    def grow(self, request: requests.Grow) -> requests.Trained:
        return self.grower.grow(request)

    @cached_property
    def held(self) -> Samples:
        return self.encode(self.usable(self.rows.held))

    def module(
        self, request: requests.Tally | requests.Refit | requests.Judge | requests.Finish
    ) -> nn.Module:
        return self.briefing.model.write(request.params, request.buffers)

    def tally(self, request: requests.Tally) -> requests.Held:
        if request.study:
            self._hold(f"{request.study}/final", self._studied(request))
            return requests.Held(study=True)
        task = self.briefing.task
        vector, own = task.tallies(self.module(request), self.held)
        purpose = f"{'hits' if request.short else 'scores'}/{request.mark}"
        self._hold(
            purpose,
            task.short_tally(vector) if request.short else np.append(vector[: task.routine_length], own),
        )
        return requests.Held()

    def _studied(self, request: requests.Tally) -> np.ndarray:
        briefing, job, plan = self.briefing, self.job, self.briefing.plan
        schema, module = study.calibrated(briefing, request.calibration), self.module(request)
        if not schema.target.has_width:
            raise BadMessage("the server asked for sums that are no part of a custom task")
        if request.study == "report":
            return study.report_sums(briefing, schema, self.rows.held, self.held)
        match calibration_rows(job.data, plan.method, validates=plan.validates, holds_back=job.holds_back):
            case "validation":
                rows, share = self.encode(self._fitting[1]), job.data.validation
            case "held-back":
                rows, share = self.held, study.held_share(briefing)
            case "training":
                rows, share = self.worker.samples, 1.0
            case None:
                raise BadMessage("the server asked for a calibration, which is no part of the job")
        return study.calibration_sums(briefing, schema, module, rows, share)

    def judge(self, request: requests.Judge) -> Body:
        if not tries_models(self.job):
            raise BadMessage("the server asked for a trial, which is no part of the job")
        rows, briefing = self.rows.train, self.briefing
        validation = validation_split(rows, self.job.data.validation, self.job.seed)[1]
        loss, start = self.worker.loss_for(None), trivial_outputs(briefing.plan, briefing.schema)
        sums = verdict_sums(self.module(request), loss, start, briefing.schema, rows, validation)
        self._hold(f"verdict/{briefing.job.model.name}", sums)
        return Body()

    def refit(self, request: requests.Refit) -> Body:
        if not self.briefing.plan.method.refit:
            raise BadMessage("the server asked for a refit, which is no part of the job")
        weights = class_weights(torch.tensor(self.briefing.plan.facts.counts, dtype=torch.float64))
        if (heads := request.heads) is None:
            self._hold(
                "refit/moments", refit.moments(self.module(request), self.worker.samples, weights).numpy()
            )
        else:
            rows = self.encode(self._fitting[1])
            self._hold("refit/trials", refit.trials(self.module(request), rows, weights, heads).numpy())
        return Body()

    def final_schema(self, request: requests.Finish) -> Schema:
        found = study.read_study(request.study)
        return study.calibrated(self.briefing, found.calibration if found else None)

    def finish(self, request: requests.Finish) -> requests.Receipt:
        self.party.erase_run_key()
        self.store.pop("model", None)
        if not (self.policy.share_score and len(self.rows.held)) or self.private:
            return requests.Receipt()
        schema = self.final_schema(request)
        main = MEASURES[schema.task][0]
        score = task_of(schema, self.briefing.task.own).score(self.module(request), self.held)[main.key]
        return requests.Receipt(score=None if score is None else main.rounded(score))
