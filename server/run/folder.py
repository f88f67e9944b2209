"""The run folder, and the checkpoint in it."""

from __future__ import annotations

import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import tomli_w
from torch import Tensor

from unskew import migrations
from unskew.base.files import append_whole, make_folder, write_atomically
from unskew.base.folders import RESULT, claimed, write_json
from unskew.base.store import FolderStore
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.guard import check_new
from unskew.job.job import OPERATIONAL
from unskew.job.paths import paths_of, respelt
from unskew.job.settle import filled_in
from unskew.migrations import identities
from unskew.migrations.stores import add_checksums
from unskew.server.run import checkpoint, metrics
from unskew.strategies.plan import Plan
from unskew.strategies.state import State
from unskew.trained.result import read_result
from unskew.trained.warm_start import check_columns, default_norm, starting_defaults

MARK = "run.json"
_NEEDS = ("id", "identity")
SAVING_SHARE = 0.05  # the most of a run's time that checkpoints take
LEAST_PAUSE = 0.5  # seconds between checkpoints


def identity(job: Job, mode: str, mark: Mapping[str, Any] | None = None) -> str:
    """The same for two commands exactly when one may resume the other. A `mark` says in whose terms."""
    skipped = {*OPERATIONAL, *(["simulation"] if mode == "serve" else [])}
    return identities.fingerprint(job, mark or {}, skipped, mode=mode)


def _is_of(job: Job, mode: str, mark: Mapping[str, Any], *, moved: bool = True) -> bool:
    return bool(mark["identity"] == identity(respelt(job, mark["paths"], moved=moved), mode, mark))


def default_folder(job: Job, mode: str) -> Path:
    """The one that this job began, by whichever paths; else a new one."""
    name = (job.analysis or job.method).name
    new = Path("runs", f"{name}-{identity(job, mode)[:8]}")
    for path in sorted(new.parent.glob(f"{name}-{'[0-9a-f]' * 8}"), key=lambda path: path != new):
        with suppress(OSError, InputError):
            if _is_of(job, mode, migrations.read("run", path / MARK, _NEEDS), moved=False):
                return path
    return new


@contextmanager
def run_folder(path: Path, job: Job, mode: str) -> Iterator[RunFolder]:
    """Go on with the folder's `job`: it has the defaults with which the run began."""
    check_columns(job.model, job.data)
    job = job.with_plug_ins().with_defaults(
        default_norm(job.model, job.method.name) | job.defaults | starting_defaults(job.model, job.data)
    )
    fresh: dict[str, Any] = {"id": secrets.token_hex(16), "identity": identity(job, mode), "mode": mode}
    fresh |= {"format": migrations.newest("run"), "defaults": job.defaults, "paths": paths_of(job.to_table())}

    def stub() -> tuple[str, ...]:
        """A server makes that folder before it greets a site, which from then on knows the run by its id."""
        return () if (path / "checkpoint").exists() else ("job.toml", "metrics.jsonl", "sites", ".spool")

    with claimed(path, MARK, fresh, _NEEDS, stub) as found:
        folder = RunFolder(path, job, mark := migrations.upgraded("run", found, path / MARK))
        is_same = _is_of(job, mode, mark)
        if folder.started and not is_same:
            edited = ", or a part's code has changed" * bool(job.method.plug_ins)
            raise InputError(
                f"{path} holds another job (its job.toml says which){edited}. Choose another --out."
            )
        if not folder.started and not (is_same and mark == found):  # that job never got going
            folder.mark = fresh
        elif not (path / RESULT).exists():
            folder.mark = identities.checked(mark, identity(respelt(job, mark["paths"]), mode))
        if folder.mark != found and not (path / RESULT).exists():
            folder.note()
        try:
            if not folder.started:
                check_new(folder.job)
                write_atomically(path / "job.toml", job.to_toml())
            yield folder
        finally:
            folder.close()


class RunFolder:
    def __init__(self, path: Path, job: Job, mark: dict[str, Any]) -> None:
        self.path, self._job, self.mark = path, job, mark
        self.checkpoints = path / "checkpoint"
        self._metrics: IO[bytes] | None = None
        self._next_save = 0.0

    @property
    def job(self) -> Job:
        return self._job.with_defaults(self.mark["defaults"])

    @property
    def started(self) -> bool:
        return (self.path / RESULT).exists() or any(self.checkpoints.glob("[!.]*"))

    @property
    def has_checkpoint(self) -> bool:
        return checkpoint.exists(self.checkpoints)

    def store(self) -> FolderStore:
        """What the server keeps beside its checkpoints."""
        add_checksums(store := FolderStore(self.checkpoints), self.checkpoints)
        return store

    def result(self) -> dict[str, Any] | None:
        return read_result(self.path) if (self.path / RESULT).exists() else None

    def note(self, **facts: Any) -> None:
        """Add to what the folder says of its run, which reports draw on."""
        self.mark |= facts
        write_json(self.path / MARK, self.mark)

    @contextmanager
    def of_trial(self, model: str) -> Iterator[RunFolder]:
        """A folder among the checkpoints, in which `auto` tries a model."""
        path = self.checkpoints / f"trial-{model}"
        make_folder(path)
        mark = {key: self.mark[key] for key in ("format", "defaults")}
        mark = migrations.read("run", path / MARK) if (path / MARK).exists() else mark
        with closing(RunFolder(path, self._job, mark)) as folder:
            yield folder

    def take_over(self, trial: RunFolder) -> None:
        """Go on from where a trial ended."""
        write_atomically(self.path / "metrics.jsonl", (trial.path / "metrics.jsonl").read_bytes())
        write_atomically(
            self.checkpoints / checkpoint.LATEST, (trial.checkpoints / checkpoint.LATEST).read_bytes()
        )

    def check_model(self, n_params: int, n_buffers: int, fixed: Mapping[str, Tensor]) -> None:
        """A checkpoint holds only what trains, and the model's code and starting weights may have changed."""
        model = {"params": n_params, "buffers": n_buffers, "fixed": checkpoint.checksum(fixed)}
        if self.has_checkpoint and (before := self.mark.get("built", model)) != model:
            part = "frozen weights differ" if before["fixed"] != model["fixed"] else "size differs"
            raise InputError(
                f"The model's {part} from when the run in {self.path} began. Put back its code and"
                " model.weights as they were, or choose another --out."
            )
        self.note(built=model)

    def write_job(self, plan: Plan, model: str) -> None:
        """The job that repeats this run: the user's, filled in, not the one that a simulation made of it."""
        job = self.job.with_model(model) if self._job.model.name == "auto" else self.job
        write_atomically(self.path / "job.toml", tomli_w.dumps(filled_in(job, plan)))

    def load(self) -> tuple[State, dict[str, Any]] | None:
        """The last checkpoint's state, and what was saved beside it. Cuts the metrics back to it."""
        found = checkpoint.load(self.checkpoints)
        rounds, length = (found.state.round, found.metrics) if found else (0, 0)
        self._metrics = metrics.reopened(self.path / "metrics.jsonl", rounds, length)
        return (found.state, dict(found.beside)) if found else None

    def record(self, line: Mapping[str, Any]) -> None:
        assert self._metrics is not None
        append_whole(self._metrics, json.dumps(line).encode() + b"\n")

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, state: State, beside: Mapping[str, Any]) -> None:
        assert self._metrics is not None
        started = time.monotonic()
        os.fsync(self._metrics.fileno())
        checkpoint.save(self.checkpoints, checkpoint.Checkpoint(state, beside, self._metrics.tell()))
        now = time.monotonic()
        self._next_save = now + max(LEAST_PAUSE, (now - started) / SAVING_SHARE)

    def close(self) -> None:
        if self._metrics is not None:
            self._metrics.close()
            if (self.path / RESULT).exists():
                (self.checkpoints / checkpoint.PREVIOUS).unlink(missing_ok=True)
