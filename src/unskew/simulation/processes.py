"""A simulation with a real server, and a real `unskew join` for each site, on loopback."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from unskew.data.read import read_test
from unskew.errors import InputError, RunError
from unskew.job import Job
from unskew.job.settle import check_cohort
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.server.grpc_grid import GrpcGrid
from unskew.server.run import Watch
from unskew.server.run_folder import run_folder
from unskew.server.serve import check_deployable, conduct, finished, to_the_end
from unskew.server.setup import Venue
from unskew.simulation.deal import deal
from unskew.simulation.write import JOB, write_split

MAX_PROCESSES = 64


def simulate_processes(
    job: Job, out: Path, *, device: str = "auto", watch: Watch = lambda line: None
) -> dict[str, Any]:
    """The sites' data, kits, logs and folders go under `out`/sites; the data and kits are removed at the end."""
    check_deployable(job)
    if job.simulation.attackers and not job.simulation.attack.flips_labels:
        raise InputError(
            "Attackers that forge updates must see the honest ones; drop --processes, or use label-flip."
        )
    with run_folder(out, job, "processes") as folder, ExitStack() as stack:
        if (result := finished(folder)) is not None:
            return result
        dealt, home = deal(job), out.absolute() / "sites"
        if len(dealt.sites) > MAX_PROCESSES:
            raise InputError(
                f"--processes starts at most {MAX_PROCESSES} sites, not {len(dealt.sites)}; drop it."
            )
        check_cohort(job, len(dealt.sites))
        if not folder.started:
            shutil.rmtree(home, ignore_errors=True)
        files = write_split(job, home / ".data", dealt=dealt)
        provision(home / ".kits", "127.0.0.1", list(files))
        folder.note(
            holdings=None if job.privacy.blind_server else dealt.holdings(), attackers=sorted(dealt.attackers)
        )
        served, kit = Job.load(home / ".data" / JOB), load_kit(home / ".kits" / "server", "server")
        grid = GrpcGrid(kit, "127.0.0.1:0", job_text=served.to_wire(), spool=out / ".spool")
        sites = {
            name: _start(stack, home, name, file, grid.port, job, device) for name, file in files.items()
        }
        test = read_test(served.data) if served.has_test else None
        venue = Venue(grid, kit, test, kit.sites, lambda: _none_lost(sites, home), device)
        result = conduct(served, venue, folder, to_the_end(watch))
        for process in sites.values():
            process.wait()
        for scratch in (".data", ".kits"):
            shutil.rmtree(home / scratch)
        return result


def _start(
    stack: ExitStack, home: Path, name: str, data: Path, port: int, job: Job, device: str
) -> subprocess.Popen[bytes]:
    command = [
        sys.executable,
        "-m",
        "unskew",
        "join",
        f"--kit={home / '.kits' / name}",
        f"--server=127.0.0.1:{port}",
    ]
    command += [
        f"--data={data}",
        f"--out={home / name}",
        f"--device={device}",
        "--share-counts",
        "--min-sites=1",
    ]
    command += ["--no-alone", *([f"--allow={job.model.name}"] if job.model.is_factory else [])]
    environment = (
        {"OMP_NUM_THREADS": "1"} | dict(os.environ) | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    )
    log = stack.enter_context((home / f"{name}.log").open("ab"))
    process = subprocess.Popen(command, stdout=log, stderr=log, cwd=data.parent, env=environment)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def _none_lost(sites: Mapping[str, subprocess.Popen[bytes]], home: Path) -> frozenset[str]:
    """Nobody restarts these processes, so waiting for one that has failed would never end."""
    for name, process in sites.items():
        if process.poll():
            last = (home / f"{name}.log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"The process of {name} ended with code {process.returncode}: {last}")
    return frozenset()
