"""One site: its data, its policy, and its answer to every request.

All that must outlive a message is in `store`, so a site that restarts, or that gets a new process for each
message, has lost nothing.
"""

from __future__ import annotations

import io
import json
import logging
from collections.abc import Callable, MutableMapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from unskew.census import stages as census
from unskew.client.policy import Policy
from unskew.client.training import refit
from unskew.client.training.briefing import Briefing
from unskew.client.training.rows import Rows
from unskew.client.training.worker import Unbriefed, Worker
from unskew.data.holdout import hold_back
from unskew.data.raw import RawData
from unskew.data.samples import Samples
from unskew.data.schema import Schema
from unskew.errors import BadMessage, InputError
from unskew.job import Job
from unskew.job.job import job_hash
from unskew.kits.kit import Kit
from unskew.privacy.party import Party
from unskew.privacy.survey import Survey, Tally
from unskew.protos.payload import Payload
from unskew.strategies.refit import class_weights
from unskew.strategies.rounds.exchange import Kind
from unskew.tasks.scores import scores, tally

log = logging.getLogger(__name__)

_TRAINING = {
    Kind.EPOCHS: Worker.epochs,
    Kind.SEQUENCE: Worker.sequence,
    Kind.RESERVE: Worker.reserve,
    Kind.GRADIENT: Worker.gradient,
    Kind.NORM: Worker.norm,
}


class Site:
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

    def handle(self, kind: Kind, request: Payload) -> Payload:
        if kind in _TRAINING:
            return _TRAINING[kind](self.worker, request)
        answers = {
            Kind.HELLO: self._hello,
            Kind.SUM: self._sum,
            Kind.TOTALS: self._totals,
            Kind.BRIEF: self._brief,
            Kind.PING: lambda _: Payload(),
            Kind.TALLY: self._tally,
            Kind.REFIT: self._refit,
            Kind.FINISH: self.finish,
        }
        return answers[kind](request)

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
            self._shared[wire] = self.policy.admit(wire)
        job: Job = self._shared[wire]
        return job

    @cached_property
    def rows(self) -> Rows:
        return self._load(self.job)

    def _hello(self, request: Payload) -> Payload:
        greeting = {"run": str(request.values["run"]), "job": str(request.values["job"])}
        if "hello" in self.store and self.greeting != greeting:
            raise InputError(
                "This site's folder holds another run, or the server has started the job afresh. Give"
                " `join` another --out.",
                public="its folder holds another run",
            )
        self.greeting = greeting
        job, train = self.job, self.rows.train
        self.store["hello"] = json.dumps(greeting).encode()
        schema = None if "totals" in job.method.needs() else census.schema_without_census(train, job.data)
        return Payload({"schema": schema.to_json(), "size": len(train)} if schema else {})

    @cached_property
    def _party(self) -> Party:
        run, wire = self.greeting["run"], self.greeting["job"]
        return Party(self._kit, run, job_hash(wire), self.store, self.policy.min_sites)

    def _sum(self, request: Payload) -> Payload:
        return Payload(
            blobs={"body": self._party.answer(request.values["step"], request.blobs["body"], self._source)}
        )

    def _source(self, purpose: str) -> Survey | np.ndarray:
        kind, _, stage = purpose.partition("/")
        if kind == "census" and stage in census.STAGES:
            return census.survey(stage, self.surveyed(), self.job.data, self._tallies())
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

    def _tallies(self) -> dict[str, Tally]:
        return {stage: found for stage in census.STAGES if (found := self._party.tally(f"census/{stage}"))}

    def _concluded(self) -> Schema:
        if len(tallies := self._tallies()) < len(census.STAGES):
            raise Unbriefed
        return census.conclude(tallies, self.job.data, blind=self.job.privacy.blind_server)

    def _totals(self, request: Payload) -> Payload:
        schema = self._concluded()
        return Payload({"schema": (schema.blinded() if self.job.privacy.blind_server else schema).to_json()})

    def _brief(self, request: Payload) -> Payload:
        brief = json.dumps(request.values).encode()
        if self.store.get("brief", brief) != brief:
            raise BadMessage("the server has changed its brief")
        self.store["fixed"] = request.blobs["fixed"]
        self.store["brief"] = brief
        for warning in self.briefing.schema.warnings(self.rows.train):
            log.warning("%s", warning)
        return Payload(self.worker.profile())

    @cached_property
    def briefing(self) -> Briefing:
        brief = self._stored("brief")
        if "briefing" not in self._shared:
            schema = self._concluded() if self.job.privacy.blind_server else Schema.from_json(brief["schema"])
            self._shared["briefing"] = Briefing.build(
                self.job, schema, brief["facts"], self.store["fixed"], self.policy
            )
        briefing: Briefing = self._shared["briefing"]
        return briefing

    @cached_property
    def _fitting(self) -> tuple[RawData, RawData]:
        """The rows to train on, and those that judge a refit."""
        share = self.job.data.validation if self.briefing.plan.method.refit else 0.0
        return hold_back(self.rows.train, share, self.job.seed, "refit")

    @cached_property
    def worker(self) -> Worker:
        return Worker(self.name, self.briefing, self.briefing.schema.encode(self._fitting[0]), self._hold)

    @cached_property
    def held(self) -> Samples:
        return self.briefing.schema.encode(self.rows.held)

    def module(self, request: Payload) -> nn.Module:
        return self.briefing.model.write(request.tensors["params"], request.tensors["buffers"])

    def _tally(self, request: Payload) -> Payload:
        n_classes, short = self.briefing.plan.facts.n_classes, bool(request.values["short"])
        vector = tally(self.module(request), self.held, n_classes)
        if short:
            found = scores(vector, self.briefing.schema.classes)
            vector = np.array(
                [round((found["accuracy"] or 0) * found["rows"]), found["rows"]], dtype=np.int64
            )
        self._hold(f"{'hits' if short else 'scores'}/{request.values['mark']}", vector)
        return Payload()

    def _refit(self, request: Payload) -> Payload:
        if not self.briefing.plan.method.refit:
            raise BadMessage("the server asked for a refit, which is no part of the job")
        weights = class_weights(torch.tensor(self.briefing.plan.facts.counts, dtype=torch.float64))
        if (heads := request.tensors.get("heads")) is None:
            self._hold(
                "refit/moments", refit.moments(self.module(request), self.worker.samples, weights).numpy()
            )
        else:
            rows = self.briefing.schema.encode(self._fitting[1])
            self._hold("refit/trials", refit.trials(self.module(request), rows, weights, heads).numpy())
        return Payload()

    def own_scores(self, module: nn.Module) -> dict[str, Any]:
        classes = self.briefing.schema.classes
        return scores(tally(module, self.held, len(classes)), classes)

    def finish(self, request: Payload) -> Payload:
        if not (self.policy.share_score and len(self.rows.held)):
            return Payload()
        return Payload({"accuracy": round(self.own_scores(self.module(request))["accuracy"], 3)})
