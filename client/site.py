"""A site as the server meets it: its door, and its answer to each request that is no query."""

from __future__ import annotations

import json
import logging
import math
from functools import cached_property
from typing import Any

from torch import nn

from unskew.analyses.run import Holdings
from unskew.analyses.validation.scheme import MOST_FOLDS
from unskew.base.text import printable
from unskew.census import stages
from unskew.client.door import Door
from unskew.client.site_data import SiteData
from unskew.client.training.briefing import TRIALS, key_for, keys_for
from unskew.client.training.plans import LATE, check_terms
from unskew.data.raw import RawData
from unskew.data.schema import Schema
from unskew.data.spec import SCALE_KEYS
from unskew.errors import BadMessage, InputError, RunError, Stopped, UnskewError, touching_rows
from unskew.job.models import CHOICES, tries_models, why_no_trees, why_no_trials
from unskew.models.device import fault_of
from unskew.protos import bundle, requests
from unskew.protos.messages import excuse
from unskew.protos.payload import Body, Payload
from unskew.protos.requests import Kind
from unskew.queries import QUERIES, study
from unskew.queries.census import stages_of
from unskew.queries.validation import PREDICTIONS
from unskew.sums.share import Answer, SurveyShares
from unskew.tasks import task_of
from unskew.tasks.measures import MEASURES
from unskew.trained import level

log = logging.getLogger(__name__)

KNOWN = requests.REQUESTS | QUERIES  # all that a site can be asked, by kind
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


class Site(SiteData):
    mistake: UnskewError | None = None  # what ends it, of which the server has heard only the public part
    compares = True  # its data with the others'; not where a simulation has dealt or spoilt it by chance

    @cached_property
    def _door(self) -> Door:
        return Door(self)

    def handle(self, kind: str, payload: Payload) -> Payload:
        if (trial := payload.values.get(bundle.TRIAL)) not in TRIALS:
            raise BadMessage("the request is about a model that is never tried")
        self.turn_to(trial)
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
        for name in job.validation.columns if job.validation else ():  # now, and not after all the training
            train.take([]).column(name)
        self.store["hello"] = json.dumps(self.greeting).encode()
        schema = None if "totals" in job.method.needs() else stages.schema_without_census(train, job.data)
        return (
            requests.Description(schema=schema.to_json(), size=len(train))
            if schema
            else requests.Description()
        )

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
        if request.trial and request.model not in TRIALS[1:]:
            raise BadMessage("the server has asked for a trial of what is no network")
        if request.model == "trees" and (why := why_no_trials(self.job) or why_no_trees(self.job)):
            raise BadMessage(f"the server asked for trees, which are no part of the job, since {why}")
        if request.without:
            self._check_left_out(request.without, request.facts.get("sites"))
        self.turn_to(request.model if request.trial else None)
        key = key_for("brief", self.trial)
        before = next((self._stored(own) for own in (key, *keys_for("brief")) if own in self.store), brief)
        if not _says_the_same(before, brief) or request.trial:
            self._next_model(before, request)
        self.store["fixed"] = request.fixed
        self.store[key] = json.dumps(brief).encode()
        check_terms(self.briefing.plan, request.terms)
        with touching_rows():
            for warning in self.census.warnings(self.briefing.schema, self.rows.train):
                log.warning("%s", warning)
        return requests.Claims(**self.worker.profile())

    def _check_left_out(self, absent: list[str], sites: Any) -> None:
        if not (self.job.leaves_sites_out and isinstance(sites, int) and sites >= 3):
            raise BadMessage("the server has left a site out, which is no part of the job")
        if len(absent) > math.ceil(sites / MOST_FOLDS):
            raise BadMessage("the server has left more sites out than the job does")
        self.policy.check_sites(sites - len(absent))

    def _next_model(self, before: dict[str, Any], request: requests.Brief) -> None:
        """While `auto` tries models, a brief may name another one; for a new site, other sites."""
        same = all(before["facts"].get(key) == request.facts.get(key) for key in _DECIDE_MASKS)
        may_change = tries_models(self.job) or self.job.leaves_sites_out
        if not (may_change and same) or not _same_schema(before["schema"], request.schema_):
            raise BadMessage("the server has changed its brief")
        self._let_go_of_model()
        if not request.trial and request.model != "trees":  # the trials are over
            self._set_aside.clear()

    def module(self, request: requests.Finish) -> nn.Module:
        return self.briefing.model.write(request.params, request.buffers)

    def final_schema(self, request: requests.Finish) -> Schema:
        found = study.read_study(request.study)
        return study.calibrated(self.briefing, found.calibration if found else None)

    def forget(self) -> None:
        """What only a run in progress needs."""
        self.party.erase_run_key()
        for key in (*keys_for("model"), PREDICTIONS):
            self.store.pop(key, None)

    def finish(self, request: requests.Finish) -> requests.Receipt:
        self.forget()
        schema = self.final_schema(request)
        if (scores := self.own_scores(schema, request)) is None:
            return requests.Receipt()
        score = scores[(main := MEASURES[schema.task][0]).key]
        receipt = requests.Receipt(score=None if score is None else main.rounded(score))
        if self.compares and (off := self.off_level(schema, request)):
            return receipt.model_copy(update={"off_level": "low" if off.predicted < off.observed else "high"})
        return receipt

    def off_level(self, schema: Schema, request: requests.Finish) -> level.OffLevel | None:
        return level.off_level(schema, self.module(request), self.held, self.briefing.plan.facts.sites)

    def own_scores(self, schema: Schema, request: requests.Finish) -> dict[str, Any] | None:
        """Of the final model on the held-back rows, if there are any."""
        try:
            task = task_of(schema, self.briefing.task.own)
            return task.score(self.module(request), self.held) if len(self.rows.held) else None
        except (ArithmeticError, ValueError, RuntimeError):
            # A crafted model may fail on just one row, and the server would see that the site has not ended.
            log.exception("The final model could not be scored.")
            return None
