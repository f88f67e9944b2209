"""Running the queue's jobs one at a time. Nothing that goes wrong in a job reaches beyond it."""

from __future__ import annotations

import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from unskew import migrations
from unskew.base.files import full_disk_behind
from unskew.base.folders import RESULT, read_json
from unskew.base.text import listed, printable
from unskew.errors import RunError, Stopped, UnskewError
from unskew.job.settle import check_cohort
from unskew.protos.parcels import MODEL, folder_of
from unskew.protos.standing_pb2 import Offer
from unskew.secagg.roster import SumFailed
from unskew.server.run.folder import MARK, run_folder
from unskew.server.run.run import Publish
from unskew.server.serve import dialled_in, run_job, to_the_end
from unskew.server.standing.active_run import ActiveRun, Cancelled, StepAside, scores_in
from unskew.server.standing.agenda import Agenda
from unskew.server.standing.evaluation import evaluate
from unskew.server.standing.lineup import Lineup
from unskew.server.standing.queue import Queue, QueuedJob, serial_of
from unskew.server.standing.work import Permissions, Work
from unskew.server.transport.grpc_grid import HubGrid
from unskew.server.transport.hub import Hub

log = logging.getLogger(__name__)

MOST_CRASHES = 20  # of the server, at one place in one job
FULL_DISK_SECONDS = 10.0
_UNSHOWN = {
    "format",
    "job",
    "only",
    "running",
    "standing",
    "summed",
    "attempt",
    "errors",
    "crashes",
    "ending",
}


class Runner:
    def __init__(
        self, hub: Hub, queue: Queue, allowance: Permissions, out: Path, device: str, publish: Publish
    ) -> None:
        self.hub, self.queue, self.allowance, self.out = hub, queue, allowance, out
        self.agenda = Agenda(hub, queue, allowance, out)
        self.active: ActiveRun | None = None
        self._in_hand: str | None = None
        self._obstacle = ""  # what keeps the server itself from going on
        self._device, self._publish = device, publish

    def run(self, stop: Callable[[], None]) -> NoReturn:
        """Until `stop` raises."""
        while True:
            stop()
            if (id_ := self.agenda.next_job()) is None:
                self.agenda.news.wait(0.2)
                self.agenda.news.clear()
                continue
            self._in_hand = id_
            try:
                self._take(id_, stop)
            except StepAside:
                pass
            except OSError as error:
                self._wait_for_room(id_, error, stop)
            self.active = None
            self.agenda.announce()
            self.queue.tidy(id_)
            gc.collect()  # or a run's model and rows, held in cycles, would stay for several jobs

    def _wait_for_room(self, id_: str, error: OSError, stop: Callable[[], None]) -> None:
        self._obstacle = f"it cannot write to its disk ({error.strerror or error})"
        log.warning("The server waits, since %s. No job is lost.", self._obstacle)
        end = time.monotonic() + FULL_DISK_SECONDS
        while time.monotonic() < end and self.queue[id_].ending is None:
            stop()
            time.sleep(0.2)
        self._obstacle = ""

    def _take(self, id_: str, stop: Callable[[], None]) -> None:
        self.agenda.announce()
        lineup, work = self.agenda.lineup(id_), self.agenda.work(id_)
        if work is None:  # cancelled just now
            return
        if isinstance(work, UnskewError):
            self.queue.end(id_, "failed", str(work))
        elif lineup is not None:
            if error := _failure(partial(self._play, lineup, work, stop)):
                self.queue.update(id_, errors=self.queue[id_].errors | {lineup.key: error})
            elif self.active is not None:
                self.queue.update(id_, slowest=self.active.slowest())
        elif error := _failure(partial(self._conclude, self.queue[id_], work)):
            self.queue.end(id_, "failed", error)

    def _conclude(self, record: QueuedJob, work: Work) -> None:
        if work.comparison is not None:
            errors = {key.partition(".")[2]: error for key, error in record.errors.items()}
            self.queue.end(record.id, "done", work.comparison.conclude(self.out / record.id, errors))
        elif record.errors:
            self.queue.end(record.id, "failed", record.errors[record.id])
        else:
            result = read_json(self.out / record.id / RESULT)
            reason = _scored(record.id, result) if work.model else _undelivered(self.out / record.id)
            self.queue.end(record.id, "done", reason, scores=scores_in(result))

    def _play(self, lineup: Lineup, work: Work, stop: Callable[[], None]) -> None:
        id_, key = lineup.id, lineup.key
        if lineup.is_whole_again():
            log.info("Job %s has its sites back, and needs no approval to go on without them.", key)
            lineup.attempt_again()
            self.agenda.announce()
        log.info("Job %s: %s, from %s.", key, printable(work.title), self.queue[id_].operator)
        if self.hub.kit.is_replaced():
            log.warning("The server's kit has changed. Restart the server, which still uses the old one.")
        elif warning := self.hub.kit.expiry_warning():
            log.warning("%s", warning)
        self.active = active = ActiveRun(self.hub, self.queue, self.agenda, lineup, stop)
        offer = Offer(key=key, job=work.wires[key.partition(".")[2]], model=work.model)
        try:
            if work.model:
                grid = HubGrid(self.hub, offer)
                active.gather(grid)
                model, out = self.queue.inputs(id_) / MODEL, folder_of(self.out, key)
                evaluate(active, grid, self.hub.kit, model, out, self._publish)
                grid.close("done")
            else:
                try:
                    self._train(active, offer)
                except SumFailed:
                    lineup.settle()  # raises if a site has refused since the last look, which is the cause
                    raise
        except UnskewError as error:  # the sites never hear the server's paths
            if active.grid is not None and isinstance(error, RunError):
                active.grid.close("failed", str(error))
            raise
        finally:
            active.release()

    def _train(self, active: ActiveRun, offer: Offer) -> None:
        kit, path = self.hub.kit, folder_of(self.out, active.key)
        with run_folder(path, active.job, "serve") as folder:
            with self._counting_crashes(active.id, path):
                grid_for = partial(HubGrid, self.hub, offer)
                env, grid = dialled_in(folder.job, kit, self._device, grid_for, self.allowance.code)
                active.grid = grid
            active.gather(grid)
            check_cohort(folder.job, len(active.sites))
            terms = folder.job.federation.model_copy(update={"sites": None})  # they are chosen
            job = folder.job.model_copy(update={"federation": terms})
            env = replace(env, expected=lambda: active.sites, barred=active.barred, publish=self._publish)
            stay = self.queue[active.id].standing == active.sites
            env = replace(env, watch_trial=active.hear, sites_stay=stay)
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
        shown = record.model_dump(exclude=_UNSHOWN) | {"resumable": record.is_resumable}
        shown = {"id": record.id, "state": record.ending or "queued", "waits_for": {}} | shown
        if record.ending is not None:
            return shown
        if (active := self.active) is not None and active.id == record.id:
            shown |= active.describe()
        elif record.id != self._in_hand:
            is_passed = record.started or serial_of(record.id) < serial_of(self._in_hand or "")
            if is_passed and (lineup := self.agenda.lineup(record.id)) and (awaited := lineup.awaited()):
                shown |= {"state": "waiting", "waits_for": awaited}
        elif record.started:
            shown["state"] = "running"
        if self._obstacle and record.id == self._in_hand:
            shown |= {"state": "waiting", "waits_for": {"server": self._obstacle}}
        return shown


def _undelivered(folder: Path) -> str:
    missed = migrations.read("run", folder / MARK).get("without_model")
    return f"{listed(missed)} may not have the model; if not, send them a copy." if missed else ""


def _scored(id_: str, result: Mapping[str, Any]) -> str:
    if not (rows := result["scored_on"].rstrip(".")).startswith("nothing"):
        return f"Scored on {rows}."
    return (
        f"Scored at {listed(result['sites'])}; a site's scores are in its own {id_}/{RESULT}."
        f" No scores are pooled{rows.removeprefix('nothing')}."
    )


def _failure(action: Callable[[], None]) -> str:
    """Why it failed; empty if it did not."""
    try:
        action()
    except Stopped:
        raise
    except Cancelled:
        pass
    except Exception as error:
        if cause := full_disk_behind(error):
            raise OSError(cause.errno, cause.strerror or str(cause)) from None
        if isinstance(error, UnskewError):
            return str(error)
        log.error("The job met an error", exc_info=error)
        return f"{type(error).__name__}: {printable(str(error), 300)} (the server's log has the details)"
    return ""
