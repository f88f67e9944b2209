"""The pages of a standing site."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Annotated, Literal

from fastapi import FastAPI, Form, HTTPException, Response
from fastapi.responses import RedirectResponse

from unskew.client.standing import plain_words
from unskew.client.standing.approval_page import Page, Pages, grouped
from unskew.client.standing.approvals import Approvals, Decision
from unskew.client.standing.holdings import data_sets
from unskew.client.standing.records import LOG, Sent, SpentBudget, runs_in
from unskew.client.standing.setup import Setup, is_running
from unskew.console.access import Access
from unskew.console.app import Console, Paged, file_in
from unskew.protos.parcels import folder_of, is_key
from unskew.reports.page import REPORT

MENU = {
    "Waiting": "/",
    "Decisions": "/decisions",
    "Data": "/data",
    "Rules and budget": "/policy",
    "Sent": "/sent",
    "Reports": "/reports",
}
_STALE = (
    "Nothing was recorded, because this page had changed since you opened it. Read it as it now stands, and"
    " decide again."
)


def site_app(out: Path, access: Access) -> FastAPI:
    approvals = Approvals(out)
    approvals.offered()
    console = Console(access, f"site {Setup.read(out).site}", MENU)
    pages, app = _SitePages(console, out, approvals), console.app
    app.get("/")(pages.waiting)
    app.get("/jobs/{key}")(pages.job)
    app.post("/jobs/{key}")(pages.decide)
    app.get("/decisions")(pages.decisions)
    app.get("/data")(pages.data)
    app.get("/policy")(pages.policy)
    app.get("/sent")(pages.sent)
    app.get(f"/{LOG}")(pages.log)
    app.get("/reports")(pages.reports)
    app.get("/runs/{key}/{name}")(pages.file)
    return app


class _SitePages:
    def __init__(self, console: Console, out: Path, approvals: Approvals) -> None:
        self._console, self._out, self._approvals = console, out, approvals
        self._deciding = threading.Lock()

    def _show(self, template: str, status: int = 200, /, **content: object) -> Response:
        state = {"setup": Setup.read(self._out), "running": is_running(self._out)}
        return self._console.page(f"site/{template}.html", status, **state, **content)

    def waiting(self, page: int = 1) -> Response:
        waiting = {run.key for run in self._approvals.waiting()}
        groups = [
            (runs, any(run.key in waiting for run in runs)) for runs in grouped(self._approvals.offered())
        ]
        return self._show(
            "waiting",
            waiting=Paged([runs for runs, waits in groups if waits], page),
            answered=[
                (runs, self._approvals.approval(runs[0].key, runs[0].hash))
                for runs, waits in groups
                if not waits
            ],
        )

    def _page(self, key: str, status_if_gone: int) -> Page:
        for runs in grouped(self._approvals.offered()):
            if any(run.key == key for run in runs):
                return Pages(self._out).of(runs)
        raise HTTPException(
            status_if_gone,
            "This job is not on offer here any more: it has ended, or was refused or cancelled. Nothing was"
            " recorded just now.",
        )

    def job(self, key: str) -> Response:
        return self._show("job", page=self._page(key, 404), problem="", typed=Decision())

    def decide(
        self,
        key: str,
        seen: Annotated[str, Form()],
        verdict: Annotated[Literal["approve", "refuse"], Form()],
        name: Annotated[str, Form(max_length=200)] = "",
        reason: Annotated[str, Form(max_length=4000)] = "",
        sends_reason: Annotated[bool, Form()] = False,
        share_scores: Annotated[bool, Form()] = False,
    ) -> Response:
        typed = Decision(
            refused=verdict == "refuse",
            name=name.strip(),
            reason=" ".join(reason.split()),
            sends_reason=sends_reason,
            share_scores=share_scores,
        )
        with self._deciding:
            if (page := self._page(key, 409)).digest != seen:
                return self._show("job", 409, page=page, problem=_STALE, typed=typed)
            if not (typed.name and typed.reason):
                problem = "Nothing was recorded. Give both your name and your reason."
                return self._show("job", 400, page=page, problem=problem, typed=typed)
            self._approvals.answer(page.runs, typed)
        return RedirectResponse("/decisions", 303)

    def decisions(self, page: int = 1) -> Response:
        return self._show("decisions", answers=Paged(self._approvals.history(), page))

    def data(self) -> Response:
        setup = Setup.read(self._out)
        return self._show("data", data_sets=data_sets(setup.data, setup.policy()))

    def policy(self, page: int = 1) -> Response:
        policy = Setup.read(self._out).policy()
        spent = SpentBudget.under(policy)
        return self._show(
            "policy",
            policy=policy,
            rules=list(plain_words.rules(policy)),
            spent=spent,
            entries=Paged(spent.entries[::-1], page),
            titles={answer.hash: answer.title for answer in self._approvals.answers()},
        )

    def _titles(self) -> dict[str, str]:
        return {answer.key: answer.title for answer in self._approvals.answers()}

    def sent(self, page: int = 1) -> Response:
        keys = Paged(runs_in(self._out), page)
        logs = {key: Sent.by(folder_of(self._out, key)) for key in keys.items}
        return self._show("sent", keys=keys, logs=logs, between=Sent.by(self._out), titles=self._titles())

    def reports(self, page: int = 1) -> Response:
        keys = [key for key in runs_in(self._out) if (folder_of(self._out, key) / REPORT).is_file()]
        return self._show("reports", keys=Paged(keys, page), titles=self._titles())

    def log(self) -> Response:
        return file_in(self._out, LOG)

    def file(self, key: str, name: str) -> Response:
        """A run's folder also holds keys, and its state; none of that is served."""
        if not is_key(key) or name not in (REPORT, LOG):
            raise HTTPException(404)
        return file_in(self._out, (folder_of(Path(), key) / name).as_posix())
