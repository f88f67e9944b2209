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

from unskew.base.folders import FORMAT, read_json, write_json
from unskew.errors import InputError
from unskew.protos.parcels import is_id

log = logging.getLogger(__name__)

RECORD, INPUTS = "job.json", "inputs"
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
    job: str = ""  # as submitted; dropped at the end, when the run's folder has it
    methods: tuple[str, ...] = ()
    seeds: int = 1
    evaluate: bool = False
    only: tuple[str, ...] = ()  # the sites to ask; none means all
    title: str = ""
    hashes: tuple[str, ...] = ()  # of its runs, as sites approve them
    sites: tuple[str, ...] = ()  # those that take part, once it has started
    started: str | None = None
    running: str = ""  # the key of the last run that started
    errors: dict[str, str] = {}  # of a comparison's failed runs, by key
    crashes: tuple[int, int] = (0, 0)  # how often the server has died in a row, and at what progress
    ending: Ending | None = None
    ended: str | None = None
    reason: str = ""
    scores: dict[str, float] = {}
    slowest: str | None = None


class Queue:
    """A folder for each job, with its record and, until it ends, the files that it came with."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.RLock()
        folder.mkdir(exist_ok=True)
        for leftover in folder.glob(".incoming-*"):
            shutil.rmtree(leftover)
        homes = sorted((path for path in folder.iterdir() if is_id(path.name)), key=lambda p: _serial(p.name))
        self._serial = max((_serial(home.name) for home in homes), default=0)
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
            (home / INPUTS).mkdir()
            yield home / INPUTS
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
        """False if the job has ended, after which nothing changes it."""
        with self._lock:
            if self._records[id_].ending is not None:
                return False
            record = self._records[id_].model_copy(update=changes)
            write_json(self._folder / id_ / RECORD, record.model_dump())
            self._records[id_] = record
            return True

    def end(self, id_: str, ending: Ending, reason: str = "", **changes: Any) -> bool:
        if ended := self.update(id_, ending=ending, ended=now(), reason=reason[:2000], job="", **changes):
            log.info("Job %s %s%s", id_, "failed" if ending == "failed" else f"is {ending}", _tail(reason))
        return ended

    def tidy(self, id_: str) -> None:
        if self._records[id_].ending is not None:
            shutil.rmtree(self.inputs(id_), ignore_errors=True)


def _tail(reason: str) -> str:
    return f": {reason}" if reason else "."


def _serial(id_: str) -> int:
    return int(head) if (head := id_.partition("-")[0]).isdigit() else 0


def _read(home: Path) -> QueuedJob:
    """One damaged record must not keep the server from its other jobs."""
    try:
        return QueuedJob.model_validate(read_json(home / RECORD) | {"id": home.name})
    except (InputError, ValidationError, OSError) as error:
        log.warning("%s", error if isinstance(error, InputError) else f"{home / RECORD} cannot be read.")
        reason = "Its record on the server cannot be read. Submit it again."
        return QueuedJob(id=home.name, operator="", submitted="", ending="failed", ended=now(), reason=reason)
