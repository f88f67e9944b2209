"""Running simulations side by side in long-lived processes, each distinct one only once."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
import tomllib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from unskew.base.folders import RESULT
from unskew.base.text import printable
from unskew.errors import Stopped
from unskew.job import Job
from unskew.job.paths import respelt
from unskew.migrations.identities import fingerprint, may_keep
from unskew.strategies.train import Train
from unskew.tasks.measures import judged_by
from unskew.trained.result import read_result

log = logging.getLogger(__name__)

GRACE = 15.0  # seconds that a stopped worker gets to save its checkpoint
MOST_WORKERS = 8  # by default; each holds torch and the data
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1"
)


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_WORKERS)


@dataclass(frozen=True)
class Trial:
    job: Job
    name: str  # for the log
    validate: bool = False
    mark: Mapping[str, Any] = field(default_factory=dict)  # of the comparison

    @cached_property
    def folder(self) -> str:
        """Named after all that decides the outcome, so that equal trials share it."""
        digest = fingerprint(respelt(self.job, self.mark.get("paths", ())), self.mark, {"federation"})[:12]
        return f"{'tuning' if self.validate else 'runs'}/{self.job.method.name}-{self.job.seed}-{digest}"


@dataclass(frozen=True)
class Ending:
    """How a trial ended: with a result, or with an error."""

    folder: str
    result: Mapping[str, Any] | None
    lr: float | None  # the rate that it settled on, if it got that far
    error: str = ""
    bad_input: bool = False

    def score(self, metric: str) -> float | None:
        return self.result.get(metric) if self.result else None


class Pool:
    def __init__(self, out: Path, workers: int, device: str, mark: Mapping[str, Any]) -> None:
        self._out, self._device, self._mark = out.absolute(), device, mark
        self._threads = ThreadPoolExecutor(workers)  # each waits on one process
        self._futures: dict[str, Future[Ending]] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by thread
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._closed, self._queued, self._done = False, 0, 0

    def run(self, trials: Sequence[Trial]) -> list[Ending]:
        """Safe to call from several threads."""
        trials = [replace(trial, mark=self._mark) for trial in trials]
        if trials and not may_keep(self._mark, trials[0].job, [self._out / trial.folder for trial in trials]):
            trials = [replace(trial, mark={"paths": self._mark["paths"]}) for trial in trials]
        with self._lock:
            self._check_open()
            for trial in trials:
                if trial.folder not in self._futures:
                    self._futures[trial.folder] = self._submit(trial)
        return [self._futures[trial.folder].result() for trial in trials]

    def _submit(self, trial: Trial) -> Future[Ending]:
        if (self._out / trial.folder / RESULT).exists():
            finished: Future[Ending] = Future()
            finished.set_result(self._ending(trial, {}))
            return finished
        self._queued += 1
        return self._threads.submit(self._work, trial)

    def _work(self, trial: Trial) -> Ending:
        answer = self._ask(
            {
                "job": trial.job.to_table(),
                "folder": str(trial.job.folder),
                "defaults": trial.job.defaults,
                "out": str(self._out / trial.folder),
                "device": self._device,
                "validate": trial.validate,
            }
        )
        ending = self._ending(trial, answer)
        with self._lock:
            self._check_open()
            self._done += 1
            for warning in answer.get("warnings", ()):
                if warning not in self._warned:
                    self._warned.add(warning)
                    log.warning("%s: %s", trial.name, warning)
            judged = judged_by(trial.job.data.task_name)
            outcome = ending.error or f"{judged.title} {judged.shown(ending.score(judged.key))}"
            log.info("[%d/%d] %s: %s", self._done, self._queued, trial.name, outcome)
        return ending

    def _ask(self, order: Mapping[str, Any]) -> dict[str, Any]:
        process = self._process()
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):  # the process has gone, and its exit code says how
            process.stdin.write(json.dumps(order).encode() + b"\n")
            process.stdin.flush()
            return dict(json.loads(process.stdout.readline()))
        _end([process])
        hint = " If memory ran out, lower --jobs." if process.returncode == -9 else ""
        return {"error": f"Its process ended with code {process.returncode}.{hint}"}

    def _process(self) -> subprocess.Popen[bytes]:
        with self._lock:
            self._check_open()
            process = self._processes.get(threading.get_ident())
            if process is None or process.poll() is not None:
                # In a group of its own, Ctrl-C reaches it once, by way of `close`.
                process = self._processes[threading.get_ident()] = subprocess.Popen(
                    [sys.executable, "-P", "-m", "unskew.comparison.worker"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    process_group=0,
                )
            return process

    def _ending(self, trial: Trial, answer: Mapping[str, Any]) -> Ending:
        folder, lr = self._out / trial.folder, None
        with suppress(OSError, KeyError, ValueError):
            train = tomllib.loads((folder / "job.toml").read_text("utf-8"))["train"]
            # `alone` leaves its defaults to each site, and writes only the keys that were given.
            lr = train.get("lr", Train().lr) if trial.job.method.name == "alone" else train["lr"]
        if (folder / RESULT).exists():
            return Ending(trial.folder, read_result(folder), lr)
        error = printable(" ".join(answer["error"].split()), 600)
        return Ending(trial.folder, None, lr, error, answer.get("bad_input", False))

    def _check_open(self) -> None:
        if self._closed:
            raise Stopped("The comparison was stopped.")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        _end(list(self._processes.values()))
        self._threads.shutdown()


def _end(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    try:
        for process in processes:
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
    finally:  # also on a second Ctrl-C
        for process in processes:
            assert process.stdout
            process.kill()
            process.wait()
            process.stdout.close()
