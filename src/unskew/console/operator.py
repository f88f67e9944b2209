"""The pages of an operator."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, File, Form, HTTPException, Response, UploadFile
from fastapi.responses import RedirectResponse

from unskew.client.operator import status
from unskew.client.operator.remote import Remote
from unskew.console.access import Access
from unskew.console.app import Console, Paged, file_in
from unskew.console.curve import curve_of
from unskew.console.drafts import Drafts, JobForm
from unskew.console.server_view import Downloads, ServerView
from unskew.errors import InputError, UnskewError
from unskew.job.reading.overrides import text_of
from unskew.protos.status import JobStatus

MENU = {"Sites and queue": "/", "Ended jobs": "/ended", "Submit a job": "/submit"}
RECENT = 5


def operator_app(remote: Remote, name: str, folder: Path, scratch: Path, access: Access) -> FastAPI:
    """A job's paths start at `folder`, and stay within it. What is fetched goes to `scratch`."""
    console = Console(access, f"operator {name}", MENU)
    pages, app = _OperatorPages(console, remote, folder, scratch), console.app
    app.get("/")(pages.queue)
    app.get("/ended")(pages.ended)
    app.get("/submit")(pages.form)
    app.post("/check")(pages.check)
    app.post("/submit")(pages.submit)
    app.get("/jobs/{id_}")(pages.job)
    app.post("/jobs/{id_}/cancel")(pages.cancel)
    app.post("/jobs/{id_}/resume")(pages.resume)
    app.get("/jobs/{id_}/files")(pages.files)
    app.get("/jobs/{id_}/files.zip")(pages.archive)
    app.get("/jobs/{id_}/files/{name:path}")(pages.file)
    return app


class _OperatorPages:
    def __init__(self, console: Console, remote: Remote, folder: Path, scratch: Path) -> None:
        self._console, self._remote, self._server = console, remote, ServerView(remote)
        self._drafts, self._downloads = Drafts(folder), Downloads(remote, scratch)

    def _show(self, template: str, code: int = 200, /, **content: object) -> Response:
        return self._console.page(f"operator/{template}.html", code, words=status, **content)

    def queue(self, page: int = 1) -> Response:
        seen = self._server.look()
        queue = Paged([job for job in seen.jobs if not job["ended"]], page)
        return self._show("queue", seen=seen, queue=queue, recent=seen.ended[:RECENT])

    def ended(self, page: int = 1) -> Response:
        seen = self._server.look()
        return self._show("ended", seen=seen, jobs=Paged(seen.ended, page))

    def job(self, id_: str) -> Response:
        job = (seen := self._server.look()).job(id_)
        return self._show("job", seen=seen, job=job, curve=curve_of(job))

    def cancel(self, id_: str) -> Response:
        self._remote.cancel(id_ := self._remote.whole_id(id_))
        return RedirectResponse(f"/jobs/{id_}", 303)

    def resume(self, id_: str) -> Response:
        return RedirectResponse(f"/jobs/{self._remote.resume(id_)}", 303)

    def form(self) -> Response:
        return self._show("submit", seen=self._server.look(), form=JobForm(), draft=None, problem="")

    def check(
        self,
        file: Annotated[UploadFile | None, File()] = None,
        text: Annotated[str, Form()] = "",
        sites: Annotated[tuple[str, ...], Form()] = (),
        methods: Annotated[str, Form()] = "",
        seeds: Annotated[int, Form(ge=1, le=32)] = 1,
        sample: Annotated[str, Form()] = "",
        rows: Annotated[int | None, Form(ge=1)] = None,
    ) -> Response:
        form, seen = JobForm(text, sites, methods.strip(), seeds, sample.strip(), rows), self._server.look()
        try:
            if file and file.filename:
                form = form.with_text(text_of(file.file.read()))
            draft = self._drafts.check(form, [site["name"] for site in seen.sites])
        except InputError as error:
            return self._show("submit", 400, seen=seen, form=form, draft=None, problem=str(error))
        return self._show("submit", seen=seen, form=form, draft=draft, problem="")

    def submit(self, draft: Annotated[str, Form()]) -> Response:
        if (found := self._drafts.find(draft)) is None:
            raise HTTPException(409, "Nothing was submitted, as that check is too old. Check the job again.")
        try:
            id_ = found.submit(self._remote)
        except UnskewError as error:
            seen = self._server.look()
            return self._show("submit", 400, seen=seen, form=found.form, draft=None, problem=str(error))
        return RedirectResponse(f"/jobs/{id_}", 303)

    def _done(self, id_: str) -> JobStatus:
        """Asked of the server each time, so that a revoked kit gets no copy that is kept here."""
        return self._remote.status(id_)["jobs"][0]

    def files(self, id_: str) -> Response:
        job = self._done(id_)
        return self._show("files", job=job, files=self._downloads.sizes(job["id"]))

    def archive(self, id_: str) -> Response:
        path = self._downloads.archive(self._done(id_)["id"])
        return file_in(path.parent, path.name)

    def file(self, id_: str, name: str) -> Response:
        return file_in(self._downloads.folder(self._done(id_)["id"]), name)
