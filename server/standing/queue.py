"""The jobs of a standing server, on disk. Each change is one atomic write, so a kill loses none."""

from __future__ import annotations

import logging
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from unskew.base.files import make_folder
from unskew.base.folders import FORMAT, read_json, write_json
from unskew.errors import InputError
from unskew.protos.parcels import is_id

log = logging.getLogger(__name__)

RECORD, INPUTS = "job.json", "inputs"
CANCELLED = "cancelled.json"  # the record of a job that was cancelled while the disk was full
Ending = Literal["done", "failed", "cancelled"]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class QueuedJob(BaseModel):
    """What was submitted, and what has come of it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    id: str
    operator: str
    submitted: str
    job: str = ""  # as submitted; dropped once it cannot be resumed
    methods: tuple[str, ...] = ()
    seeds: int = 1
    evaluate: bool = False
    only: tuple[str, ...] = ()  # the sites to ask; none means all
    title: str = ""
    hashes: tuple[str, ...] = ()  # of its runs, as sites approve them
    sites: tuple[str, ...] = ()  # those that take part, once it has started
    started: str | None = None
    running: str = ""  # the key of the last run that started
    standing: tuple[str, ...] = ()  # those of its sites that stay, and so can be waited for to the end
    summed: bool = False  # whether it has totals over them that no ε hides
    attempt: int = 0
    errors: dict[str, str] = {}  # of its failed runs, by key
    crashes: tuple[int, int] = (0, 0)  # how often the server has died in a row, and at what progress
    ending: Ending | None = None
    ended: str | None = None
    reason: str = ""
    scores: dict[str, float] = {}
    slowest: str | None = None

    @property
    def is_resumable(self) -> bool:
        return self.ending is not None and bool(self.job)


class Queue:
    """A folder for each job, with its record and, while it may yet run, the files that it came with."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.RLock()
        make_folder(folder)
        for leftover in folder.glob(".incoming-*"):
            shutil.rmtree(leftover)
        homes = sorted(
            (path for path in folder.iterdir() if is_id(path.name)), key=lambda p: serial_of(p.name)
        )
        self._serial = max((serial_of(home.name) for home in homes), default=0)
        self._records = {home.name: _read(home) for home in homes}
        for record in self._records.values():
            self.tidy(record.id)

    def __getitem__(self, id_: str) -> QueuedJob:
        return self._records[id_]

    def __contains__(self, id_: str) -> bool:
        return id_ in self._records

    def all(self) -> list[QueuedJob]:
        with self._lock:
            return list(self._records.values())

    def unfinished(self) -> list[QueuedJob]:
        return [record for record in self.all() if record.ending is None]

    def inputs(self, id_: str) -> Path:
        return self._folder / id_ / INPUTS

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder for a job's files, which is removed unless `add` has taken it."""
        home = Path(tempfile.mkdtemp(prefix=".incoming-", dir=self._folder))
        try:
            yield make_folder(home / INPUTS)
        finally:
            shutil.rmtree(home, ignore_errors=True)

    @contextmanager
    def adding(self, record: QueuedJob, inputs: Path) -> Iterator[QueuedJob]:
        """Yields the record with its id. The job is queued once the block has passed."""
        with self._lock:
            # The random part keeps two servers' jobs apart in a site's folder.
            record = record.model_copy(update={"id": f"{self._serial + 1:04}-{secrets.token_hex(4)}"})
            write_json(inputs.parent / RECORD, record.model_dump())
            yield record
            inputs.parent.rename(self._folder / record.id)
            self._records[record.id], self._serial = record, self._serial + 1

    def update(self, id_: str, **changes: Any) -> bool:
        """False if the job has ended, after which only `resume` and `cancel` change it."""
        with self._lock:
            if goes_on := self._records[id_].ending is None:
                self._change(id_, **changes)
            return goes_on

    def _change(self, id_: str, **changes: Any) -> None:
        record = self._records[id_].model_copy(update=changes)
        write_json(self._folder / id_ / RECORD, record.model_dump())
        self._records[id_] = record

    def end(self, id_: str, ending: Literal["done", "failed"], reason: str = "", **changes: Any) -> None:
        """A job of which anything failed keeps what it needs to be resumed."""
        job = self[id_].job if ending == "failed" or self[id_].errors else ""
        if self.update(id_, ending=ending, ended=now(), reason=reason[:2000], job=job, **changes):
            log.info("Job %s %s%s", id_, "failed" if ending == "failed" else "is done", _tail(reason))

    def cancel(self, id_: str, reason: str) -> None:
        """For good, unless the job is done. This takes no room on the disk."""
        with self._lock:
            if (record := self._records[id_]).ending in ("done", "cancelled"):
                return
            record = _cancelled(record, reason)
            try:
                write_json(self._folder / id_ / RECORD, record.model_dump())
            except OSError:
                (self._folder / id_ / RECORD).rename(self._folder / id_ / CANCELLED)
            self._records[id_] = record
        log.info("Job %s is cancelled%s", id_, _tail(reason))

    def resume(self, id_: str) -> None:
        """It keeps its id, its place and its sites, and so its checkpoint, its approvals and its charge."""
        with self._lock:
            if (record := self._records[id_]).is_resumable:
                attempt = record.attempt + 1
                self._change(
                    id_, attempt=attempt, ending=None, ended=None, reason="", errors={}, crashes=(0, 0)
                )

    def tidy(self, id_: str) -> None:
        if not (record := self._records[id_]).job and record.ending is not None:
            shutil.rmtree(self.inputs(id_), ignore_errors=True)


def _cancelled(record: QueuedJob, reason: str) -> QueuedJob:
    return record.model_copy(update={"ending": "cancelled", "ended": now(), "reason": reason, "job": ""})


def _tail(reason: str) -> str:
    return f": {reason}" if reason else "."


def serial_of(id_: str) -> int:
    return int(head) if (head := id_.partition("-")[0]).isdigit() else 0


def _read(home: Path) -> QueuedJob:
    """One damaged record must not keep the server from its other jobs."""
    try:
        if (home / CANCELLED).exists():
            record = QueuedJob.model_validate(read_json(home / CANCELLED) | {"id": home.name})
            return _cancelled(record, "An operator cancelled it while the disk was full.")
        return QueuedJob.model_validate(read_json(home / RECORD) | {"id": home.name})
    except (InputError, ValidationError, OSError) as error:
        log.warning("%s", error if isinstance(error, InputError) else f"{home / RECORD} cannot be read.")
        reason = "Its record on the server cannot be read. Submit it again."
        return QueuedJob(id=home.name, operator="", submitted="", ending="failed", ended=now(), reason=reason)
