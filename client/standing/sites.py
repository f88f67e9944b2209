"""A standing site within one run: that of `unskew join`, held to what was agreed, or one that scores."""

from __future__ import annotations

import json
import logging
import re
from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unskew.analyses.validation.predictions import of_model
from unskew.analyses.validation.scheme import Scheme
from unskew.base.folders import FORMAT, RESULT, read_json, write_json
from unskew.base.store import FolderStore
from unskew.census.guarded.figures import People
from unskew.client.guards.differential import redact
from unskew.client.guards.guard import Guard
from unskew.client.guards.people import TWENTY
from unskew.client.guards.reruns import FewReruns
from unskew.client.guards.rosters import Roster
from unskew.client.join import JoinedSite, Watch
from unskew.client.policy import Policy
from unskew.client.site import KNOWN
from unskew.client.standing.review import HeldUp, Review
from unskew.data.read import read_data
from unskew.errors import BadMessage, InputError, Unbriefed, touching_rows
from unskew.job import Job
from unskew.job.job import offer_hash
from unskew.kits.kit import Kit
from unskew.models.hub.network import encoded
from unskew.protos import requests
from unskew.protos.parcels import MODEL
from unskew.protos.payload import Body
from unskew.protos.requests import Kind
from unskew.protos.standing_pb2 import Offer
from unskew.protos.transport_pb2 import Welcome
from unskew.queries import ModelMeasure, ValidationScores
from unskew.queries.census import ExactCensus
from unskew.queries.scoring import blur_for, covered
from unskew.queries.validation import PREDICTIONS
from unskew.sums.query import Context
from unskew.sums.share import SurveyShares
from unskew.tasks import task_of
from unskew.tasks.covered import cover_of
from unskew.tasks.measures import KEYS
from unskew.tasks.own import metric_scores
from unskew.tasks.study import Study
from unskew.trained import parcel
from unskew.trained.card import STUDY, read_card
from unskew.trained.inputs import reading_keys
from unskew.trained.model import copy_code, load

log = logging.getLogger(__name__)

_STEP = re.compile(r"(step|update)/\d+$")  # the purpose of a round of training's sum


@dataclass
class Approved(Guard):
    """Holds a run to what the operator has agreed to, which may change while it runs."""

    review: Review
    offer: Offer
    policy: Policy
    expected: Callable[[], set[str]]

    def admit(self, request: requests.Request[Any]) -> None:
        self.review.check(self.offer, self.policy)
        if request.kind not in self.expected():
            raise BadMessage("the request is no part of the job that was approved")

    def roster(self, purpose: str, sites: Roster) -> None:
        self.review.clear(self.offer, self.policy, sites, purpose, is_step=bool(_STEP.search(purpose)))


class _Mirrored(ChainMap[str, bytes]):
    def __setitem__(self, key: str, value: bytes) -> None:
        for store in self.maps:
            store[key] = value


class StandingSite(JoinedSite):
    stays = True

    def __init__(
        self, kit: Kit, data: str, out: Path, policy: Policy, watch: Watch, offer: Offer, review: Review
    ) -> None:
        super().__init__(kit, data, out, replace(policy, asks=True), watch)
        self._offer = offer
        self._approved = Approved(review, offer, policy, self._expected)
        review.begin(offer.key)
        self._finished = (out / RESULT).exists()

    def memory(self, name: str) -> MutableMapping[str, bytes]:
        """In its own folder too, which may be all that outlives a container."""
        return _Mirrored(FolderStore(self._out.parent / name), super().memory(name))

    def on_job(self, wire: str) -> str:
        self._check_offered(wire)
        if self.policy.rules.never and "hello" not in self.store and Path(self._data).is_file():
            self._check_columns(self.policy.admit(wire))
        return super().on_job(wire)

    def _check_columns(self, job: Job) -> None:
        """Before the site counts as joined, so that the run's sites are not settled with it among them."""
        try:
            raw = read_data(self._data, job.data, allow=[self._data])
        except InputError:  # the run reads the file again, and knows how much of a fault it may tell
            return
        self.policy.check_data(job, raw)

    def _check_offered(self, wire: str) -> None:
        if wire != self._offer.job:
            problem = "the server's job is not the one that it offered"
            raise InputError(f"Refused, since {problem}.", public=problem)

    def look_ahead(self, welcome: Welcome | None) -> None:
        """Only to find a fault early: a job may wait for days, and is to get the data as it is then."""
        if welcome is None or self._offer.model:
            return
        try:
            with touching_rows():
                super().look_ahead(welcome)
        except InputError as error:
            if self.policy.admit(self._offer.job).guarantee:
                redact(error)
            raise
        self._early = None

    @property
    def guards(self) -> Sequence[Guard]:
        return [self._approved, FewReruns(self, self.memory), *super().guards]

    def answer(self, request: requests.Request[Any]) -> Body:
        if "hello" not in self.store and self._kit.is_replaced():  # while the job waited for other sites
            raise HeldUp
        return super().answer(request)

    def _expected(self) -> set[str]:
        return {Kind.FINISH, Kind.CONCLUDE, Kind.PING} if self._finished else KNOWN.keys() - {Kind.VALIDATE}

    def after_reply(self) -> None:
        """It stays for the goodbye, since a server that is killed before then asks for the receipt again."""
        if self.mistake:
            raise self.mistake


class Validator(StandingSite):
    """Scores a finished model on all its rows. The scores stay in its folder, unless it `shares` them."""

    def __init__(self, *arguments: Any, shares: bool) -> None:
        super().__init__(*arguments)
        self.policy = replace(self.policy, min_sites=max(2, self.policy.min_sites))
        self._shares = shares

    def on_job(self, wire: str) -> str:
        self._check_offered(wire)
        return offer_hash(wire, self._offer.model)

    @cached_property
    def _job_guards(self) -> Sequence[Guard]:
        """The site has refused any scoring that promises noise, and its one sum is no part of training."""
        return ()

    @cached_property
    def census(self) -> ExactCensus:
        return ExactCensus(self.job)

    @property
    def context(self) -> Context:
        if not (self._out / RESULT).exists():
            raise Unbriefed
        return Context(self.job, read_card(self._out / MODEL).schema)

    def _expected(self) -> set[str]:
        return {Kind.VALIDATE, Kind.SUM, Kind.PING, ValidationScores.kind, ModelMeasure.kind}

    def survey(self, purpose: str) -> SurveyShares:
        raise BadMessage("a census is no part of scoring a model")

    def validate(self, request: requests.Validate) -> requests.Validated:
        if parcel.digest(request.files) != self._offer.model:
            raise BadMessage("the model is not the one that was offered")
        greeting = {"run": request.run, "job": self._offer.job}
        kept = json.loads(self.store.setdefault("hello", json.dumps(greeting | {"defaults": {}}).encode()))
        if not greeting.items() <= kept.items():
            raise InputError(f"{self._out} holds another run.", public="its folder holds another run")
        if not (self._out / RESULT).exists():  # a second tally, of changed rows, could be subtracted
            self._score(request.files)
        here = (result := read_json(self._out / RESULT, ["here"]))["here"]
        told = {key: float(f"{here[key]:.4g}") for key in KEYS if here.get(key) is not None}
        is_hidden = result.get("people", here["rows"]) >= TWENTY or not self.job.is_guarded
        return requests.Validated(scores=told if self._shares and is_hidden else None)

    def _score(self, files: bytes) -> None:
        job, folder = self.policy.admit(self._offer.job), self._out / MODEL
        parcel.unpack(files, folder)
        stored, named = (card := read_card(folder)).model, job.model
        if (stored.name, stored.loss, stored.metrics) != (named.name, named.loss, named.metrics):
            raise InputError(
                "The model is not the job's.", public="the model is not the one that the job names"
            )
        reading = reading_keys(job.data.model_copy(update=card.data.scale_keys), card.schema)
        self.policy.check_model(card.schema, reading)
        copy_code(job.code, self.policy.folder, folder)
        model = load(folder, self.policy.allow)
        rows = model.answerable(read_data(self._data, reading, allow=[self._data]))
        self.policy.check_people(job, rows)
        rows = self.scorable(rows).rows
        tally, own = model.tallies(rows)
        self.policy.check_subgroups(job, rows)
        sent, samples = (tally, own), encoded(model.module, model.schema, rows)
        if job.validation:
            scheme = Scheme.of_model(Context(job, model.schema))
            self.store[PREDICTIONS] = of_model(scheme, model.task, model.module, [(rows, samples)])
        if job.is_guarded:
            cover, blur = cover_of(task_of(model.schema, model.own())), blur_for(self, rows, sites=2)
            sent = cover.tallies(model.module, samples, blur)
        self.hold(ValidationScores.name(), covered(self, np.append(*sent), rows))
        people = People.of(rows).total(len(rows))
        head = {"format": FORMAT, "site": self.name, "task": card.schema.task, "classes": card.schema.classes}
        here = model.task.scores(tally) | metric_scores(named.metrics, own)
        study = Study.of_tally(
            model.schema, here | model.task.cutoff() | {"scored_on": "this site's rows"}, tally
        )
        write_json(self._out / STUDY, study.model_dump(mode="json"))
        write_json(self._out / RESULT, head | {"model": self._offer.model, "people": people, "here": here})
