"""What an operator's console keeps of the server: its last word, and the results that were fetched."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from fastapi import HTTPException

from unskew.client.operator.remote import MARK, Remote
from unskew.errors import RunError, UnskewError
from unskew.protos.parcels import is_id
from unskew.protos.status import JobStatus, SiteStatus

PATIENCE = 4.0  # seconds for which a page waits for the server
KEPT = 4  # jobs whose files stay here


@dataclass(frozen=True)
class Seen:
    """The sites and jobs as `status --json` has them."""

    sites: Sequence[SiteStatus] = ()
    jobs: Sequence[JobStatus] = ()
    time: str = ""  # when the server last answered
    fault: str = ""  # why it has not since

    @property
    def ended(self) -> list[JobStatus]:
        return sorted(
            (job for job in self.jobs if job["ended"]), key=lambda job: job["ended"] or "", reverse=True
        )

    def job(self, id_: str) -> JobStatus:
        for job in self.jobs:
            if job["id"] == id_:
                return job
        raise HTTPException(503, self.fault) if self.fault else HTTPException(404, "There is no such job.")


class ServerView:
    """One call at a time, however many pages ask. A silent server does not hold a page up for long."""

    def __init__(self, remote: Remote) -> None:
        self._remote, self._seen, self._lock = remote, Seen(), threading.Lock()
        self._call: threading.Thread | None = None

    def look(self) -> Seen:
        if (earlier := self._call) is not None:  # its answer may be from before the last change
            earlier.join(PATIENCE)
        with self._lock:
            if (call := self._call) is None or not call.is_alive():
                self._call = call = threading.Thread(target=self._ask, daemon=True)
                call.start()
        if call is not earlier:
            call.join(PATIENCE)
        if call.is_alive():
            return replace(self._seen, fault=self._seen.fault or "The server has not answered yet.")
        return self._seen

    def _ask(self) -> None:
        try:
            report = self._remote.status()
        except UnskewError as error:
            self._seen = replace(self._seen if isinstance(error, RunError) else Seen(), fault=str(error))
        else:
            jobs = [job for job in report["jobs"] if is_id(job["id"])]
            self._seen = Seen(report["sites"], jobs, datetime.now(UTC).isoformat())


class Downloads:
    """A done job's files, as `fetch` writes them, and the same as one archive."""

    def __init__(self, remote: Remote, scratch: Path) -> None:
        self._remote, self._scratch, self._lock = remote, scratch, threading.RLock()
        self._kept: list[str] = []

    def folder(self, id_: str) -> Path:
        if not is_id(id_):
            raise HTTPException(404)
        with self._lock:
            if id_ not in self._kept:
                self._remote.fetch(id_, self._scratch / id_ / id_)
                self._kept.append(id_)
            if len(self._kept) > KEPT:
                shutil.rmtree(self._scratch / self._kept.pop(0))
        return self._scratch / id_ / id_

    def sizes(self, id_: str) -> dict[str, int]:
        folder = self.folder(id_)
        paths = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
        return {p.relative_to(folder).as_posix(): p.stat().st_size for p in paths if p != folder / MARK}

    def archive(self, id_: str) -> Path:
        with self._lock:
            folder = self.folder(id_)
            if not (path := folder.with_suffix(".zip")).exists():
                Path(shutil.make_archive(f"{folder}.new", "zip", folder.parent, id_)).replace(path)
        return path
