"""A standing site within one run: that of `unskew join`, held to what was agreed, or one that scores."""

from __future__ import annotations

import json
import logging
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unskew.base.folders import FORMAT, RESULT, read_json, write_json
from unskew.client.join import JoinedSite, Watch
from unskew.client.policy import Policy
from unskew.client.private import discreetly
from unskew.client.standing.review import HeldUp, Review
from unskew.client.standing.rosters import Roster
from unskew.data.read import read_data
from unskew.errors import BadMessage, InputError
from unskew.job import Job
from unskew.job.job import offer_hash
from unskew.kits.kit import Kit
from unskew.protos import requests
from unskew.protos.parcels import MODEL
from unskew.protos.payload import Body
from unskew.protos.requests import Kind
from unskew.protos.standing_pb2 import Offer
from unskew.protos.transport_pb2 import Welcome
from unskew.secagg.survey import Survey
from unskew.tasks.measures import KEYS
from unskew.tasks.own import metric_scores
from unskew.trained import parcel
from unskew.trained.card import read_card
from unskew.trained.inputs import reading_keys
from unskew.trained.model import copy_code, load

log = logging.getLogger(__name__)

_STEP = re.compile(r"(step|update)/\d+$")  # the purpose of a round of training's sum


class StandingSite(JoinedSite):
    stays = True

    def __init__(
        self, kit: Kit, data: str, out: Path, policy: Policy, watch: Watch, offer: Offer, review: Review
    ) -> None:
        super().__init__(kit, data, out, replace(policy, asks=True), watch)
        self._offer, self._review, self._agreed = offer, review, policy
        self._cleared: tuple[Roster, bool] | None = None
        review.begin(offer.key)
        self._finished = (out / RESULT).exists()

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
            super().look_ahead(welcome)
        except InputError as error:
            if self.policy.admit(self._offer.job).guarantee:
                discreetly(error)
            raise
        self._early = None

    def on_roster(self, roster: Roster) -> None:
        is_step = bool(_STEP.search(self.party.purpose))
        if (roster, is_step) != self._cleared:
            self._review.clear(self._offer, self._agreed, roster, is_step=is_step)
            self._cleared = roster, is_step

    def answer(self, request: requests.Request[Any]) -> Body:
        self._review.check(self._offer, self._agreed)
        if "hello" not in self.store and self._kit.is_replaced():  # while the job waited for other sites
            raise HeldUp
        if request.kind not in self._expected():
            raise BadMessage("the request is no part of the job that was approved")
        return super().answer(request)

    def _expected(self) -> set[Kind]:
        return {Kind.FINISH, Kind.PING} if self._finished else set(Kind) - {Kind.VALIDATE}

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
    def private(self) -> None:
        """The site has refused any scoring that promises noise."""

    def _expected(self) -> set[Kind]:
        return {Kind.VALIDATE, Kind.SUM, Kind.PING}

    def _source(self, purpose: str) -> Survey | np.ndarray:
        if purpose != requests.Validate.purpose:
            raise BadMessage("that sum is no part of scoring a model")
        return super()._source(purpose)

    def validate(self, request: requests.Validate) -> requests.Validated:
        if parcel.digest(request.files) != self._offer.model:
            raise BadMessage("the model is not the one that was offered")
        greeting = {"run": request.run, "job": self._offer.job}
        kept = json.loads(self.store.setdefault("hello", json.dumps(greeting | {"defaults": {}}).encode()))
        if not greeting.items() <= kept.items():
            raise InputError(f"{self._out} holds another run.", public="its folder holds another run")
        if not (self._out / RESULT).exists():  # a second tally, of changed rows, could be subtracted
            self._score(request.files)
        here = read_json(self._out / RESULT, ["here"])["here"]
        told = {key: float(f"{here[key]:.4g}") for key in KEYS if here.get(key) is not None}
        return requests.Validated(scores=told if self._shares else None)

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
        copy_code(job.model, self.policy.folder, folder)
        model = load(folder, self.policy.allow)
        tally, own = model.tallies(read_data(self._data, reading, allow=[self._data]))
        self._hold(requests.Validate.purpose, np.append(tally, own))
        head = {"format": FORMAT, "site": self.name, "task": card.schema.task, "classes": card.schema.classes}
        write_json(
            self._out / RESULT,
            head
            | {
                "model": self._offer.model,
                "here": model.task.scores(tally) | metric_scores(named.metrics, own),
            },
        )
