"""The run folder, and the checkpoint in it."""

from __future__ import annotations

import json
import logging
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import tomli_w
import torch

from unskew.base.files import replacing, write_atomically
from unskew.base.folders import RESULT, claimed, read_json, write_json
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.job import OPERATIONAL
from unskew.job.release import NEWEST, RELEASED, Edition
from unskew.job.settle import filled_in
from unskew.strategies.plan import Plan
from unskew.strategies.state import State
from unskew.trained.warm_start import starting_rules

log = logging.getLogger(__name__)

MARK, STATE = "run.json", "state.safetensors"
FORMAT = 2  # of a checkpoint; 0.1 wrote 1, and must not resume a run of a later edition
SAVING_SHARE = 0.05  # the most of a run's time that checkpoints take
LEAST_PAUSE = 0.5  # seconds between checkpoints


def identity(job: Job, mode: str) -> str:
    """The same for two commands exactly when one may resume the other."""
    skipped = {*OPERATIONAL, *(["simulation"] if mode == "serve" else [])}
    return job.fingerprint(skipped, mode=mode)


def default_folder(job: Job, mode: str) -> Path:
    old, new = (
        Path("runs", f"{job.method.name}-{identity(j, mode)[:8]}") for j in (job.under(RELEASED), job)
    )
    return old if (old / MARK).exists() and Edition.of(read_json(old / MARK)) == RELEASED else new


@contextmanager
def run_folder(path: Path, job: Job, mode: str) -> Iterator[RunFolder]:
    """Go on with the folder's `job`: it has the edition with which the run began."""
    if (rules := starting_rules(job.model)) and rules != job.data.rules:
        log.info("This run reads files by the same rules as the run in model.weights.")
        job = job.under(replace(job.edition, reading=rules))
    fresh = {"id": secrets.token_hex(16), "identity": identity(job, mode), "mode": mode}
    with claimed(path, MARK, fresh | {"edition": vars(job.edition)}) as mark:
        folder = RunFolder(path, job, mark)
        if mark["identity"] != identity(folder.job, mode) or not (folder.started or "edition" in mark):
            if folder.started:
                raise InputError(f"{path} holds another job (its job.toml says which). Choose another --out.")
            folder.note(**fresh, edition=vars(job.edition))  # that job never got going
        if folder.job.edition.auto < NEWEST.auto and not (path / RESULT).exists():
            log.info("This run keeps to unskew 0.1 in how files are read and in what auto chooses.")
        try:
            if not folder.started:
                write_atomically(path / "job.toml", job.to_toml())
            yield folder
        finally:
            folder.close()


def _holds(new: Any, old: Any) -> bool:
    """Whether the two are equal, but for keys that a later version has added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_holds(new.get(key), value) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_holds, new, old))
    return bool(new == old)


class RunFolder:
    def __init__(self, path: Path, job: Job, mark: dict[str, Any]) -> None:
        self.path, self._job, self.mark = path, job, mark
        self.checkpoints = path / "checkpoint"
        self._metrics: IO[bytes] | None = None
        self._next_save = 0.0

    @property
    def job(self) -> Job:
        return self._job.under(Edition.of(self.mark))

    @property
    def started(self) -> bool:
        return (self.path / RESULT).exists() or any(self.checkpoints.glob("[!.]*"))

    @property
    def has_checkpoint(self) -> bool:
        return (self.checkpoints / STATE).exists()

    def result(self) -> dict[str, Any] | None:
        return read_json(self.path / RESULT) if (self.path / RESULT).exists() else None

    def note(self, **facts: Any) -> None:
        """Add to what the folder says of its run, which reports draw on."""
        self.mark |= facts
        write_json(self.path / MARK, self.mark)

    def write_job(self, plan: Plan) -> None:
        """The job that repeats this run: the user's, filled in, not the one that a simulation made of it."""
        settled = {"method": plan.method.model_dump(mode="json"), "train": plan.train.model_dump(mode="json")}
        if self.has_checkpoint and not _holds(settled, self.mark.get("settled", {})):
            raise InputError(
                f"This version of unskew would not train as the run in {self.path} began (see `settled` in"
                f" its {MARK}). Resume it with the version that began it, or choose another --out."
            )
        self.note(settled=settled)
        write_atomically(self.path / "job.toml", tomli_w.dumps(filled_in(self._job, plan)))

    def load(self) -> tuple[State, dict[str, Any]] | None:
        """The last checkpoint's state, and what was saved beside it. Cuts the metrics back to it."""
        file, length, found = self.checkpoints / STATE, 0, None
        for leftover in self.checkpoints.glob(".tmp*"):  # of a save that was killed; each may be model-sized
            leftover.unlink()
        if file.exists():
            try:
                with safetensors.safe_open(file, "pt") as opened:
                    tensors = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
                saved = json.loads(tensors.pop("json").numpy().tobytes())
            except (safetensors.SafetensorError, ValueError, KeyError):
                raise InputError(
                    f"{file} is damaged. Restore it, or start afresh with another --out."
                ) from None
            if saved["format"] > FORMAT:
                raise InputError(f"{file} was written by a newer unskew. Upgrade to resume it.")
            params, buffers, length = tensors.pop("params"), tensors.pop("buffers"), saved["metrics"]
            found = (
                State(params, buffers, saved["round"], saved["seen"], tensors, saved["values"]),
                saved["beside"],
            )
        self._metrics = (self.path / "metrics.jsonl").open("ab", buffering=0)
        self._metrics.seek(self._metrics.truncate(min(length, self._metrics.tell())))
        return found

    def record(self, line: Mapping[str, Any]) -> None:
        assert self._metrics is not None
        data = json.dumps(line).encode() + b"\n"
        while data:  # on a full disk the first write is short, and the second raises
            data = data[self._metrics.write(data) :]

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, state: State, beside: Mapping[str, Any]) -> None:
        assert self._metrics is not None
        started = time.monotonic()
        os.fsync(self._metrics.fileno())
        saved = {"format": FORMAT, "round": state.round, "seen": state.seen, "values": state.values}
        text = json.dumps(saved | {"metrics": self._metrics.tell(), "beside": beside}).encode()
        tensors = state.tensors | {"params": state.params, "buffers": state.buffers}
        tensors["json"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        self.checkpoints.mkdir(exist_ok=True)
        with replacing(self.checkpoints / STATE) as scratch:
            try:
                safetensors.torch.save_file(tensors, scratch)
            except safetensors.SafetensorError as error:
                raise OSError(
                    None, f"the checkpoint could not be written ({error})", str(self.checkpoints)
                ) from None
        now = time.monotonic()
        self._next_save = now + max(LEAST_PAUSE, (now - started) / SAVING_SHARE)

    def close(self) -> None:
        if self._metrics is not None:
            self._metrics.close()
