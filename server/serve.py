"""Running a job to its end in an environment, and the environment of real sites that dial in."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from unskew.data.read import read_test
from unskew.errors import InputError, RunError, Stopped, UnskewError
from unskew.job import Job
from unskew.job.settle import check_cohort
from unskew.kits.kit import Kit
from unskew.models.flat import pick_device
from unskew.server.run.folder import RunFolder, run_folder
from unskew.server.run.interrupt import deferred_signals
from unskew.server.run.run import Analysis, Environment, Publish, Run, Watch
from unskew.server.statistics import Statistics
from unskew.server.training.loop import Training
from unskew.server.training.model import try_early
from unskew.server.transport.grid import Outcome
from unskew.server.transport.grpc_grid import GrpcGrid, HubGrid

log = logging.getLogger(__name__)


def run_job(
    job: Job,
    env: Environment,
    folder: RunFolder,
    play: Callable[[Run], dict[str, Any]],
    check: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Set the run up and `play` it. However it ends, the sites hear whether to wait for a restart.

    `check` is called wherever the run can end, and may raise. By default it does so after a signal.
    """
    try:
        with nullcontext(check) if check else deferred_signals() as check_stop:
            return play(Run(job, env, folder, check_stop))
    except OSError as error:
        env.grid.close("paused")
        raise RunError(
            f"Cannot write {error.filename or folder.path}: {error.strerror or error}. The last checkpoint"
            " is kept; make room, and the same command resumes from it."
        ) from None
    except UnskewError as error:
        env.grid.close(*_parting(error, folder))
        raise
    except BaseException:
        env.grid.close("paused")
        raise


def _parting(error: UnskewError, folder: RunFolder) -> tuple[Outcome, str]:
    """Sites wait out what the server's operator can mend, and never hear the server's paths."""
    if isinstance(error, Stopped) or isinstance(error.__cause__, OSError):
        return "paused", ""
    if isinstance(error, RunError):
        return "failed", str(error)
    if folder.has_checkpoint:
        return "paused", ""
    return "failed", error.public or "the server's job does not fit the data"


def dialled_in(
    job: Job, kit: Kit, device: str, grid_for: Callable[..., HubGrid], allow: Sequence[str] = ()
) -> tuple[Environment, HubGrid]:
    """The environment of sites that dial in. The Grid opens once the job has passed the server's checks."""
    test = read_test(job.data, allow=[job.data.test or ""]) if job.has_test else None
    warned = try_early(job, test, pick_device(device), allow)
    breaches: deque[tuple[str, str]] = deque(maxlen=1000)
    grid = grid_for(on_reject=lambda site, reason: breaches.append((site, reason)))
    return Environment(
        grid, kit, test, kit.sites, kit.revoked, device, breaches=breaches, warned=warned, allow=allow
    ), grid


def listening(job: Job, kit: Kit, listen: str, out: Path, device: str, key: str = "") -> Environment:
    """The same, on a port that this run has to itself. With a `key`, standing sites can join it too."""
    own = partial(GrpcGrid, kit, listen, job_text=job.to_wire(), spool=out / ".spool", key=key)
    env, grid = dialled_in(job, kit, device, own)
    log.info("Listening on %s for job %s.", grid.hub.address, job.hash)
    return env


def to_the_end(watch: Watch) -> Callable[[Run], dict[str, Any]]:
    return lambda run: analysis_of(run).carry_out(watch)


def analysis_of(run: Run) -> Analysis:
    return Statistics(run) if run.job.analysis else Training(run)


def finished(folder: RunFolder) -> dict[str, Any] | None:
    if (result := folder.result()) is not None:
        log.info("%s already holds this run, finished. To run it again, choose another --out.", folder.path)
    return result


def check_deployable(job: Job) -> None:
    if job.method.loop.is_reference:
        raise InputError(
            f"{job.method.name} is a reference for simulations in one process; choose another method."
        )


def check_start(job: Job, kit: Kit, device: str) -> None:
    check_deployable(job)
    if not (sites := job.federation.sites or len(kit.sites())):
        raise InputError(
            "The server's kit lists no sites. Add some with `unskew provision`, and copy the new sites.json "
            "into the kit."
        )
    check_cohort(job, sites)
    pick_device(device)
    if warning := kit.expiry_warning():
        log.warning("%s", warning)


def serve(
    job: Job,
    kit: Kit,
    listen: str,
    out: Path,
    *,
    device: str = "auto",
    watch: Watch = lambda line: None,
    publish: Publish = lambda folder, result: None,
) -> dict[str, Any]:
    """Coordinate the job for the sites that dial in. Returns the result."""
    check_start(job, kit, device)
    with run_folder(out, job, "serve") as folder:
        if (result := finished(folder)) is not None:
            return result
        env = replace(
            listening(folder.job, kit, listen, out, device, folder.mark["id"][:12]), publish=publish
        )
        return run_job(folder.job, env, folder, to_the_end(watch))
