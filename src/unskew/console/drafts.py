"""A job between its check and its submission. What is queued is just what was checked and shown."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unskew.base.text import printable
from unskew.client.operator.remote import Remote
from unskew.client.standing.holdings import without_cells
from unskew.data.read import read_test
from unskew.data.sources.tables import is_data_file
from unskew.data.spec import BUILT_IN, factory_of
from unskew.errors import InputError, UnskewError
from unskew.job import Job
from unskew.job.reading.overrides import MAX_JOB_BYTES, parse
from unskew.kits.folder import MANIFEST
from unskew.models.spec import PRETRAINED
from unskew.queries import disclosures

if TYPE_CHECKING:
    from unskew.protos.standing_pb2 import Submission

log = logging.getLogger(__name__)

_MORE = "The console's terminal has the whole message."
KEPT = 32


@dataclass(frozen=True)
class JobForm:
    text: str = ""
    sites: tuple[str, ...] = ()  # none means all
    methods: str = ""
    seeds: int = 1
    sample: str = ""  # rows like the sites', for the dry run
    rows: int | None = None

    def with_text(self, text: str) -> JobForm:
        return replace(self, text=text)


@dataclass
class DraftJob:
    form: JobForm
    job: Job
    submission: Submission
    files: Mapping[str, Path]
    disclosed: str
    dry_run: Mapping[str, Any] | None  # as `serve --dry-run` prints it
    why_no_dry_run: str
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    _id: str = ""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def submit(self, remote: Remote) -> str:
        """A second click queues no second job."""
        with self._lock:
            self._id = self._id or remote.submit(self.submission, self.files)
        return self._id


class Drafts:
    """A job comes from a browser, so it gets no file outside `folder` or in a kit, and runs no code."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder.resolve(), threading.Lock()
        self._drafts: dict[str, DraftJob] = {}

    def find(self, name: str) -> DraftJob | None:
        return self._drafts.get(name)

    def check(self, form: JobForm, everyone: Sequence[str]) -> DraftJob:
        with self._lock:  # a dry run takes memory, and torch's random state
            draft = self._checked(form, len(form.sites or everyone))
            self._drafts = dict(list(self._drafts.items())[-KEPT:]) | {draft.name: draft}
        return draft

    def _checked(self, form: JobForm, sites: int) -> DraftJob:
        from unskew.client.operator.submission import training
        from unskew.comparison.entries import labels_of

        if not form.text.strip() or len(form.text) > MAX_JOB_BYTES:
            raise InputError("Choose a job file of up to 1 MB, or paste its text.")
        if form.seeds > 1 and not form.methods:
            raise InputError("Several seeds are for a comparison. Name its methods too.")
        job = Job.from_table(parse(form.text, "The job"), self._folder, source="The job")
        for key, path in ("data.test", job.data.test), ("model.weights", job.model.weights):
            if path and path not in (*BUILT_IN, PRETRAINED):
                self._confine(key, Path(path))
        if (test := job.data.test) and test not in BUILT_IN and Path(test).exists():
            try:
                read_test(job.data)
            except InputError as error:
                raise InputError(f"data.test: {without_cells(error)}. {_MORE}") from None
        submission, files = training(job, labels_of(form.methods), form.seeds, form.sites)
        for file in files.values():
            self._confine("The job's files", file)
        sites = min(filter(None, [job.federation.sites, sites]), default=0)
        return DraftJob(
            form,
            job,
            submission,
            files,
            disclosures.page(job, standing=True, sites=sites),
            *self._rehearsed(job, form, sites),
        )

    def _confine(self, key: str, path: Path) -> None:
        """A path that does not exist here is the server's to judge."""
        if "\0" in str(path):
            raise InputError(f"{key} is not a path.")
        if not path.exists():
            return
        if not (real := path.resolve()).is_relative_to(self._folder):
            raise InputError(
                f"{key}: {printable(str(path))} is outside the console's folder, {self._folder}. Copy it"
                " there, or use `unskew submit`."
            )
        if any((folder / MANIFEST).exists() for folder in (real, *real.parents)):
            raise InputError(f"{key}: {printable(str(path))} is part of a kit, which never travels.")
        if is_data_file(real):
            raise InputError(f"{key}: {printable(str(path))} names other files. Give the rows themselves.")
        if real.is_file():
            with real.open("rb") as file:
                if b"PRIVATE KEY-----" in file.read(2**16):
                    raise InputError(f"{key}: {printable(str(path))} is a private key, which never travels.")

    def _rehearsed(self, job: Job, form: JobForm, sites: int) -> tuple[Mapping[str, Any] | None, str]:
        from unskew.simulation.dry_run import dry_run_for_sites

        if job.analysis:
            return None, "An analysis sends only a few small sums, and needs none."
        source = job.data.source[0] if isinstance(job.data.source, tuple) else job.data.source
        sample = form.sample or source or ""
        if job.to_allow or factory_of(job.data.test or "") or factory_of(sample):
            return None, "The console runs no code and fetches no model. `unskew serve --dry-run` does."
        if sample not in BUILT_IN and not (sample and Path(sample := str(self._folder / sample)).exists()):
            return None, f"It needs rows like the sites'. Put a sample in {self._folder}, and name it below."
        if not sites:
            return None, "It needs the number of sites, which the server has not given."
        try:
            self._confine("The sample", Path(sample))
        except InputError as error:
            return None, str(error)
        try:
            counted = job.with_overrides([f"federation.sites={sites}"])
            return dry_run_for_sites(counted, None, form.rows, sample, "cpu"), ""
        except UnskewError as error:
            return None, f"It stopped, and the job may stop in the same way: {without_cells(error)}. {_MORE}"
