"""Running the queue's jobs one after another. Nothing that goes wrong in a job reaches beyond it."""

from __future__ import annotations

import errno
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from unskew.base.folders import RESULT, read_json
from unskew.base.text import listed, printable
from unskew.errors import RunError, Stopped, UnskewError
from unskew.job.settle import check_cohort
from unskew.protos.parcels import MODEL, folder_of
from unskew.protos.standing_pb2 import Offer
from unskew.server.run.folder import run_folder
from unskew.server.run.run import Publish
from unskew.server.serve import dialled_in, run_job, to_the_end
from unskew.server.standing.active_run import ActiveRun, Cancelled, invited, scores_in
from unskew.server.standing.evaluation import evaluate
from unskew.server.standing.queue import Queue, QueuedJob
from unskew.server.standing.work import MOST_RUNS, Permissions, Work
from unskew.server.transport.grpc_grid import HubGrid
from unskew.server.transport.hub import Hub

log = logging.getLogger(__name__)

MOST_CRASHES = 20  # of the server, at one place in one job
FULL_DISK_SECONDS = 10.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Runner:
    def __init__(
        self, hub: Hub, queue: Queue, allowance: Permissions, out: Path, device: str, publish: Publish
    ) -> None:
        self.hub, self.queue, self.allowance, self.out = hub, queue, allowance, out
        self.active: ActiveRun | None = None
        self.obstacle = ""  # what keeps the server itself from going on
        self._device, self._publish = device, publish
        self._works: dict[str, Work | UnskewError] = {}  # of the unfinished jobs
        self._lock, self._news = threading.RLock(), threading.Event()

    def announce(self) -> None:
        """Bring the offers to the sites up to date with the queue. From any thread."""
        with self._lock:
            records = self.queue.unfinished()
            self._works = {r.id: self._works.get(r.id) or self._checked(r) for r in records}
            offers: list[Offer] = []
            for record in records:
                if len(offers) < MOST_RUNS:
                    offers += self._offers(record)
            self.hub.board.post(offers)
        self._news.set()

    def _checked(self, record: QueuedJob) -> Work | UnskewError:
        try:
            return self.allowance.work(record, self.queue.inputs(record.id))
        except UnskewError as error:
            return error.with_traceback(None)
        except Exception as error:  # or this job would keep the server from starting
            return RunError(f"It cannot be read back: {type(error).__name__}: {printable(str(error))}")

    def _offers(self, record: QueuedJob) -> Iterator[Offer]:
        if not isinstance(work := self._works[record.id], Work):
            return
        for name, key in self._open_runs(record, work).items():
            is_settled = record.sites or work.runs[name].federation.sites is None
            sites = sorted(invited(record, self.hub)) if is_settled else []
            if (active := self.active) is not None and active.key == key and active.sites:
                sites = list(active.sites)
            yield Offer(
                key=key, job=work.wires[name], model=work.model, operator=record.operator, sites=sites
            )

    def _open_runs(self, record: QueuedJob, work: Work) -> dict[str, str]:
        """The keys of those that have not ended, by name."""
        keys = {name: f"{record.id}.{name}".rstrip(".") for name in work.runs}
        ended = {key for key in keys.values() if (folder_of(self.out, key) / RESULT).exists()}
        return {name: key for name, key in keys.items() if key not in ended and key not in record.errors}

    def run(self, stop: Callable[[], None]) -> NoReturn:
        """Until `stop` raises."""
        while True:
            stop()
            if not (records := self.queue.unfinished()):
                self._news.wait(0.2)
                self._news.clear()
                continue
            try:
                self._take(records[0].id, stop)
            except (OSError, _DiskFull) as error:
                self._wait_for_room(error, stop)
            self.active = None
            self.announce()
            self.queue.tidy(records[0].id)
            gc.collect()  # or a run's model and rows, held in cycles, would stay for several jobs

    def _wait_for_room(self, error: Exception, stop: Callable[[], None]) -> None:
        self.obstacle = f"it cannot write to its disk ({getattr(error, 'strerror', None) or error})"
        log.warning("The server waits, since %s. No job is lost.", self.obstacle)
        end = time.monotonic() + FULL_DISK_SECONDS
        while time.monotonic() < end:
            stop()
            time.sleep(0.2)
        self.obstacle = ""

    def _take(self, id_: str, stop: Callable[[], None]) -> None:
        with self._lock:
            self.announce()
            if (work := self._works.get(id_)) is None:  # cancelled just now
                return
        record = self.queue[id_]
        if isinstance(work, UnskewError):
            self.queue.end(id_, "failed", str(work))
        elif runs := self._open_runs(record, work):
            name, key = next(iter(runs.items()))
            if error := _failure(partial(self._play, id_, key, work, name, stop)):
                self.queue.update(id_, errors=self.queue[id_].errors | {key: error})
            elif self.active is not None:
                self.queue.update(id_, slowest=self.active.slowest())
        elif error := _failure(partial(self._conclude, record, work)):
            self.queue.end(id_, "failed", error)

    def _conclude(self, record: QueuedJob, work: Work) -> None:
        if work.comparison is not None:
            errors = {key.partition(".")[2]: error for key, error in record.errors.items()}
            self.queue.end(record.id, "done", work.comparison.conclude(self.out / record.id, errors))
        elif record.errors:
            self.queue.end(record.id, "failed", record.errors[record.id])
        else:
            result = read_json(self.out / record.id / RESULT)
            reason = _scored(record.id, result) if work.model else ""
            self.queue.end(record.id, "done", reason, scores=scores_in(result))

    def _play(self, id_: str, key: str, work: Work, name: str, stop: Callable[[], None]) -> None:
        log.info("Job %s: %s, from %s.", key, printable(work.title), self.queue[id_].operator)
        if self.hub.kit.is_replaced():
            log.warning("The server's kit has changed. Restart the server, which still uses the old one.")
        elif warning := self.hub.kit.expiry_warning():
            log.warning("%s", warning)
        self.active = active = ActiveRun(self.hub, self.queue, id_, key, work.runs[name], stop)
        offer = Offer(key=key, job=work.wires[name], model=work.model)
        try:
            if work.model:
                grid = HubGrid(self.hub, offer)
                active.gather(grid, self.announce)
                evaluate(active, grid, self.hub.kit, self.queue.inputs(id_) / MODEL, folder_of(self.out, key))
                grid.close("done")
            else:
                self._train(active, offer)
        except UnskewError as error:  # the sites never hear the server's paths
            if active.grid is not None and isinstance(error, RunError):
                active.grid.close("failed", str(error))
            raise
        finally:
            if active.grid is not None:
                active.grid.close("paused")

    def _train(self, active: ActiveRun, offer: Offer) -> None:
        kit, path = self.hub.kit, folder_of(self.out, active.key)
        with run_folder(path, active.job, "serve") as folder:
            with self._counting_crashes(active.id, path):
                grid_for = partial(HubGrid, self.hub, offer)
                env, grid = dialled_in(folder.job, kit, self._device, grid_for, self.allowance.code)
                active.grid = grid
            active.gather(grid, self.announce)
            check_cohort(folder.job, len(active.sites))
            terms = folder.job.federation.model_copy(update={"sites": None})  # they are chosen
            job = folder.job.model_copy(update={"federation": terms})
            env = replace(env, expected=lambda: active.sites, barred=active.barred, publish=self._publish)
            env = replace(env, watch_trial=active.hear)
            with self._counting_crashes(active.id, path, last=True):
                run_job(job, env, folder, to_the_end(active.hear), active.check)

    @contextmanager
    def _counting_crashes(self, id_: str, path: Path, *, last: bool = False) -> Iterator[None]:
        """A job that ends the process, as by using up the memory, would do so after every restart."""
        count, before = self.queue[id_].crashes
        place = sum(metrics.stat().st_size for metrics in path.rglob("metrics.jsonl"))  # with auto's trials'
        count = count if place <= before else 0
        if count >= MOST_CRASHES:
            raise RunError(
                f"The server died {count} times at the same place in this job. It may lack the memory for it."
            )
        self.queue.update(id_, crashes=(count + 1, max(place, before)))
        try:
            yield
        finally:
            self.queue.update(id_, crashes=(0, 0) if last else (count, max(place, before)))

    def describe(self, record: QueuedJob) -> Mapping[str, Any]:
        """A job, as `status` shows it. From any thread."""
        shown = record.model_dump(exclude={"format", "job", "only", "running", "errors", "crashes", "ending"})
        shown = {"id": record.id, "state": record.ending or "queued", "waits_for": {}} | shown
        if record.ending is None and (active := self.active) is not None and active.id == record.id:
            shown |= active.describe()
            if self.obstacle:
                shown |= {"state": "waiting", "waits_for": {"server": self.obstacle}}
        elif record.ending is None and record.started:
            shown["state"] = "running"
        return shown


def _scored(id_: str, result: Mapping[str, Any]) -> str:
    if not (rows := result["scored_on"].rstrip(".")).startswith("nothing"):
        return f"Scored on {rows}."
    return (
        f"Scored at {listed(result['sites'])}; a site's scores are in its own {id_}/{RESULT}."
        f" No scores are pooled{rows.removeprefix('nothing')}."
    )


class _DiskFull(Exception):
    pass


def _failure(action: Callable[[], None]) -> str:
    """Why it failed; empty if it did not."""
    try:
        action()
    except Stopped:
        raise
    except Cancelled:
        pass
    except Exception as error:
        for cause in (error, error.__cause__, error.__context__):
            # safetensors gives no number, and `run_job` makes a RunError of that
            if isinstance(cause, OSError) and (
                cause.errno in _NO_ROOM if cause.errno else type(error) is RunError
            ):
                raise _DiskFull(cause.strerror or str(cause)) from None
        if isinstance(error, UnskewError):
            return str(error)
        log.error("The job met an error", exc_info=error)
        return f"{type(error).__name__}: {printable(str(error), 300)} (the server's log has the details)"
    return ""
