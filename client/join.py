"""One real site, from dialling the server to a model in its folder."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from unskew.analyses.disclosure.overlap import Selection
from unskew.analyses.run import Conclusion
from unskew.base.folders import FORMAT, RESULT, claimed, write_json
from unskew.base.store import FolderStore
from unskew.base.wording import counted
from unskew.client.alone import Tallied, beside_alone
from unskew.client.app import site_app
from unskew.client.guards.audit import Audit, Recorded
from unskew.client.guards.exposure import Agreed, ExposesNobody, read_consent
from unskew.client.guards.guard import Guard
from unskew.client.guards.reruns import FewReruns
from unskew.client.guards.rescoring import SCORED
from unskew.client.guards.rosters import Rosters, home_of
from unskew.client.policy import Policy
from unskew.client.site import Site
from unskew.client.training.briefing import keys_for
from unskew.client.training.devices import assistants
from unskew.client.training.rows import Rows
from unskew.client.training.worker import Worker
from unskew.client.transport.connection import Via, run_site
from unskew.data.raw import RawData
from unskew.data.read import check_source, read_data
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.dp.releases import receipt_in, steps_in
from unskew.errors import BadMessage, InputError, RunError
from unskew.job import Job
from unskew.job.epsilon import protection
from unskew.job.job import job_hash
from unskew.kits.kit import Kit
from unskew.migrations.stores import upgrade_site
from unskew.models.features import KEPT
from unskew.protos import requests
from unskew.protos import transport_pb2 as pb
from unskew.protos.payload import Body
from unskew.protos.requests import Kind
from unskew.queries import disclosures
from unskew.queries.study import read_study
from unskew.reports.analysis.folder import write_conclusion
from unskew.reports.page import leave_report
from unskew.tasks import task_of
from unskew.tasks.measures import KEYS
from unskew.tasks.study import thinned
from unskew.trained.card import STUDY
from unskew.trained.formula import formula_of
from unskew.trained.local import RECALIBRATED, save_local
from unskew.trained.model import save_model
from unskew.trained.result import read_site_result

log = logging.getLogger(__name__)

MARK = "site.json"
RELEASED = "released"  # the folder that remembers whom a site's analyses covered
_MOST_RECALIBRATING = 2000  # training rows, unless they are a table's
Watch = Callable[[dict[str, Any]], None]  # gets `round`, `progress`, and how many sites are `connected`


class _Finished(Exception):
    pass


class _DiskFailed(BaseException):
    """Ends the site without a reply, so that the request is still open when it is restarted."""


class JoinedSite(Site):
    """A site with a folder: it keeps its state there, and in the end the model and its own scores."""

    stays = False

    def __init__(self, kit: Kit, data: str, out: Path, policy: Policy, watch: Watch) -> None:
        super().__init__(
            kit, self._read, FolderStore(out / "state", expendable=keys_for("model", "held")), policy
        )
        upgrade_site(self.store, out / "state")
        self._data, self._out, self._watch = data, out, watch
        self._finished, self._features = False, self.store
        self.final: Tallied | None = None  # the federation's model on the held-back rows
        self._announced: str | None = None  # the job that the operator was shown
        self._digest, self.audit = b"", Audit(out / "audit.jsonl")
        self._early: tuple[DataSpec, RawData] | None = None  # what was read while it waited

    def look_ahead(self, welcome: pb.Welcome | None) -> None:
        """The run may not start for hours, and by then nobody is here to mend a wrong --data."""
        if welcome is None:
            check_source(self._data)
        elif "hello" not in self.store and not self._early:
            spec = self.policy.admit(welcome.job).data
            self._early = spec, (raw := read_data(self._data, spec, allow=[self._data]))
            log.info("%s has %s. Waiting for the run to start.", self._data, counted(len(raw), "row"))

    def _read(self, job: Job) -> Rows:
        early, self._early = self._early, None
        is_read = early and early[0] == job.data
        raw = early[1] if early and is_read else read_data(self._data, job.data, allow=[self._data])
        # The census counted these rows, and a second count would show the others what changed.
        if "digest" in self.store and self.store["digest"] != raw.digest().encode():
            raise InputError(
                f"{self._data} has changed since this run began. Put back the data as it was, or have the"
                " server start a new run.",
                public="its data has changed since the run began",
            )
        self._digest = raw.digest().encode()
        return Rows.of(raw, job)

    @cached_property
    def worker(self) -> Worker:
        worker = super().worker
        worker.state = (self._out / "state").absolute()
        if assistants and (worker.method.loop.bounds_rows or worker.method.loop.steps_at_sites):
            log.warning(
                "Local epochs, and steps under privacy.epsilon, use only the first of this site's devices."
            )
        return worker

    def on_job(self, wire: str) -> str:
        """Before anything is sent: is this a job to take part in, and is all as it was?"""
        job = self.policy.admit(wire, self.greeting["defaults"] if "hello" in self.store else None)
        self.policy.check_budget(job, receipt_in(self.store))
        if "hello" in self.store:
            if self.greeting["job"] != wire:
                raise InputError(f"{self._out} holds another job than the server's. Choose another --out.")
            _ = self.rows
        if self._announced != wire:
            log.info(
                "This site is about to take part in:\n%s",
                disclosures.page(job, standing=self.stays)
                + self.policy.standing(job, receipt_in(self.store)),
            )
            self._announced = wire
        return job_hash(wire)

    @property
    def guards(self) -> Sequence[Guard]:
        return [*super().guards, Recorded(self.audit)]

    def answer(self, request: requests.Request[Any]) -> Body:
        if isinstance(request, requests.Hello) and request.job != self._announced:
            raise BadMessage("the server's job is not the one that it announced")
        try:
            return self._answer(request)
        except OSError as error:
            raise _DiskFailed(error) from None

    def _answer(self, request: requests.Request[Any]) -> Body:
        reply, kind = super().answer(request), request.kind
        if kind in (Kind.SUM, Kind.BRIEF) and self._digest and "digest" not in self.store:
            self.store["digest"] = self._digest
        for warning in self.briefing.plan.warnings if kind == Kind.BRIEF else ():
            log.warning("%s", warning)
        if kind == Kind.BRIEF and (coverage := self.worker.coverage()) is not None and coverage < 0.999:
            log.warning(
                "This site's classes cover %.0f%% of the target, so alignment is partial.", 100 * coverage
            )
        is_shown = not self.trial or "brief" not in self.store  # of several trials, that of trees
        if isinstance(request, requests.InRound) and is_shown:
            self._watch(request.model_dump(include={"round", "progress", "connected"}, exclude_none=True))
        return reply

    def after_reply(self) -> None:
        if self.mistake or self._finished:
            raise self.mistake or _Finished

    def finish(self, request: requests.Finish) -> requests.Receipt:
        schema, job = self.final_schema(request), self.briefing.job
        self.module(request)
        save_model(
            self._out,
            self.briefing.model.whole,
            job.model,
            schema,
            job.data,
            source_folder=self.policy.folder,
        )
        result: dict[str, Any] = {"format": FORMAT, "site": self.name}
        result |= {"task": schema.task, "classes": schema.classes}
        told = {"method", "rounds", *task_of(schema).unscored()}
        if found := read_study(request.study):
            write_json(self._out / STUDY, found.model_dump(mode="json"))
            result |= {key: score for key, score in found.scores.items() if key in (*KEYS, "threshold")}
            result |= {"metrics": found.metrics} if found.metrics else {}
        result |= request.model_dump(include=told) | self._here(schema, request) | self._terms(request)
        if request.warm and job.model.freeze == "none" and not job.model.lora:  # frozen weights came here too
            result["head_start"] = True
        self._recalibrate(schema, request)
        write_json(self._out / RESULT, result)
        self._finished, self._features = True, None
        for key in [key for key in self.store if key.startswith(KEPT)]:
            del self.store[key]
        return super().finish(request)

    def _recalibrate(self, schema: Schema, request: requests.Finish) -> None:
        if schema.task not in RECALIBRATED:
            return
        rows = self.worker.samples
        if schema.kind != "table" or schema.text or schema.files:
            rows = rows.only(thinned(len(rows), _MOST_RECALIBRATING / max(len(rows), 1)))
        try:
            save_local(
                self._out, schema, self.module(request), [rows, *[self.held] * bool(len(self.rows.held))]
            )
        except (ArithmeticError, ValueError, RuntimeError):  # as in `own_scores`
            log.exception("The final model could not be recalibrated to this site.")

    def released(self) -> MutableMapping[str, bytes]:
        return self.memory(RELEASED)

    def scored_before(self) -> MutableMapping[str, bytes]:
        return self.memory(SCORED)

    def memory(self, name: str) -> MutableMapping[str, bytes]:
        """What it keeps from job to job."""
        return FolderStore(home_of(self._kit) / name)

    def conclude(self, request: requests.Conclude) -> Body:
        try:
            conclusion = Conclusion.model_validate_json(request.text)
        except ValidationError:
            raise BadMessage("the server's findings are malformed") from None
        result = write_conclusion(self._out, conclusion, self.context)
        if conclusion.predictor:
            formula, schema = formula_of(conclusion.predictor, self.cohort.study)
            save_local(self._out, schema, formula, [schema.encode(Selection().of(self.cohort).table)])
        write_json(self._out / RESULT, result | {"site": self.name, "here": None})
        self._finished = True
        return super().conclude(request)

    def _here(self, schema: Schema, request: requests.Finish) -> dict[str, Any]:
        if (here := self.own_scores(schema, request)) is None:
            return {"here": None}
        task = task_of(schema, self.briefing.task.own)
        self.final = Tallied.of(task, self.module(request), self.held)
        found = {"here": here, "trivial": task.trivial(self.final.blocks.sum(0))}
        level = self.off_level(schema, request)
        return found | {"off_level": level._asdict()} if level else found

    def _terms(self, request: requests.Finish) -> dict[str, Any]:
        """What the site's report says of the run, as the site itself has worked it out."""
        job, plan, wire = self.job, self.briefing.plan, self.greeting["job"]
        return {
            "sites": plan.facts.sites,
            "privacy": protection(job, plan, steps_in(self.store), warm=bool(request.warm)),
            "warnings": plan.warnings,
            "disclosed": disclosures.to_server(job, plan),
            "job_hash": job_hash(wire),
            "job": wire,
        }


class OneJobSite(JoinedSite):
    def __init__(self, *arguments: Any, agreed: Agreed) -> None:
        super().__init__(*arguments)
        self._rosters, self._agreed = Rosters(home_of(self._kit)), agreed

    @property
    def guards(self) -> Sequence[Guard]:
        usual = [FewReruns(self, self.memory), *super().guards]
        if "hello" not in self.store:
            return usual
        own = ExposesNobody(self.name, self._rosters, self._agreed, self.greeting["run"][:12], self.job)
        return [own, *usual]


def join(
    kit: Kit,
    server: str,
    data: str,
    out: Path,
    policy: Policy,
    *,
    proxy: str | None = None,
    alone: bool = True,
    report: bool = True,
    watch: Watch = lambda line: None,
    consents: Sequence[Path] = (),
    revoked: Sequence[str] = (),
) -> dict[str, Any]:
    """Take part until the job is done. Returns the site's result, with `alone` its own model's scores too."""
    with own_folder(out, kit):
        if (out / RESULT).exists():
            log.info("%s already holds the finished run. For another job, choose another --out.", out)
            return read_site_result(out)
        if warning := kit.expiry_warning():
            log.warning("%s", warning)
        agreed = Agreed([read_consent(kit, path) for path in consents], revoked)
        site = OneJobSite(kit, data, out, policy, watch, agreed=agreed)
        take_part(site, kit, server, proxy)
        if not (out / RESULT).exists():
            raise RunError("The run ended without this site, which has no model. Ask for a copy of the run.")
        result = read_site_result(out)
        if alone:
            compare_alone(site, result, out)
        if report:
            leave_report(out)
        return result


def compare_alone(site: JoinedSite, result: dict[str, Any], out: Path) -> None:
    if site.final:
        log.info("The model is saved. Training one on this site's rows alone, to compare.")
        result |= beside_alone(site, site.final, result["here"])
        write_json(out / RESULT, result)


@contextmanager
def own_folder(out: Path, kit: Kit, mark: str = MARK) -> Iterator[None]:
    with claimed(out, mark, {"site": kit.name}, ["site"], lambda: _stub(out)) as found:
        if (owner := found["site"]) != kit.name:
            raise InputError(f"{out} is the folder of the site {owner}. Give each site its own --out.")
        yield


def _stub(out: Path) -> list[str]:
    """The record of what a site has sent is always kept."""
    return [] if (out / "audit.jsonl").exists() else ["state"]


def take_part(site: JoinedSite, kit: Kit, server: str, proxy: str | None, via: Via | None = None) -> None:
    try:
        run_site(
            site_app(lambda _: site),
            kit,
            server,
            proxy=proxy,
            audit=site.audit,
            on_job=site.on_job,
            after_reply=site.after_reply,
            on_idle=site.look_ahead,
            via=via,
        )
    except _Finished:
        pass
    except _DiskFailed as failure:
        raise failure.args[0] from None
