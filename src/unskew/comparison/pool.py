"""Running simulations side by side in long-lived processes, each distinct one only once."""

from __future__ import annotations

import logging
import re
import threading
import tomllib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from loky import ProcessPoolExecutor, cpu_count
from loky.process_executor import TerminatedWorkerError

from unskew.base.folders import RESULT
from unskew.base.text import printable
from unskew.comparison import worker
from unskew.comparison.worker import WorkerReply
from unskew.errors import Stopped
from unskew.job import Job
from unskew.job.paths import respelt
from unskew.migrations.identities import fingerprint, may_keep
from unskew.strategies.train import Train
from unskew.tasks.measures import judged_by
from unskew.trained.result import read_result

log = logging.getLogger(__name__)

MOST_WORKERS = 8  # by default; each holds torch and the data
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1"
)


def default_workers() -> int:
    return min(int(cpu_count()), MOST_WORKERS)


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
class TrialOutcome:
    """How a trial ended: with a result, or with an error."""

    folder: str
    result: Mapping[str, Any] | None
    lr: float | None  # the rate that it settled on, if it got that far
    error: str = ""
    bad_input: bool = False

    @property
    def is_guarded(self) -> bool:
        return bool(self.result and self.result.get("privacy", {}).get("guarded"))

    def score(self, metric: str) -> float | None:
        return self.result.get(metric) if self.result else None


class Pool:
    def __init__(self, out: Path, workers: int, device: str, mark: Mapping[str, Any]) -> None:
        self._out, self._device, self._mark = out.absolute(), device, mark
        self._threads = ThreadPoolExecutor(workers)  # each waits on one process
        self._futures: dict[str, Future[TrialOutcome]] = {}
        self._executors: dict[int, ProcessPoolExecutor] = {}  # by thread
        self._lifeline, self._alive = Pipe(duplex=False)
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._closed, self._queued, self._done = False, 0, 0

    def run(self, trials: Sequence[Trial]) -> list[TrialOutcome]:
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

    def _submit(self, trial: Trial) -> Future[TrialOutcome]:
        if (self._out / trial.folder / RESULT).exists():
            finished: Future[TrialOutcome] = Future()
            finished.set_result(self._ending(trial, WorkerReply()))
            return finished
        self._queued += 1
        return self._threads.submit(self._work, trial)

    def _work(self, trial: Trial) -> TrialOutcome:
        answer = self._ask(trial)
        ending = self._ending(trial, answer)
        with self._lock:
            self._check_open()
            self._done += 1
            for warning in answer.warnings:
                if warning not in self._warned:
                    self._warned.add(warning)
                    log.warning("%s: %s", trial.name, warning)
            judged = judged_by(trial.job.data.task_name)
            outcome = ending.error or f"{judged.title} {judged.shown(ending.score(judged.key))}"
            log.info("[%d/%d] %s: %s", self._done, self._queued, trial.name, outcome)
        return ending

    def _ask(self, trial: Trial) -> WorkerReply:
        table, folder, defaults = trial.job.to_table(), trial.job.folder, trial.job.defaults
        order = self._out / trial.folder, self._device, trial.validate
        try:
            done: Future[WorkerReply] = self._executor().submit(
                worker.run, lambda: Job.from_table(table, folder).with_defaults(defaults), *order
            )
            return done.result()
        except TerminatedWorkerError as error:
            with self._lock:
                self._executors.pop(threading.get_ident()).shutdown()
            code = "".join(re.findall(r"\((-?\d+)\)}", str(error)))
            hint = " If memory ran out, lower --jobs." * (code == "-9")
            return WorkerReply(f"Its process ended with code {code or 'unknown'}.{hint}")

    def _executor(self) -> ProcessPoolExecutor:
        """Each thread has its own, since a process that dies takes its whole executor with it."""
        with self._lock:
            self._check_open()
            if (thread := threading.get_ident()) not in self._executors:
                self._executors[thread] = ProcessPoolExecutor(
                    1, initializer=worker.prepare, initargs=(self._lifeline,), env=_ONE_THREAD
                )
            return self._executors[thread]

    def _ending(self, trial: Trial, answer: WorkerReply) -> TrialOutcome:
        folder, lr = self._out / trial.folder, None
        with suppress(OSError, KeyError, ValueError):
            train = tomllib.loads((folder / "job.toml").read_text("utf-8"))["train"]
            # `alone` leaves its defaults to each site, and writes only the keys that were given.
            lr = train.get("lr", Train().lr) if trial.job.method.name == "alone" else train["lr"]
        if (folder / RESULT).exists():
            return TrialOutcome(trial.folder, read_result(folder), lr)
        error = printable(" ".join(answer.error.split()), 600)
        return TrialOutcome(trial.folder, None, lr, error, answer.bad_input)

    def _check_open(self) -> None:
        if self._closed:
            raise Stopped("The comparison was stopped.")

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._alive.close()
        try:
            self._threads.shutdown(cancel_futures=True)
        finally:  # also on a second Ctrl-C
            for executor in list(self._executors.values()):
                executor.shutdown(kill_workers=True)
