"""A simulation with a real server, and a real `unskew join` for each site, on loopback."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from unskew.base.files import owner_only
from unskew.base.folders import RESULT
from unskew.errors import InputError, RunError
from unskew.job import Job
from unskew.job.settle import check_cohort
from unskew.models.flat import pick_device
from unskew.reports.page import leave_report
from unskew.server.run.folder import RunFolder, run_folder
from unskew.server.run.run import Watch
from unskew.server.serve import check_deployable, finished, listening, run_job, to_the_end
from unskew.server.transport.grpc_grid import GrpcGrid
from unskew.simulation.deal import deal
from unskew.simulation.site_folders import SiteFolders

MAX_PROCESSES = 64

# `unskew`, ending when its parent does: an orphan would dial for ever, and hold the folder of a resumed run.
_TETHERED = (
    "import os, runpy, threading;"
    "threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start();"
    "runpy.run_module('unskew', run_name='__main__')"
)


def simulate_processes(
    job: Job, out: Path, *, device: str = "auto", watch: Watch = lambda line: None
) -> dict[str, Any]:
    """The sites' logs and folders go under `out`/sites, and until the end so do their data and kits."""
    check_deployable(job)
    if job.simulation.attackers and not job.simulation.attack.flips_labels:
        raise InputError(
            "Attackers that forge updates must see the honest ones; drop --processes, or use label-flip."
        )
    pick_device(device)
    with run_folder(out, job, "processes") as folder, ExitStack() as stack:
        if (result := finished(folder)) is not None:
            return result
        folders = SiteFolders(out)
        files = _prepare(folder.job, folder, folders)
        served = folders.served_job().with_defaults(folder.job.defaults)
        env = listening(served, folders.server_kit(), "127.0.0.1:0", out, device)
        assert isinstance(env.grid, GrpcGrid)
        flags = [f"--server=127.0.0.1:{env.grid.port}", "--proxy=", f"--device={device}", "--no-alone"]
        flags += ["--share-counts", "--min-sites=1", *(f"--allow={name}" for name in served.to_allow)]
        flags += [f"--accept={served.hash}", "--unguarded"]
        flags.append("--no-report")  # the processes end with the run, so this one writes their pages
        sites = {name: _start(stack, folders, name, file, flags) for name, file in files.items()}
        env = replace(env, barred=lambda: _none_lost(sites, folders.path), publish=leave_report)
        result = run_job(served, env, folder, to_the_end(watch))
        folders.clear()
        for name in (name for name in sites if (folders.path / name / RESULT).exists()):
            leave_report(folders.path / name)
        return result


def _prepare(job: Job, folder: RunFolder, folders: SiteFolders) -> dict[str, Path]:
    dealt = deal(job)
    if len(dealt.sites) > MAX_PROCESSES:
        raise InputError(
            f"--processes starts at most {MAX_PROCESSES} sites, not {len(dealt.sites)}; drop it."
        )
    check_cohort(job, len(dealt.sites))
    return folders.write(job, dealt, folder, "127.0.0.1")


def _start(
    stack: ExitStack, folders: SiteFolders, name: str, data: Path, flags: list[str]
) -> subprocess.Popen[bytes]:
    own = [f"--kit={folders.kits / name}", f"--data={data}", f"--out={folders.path / name}"]
    with open(folders.path / f"{name}.log", "ab", opener=owner_only) as log:
        process = subprocess.Popen(
            [sys.executable, "-c", _TETHERED, "join", *own, *flags],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=data.parent,
            env={"OMP_NUM_THREADS": "1"}
            | dict(os.environ)
            | {"XDG_STATE_HOME": str(folders.kits / ".state")},
            start_new_session=True,  # Ctrl-C is for the server, which saves first
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def _none_lost(sites: Mapping[str, subprocess.Popen[bytes]], home: Path) -> frozenset[str]:
    """Nobody restarts these processes, so waiting for one that has failed would never end."""
    for name, process in sites.items():
        if process.poll():
            last = (home / f"{name}.log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"The process of {name} ended with code {process.returncode}: {last}")
    return frozenset()
