"""The two apps on Flower's Ray simulation, whose nodes know only their partition id.

The ServerApp deals the job's [simulation] into files and provisions kits, all inside the run folder. From
there on both sides run what they run on a SuperLink.
"""

from __future__ import annotations

import logging
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from flwr.app import Context
from flwr.serverapp import Grid

from unskew.client.runtime import node_app
from unskew.errors import InputError, RunError
from unskew.folders import read_json
from unskew.hosted import read_config
from unskew.job import Job
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.reports.page import leave_report
from unskew.server.app import RunConfig, check_start, hosted, run_to_the_end, runtime_venue
from unskew.server.run_folder import run_folder
from unskew.server.runtime_grid import RuntimeGrid
from unskew.server.serve import check_deployable, finished
from unskew.simulation.deal import deal
from unskew.simulation.write import INDEX, JOB, write_split

_DATA, _KITS = ".data", ".kits"


def _home(config: RunConfig) -> Path:
    return config.out.absolute() / "sites"


def _simulate(grid: Grid, run_config: Mapping[str, Any]) -> None:
    config = read_config(RunConfig, run_config, "run config")
    job, home = config.load_job(), _home(config)
    check_deployable(job)
    if job.simulation.attackers:
        raise InputError("Attackers need a view of the whole federation; use `unskew simulate` for them.")
    with run_folder(config.out, job, "ray") as folder:
        if finished(folder) is not None:
            return
        dealt = deal(job)
        if not folder.started:
            shutil.rmtree(home, ignore_errors=True)
        provision(home / _KITS, "localhost", list(write_split(job, home / _DATA, dealt=dealt)))
        folder.note(holdings=None if job.privacy.blind_server else dealt.holdings())
        del dealt
        served, kit = Job.load(home / _DATA / JOB), load_kit(home / _KITS / "server", "server")
        check_start(served, kit, config.device)
        sites = RuntimeGrid(grid, kit, folder.mark["id"], _give_up)
        venue = replace(runtime_venue(sites, served, kit, config.device), publish=leave_report)
        run_to_the_end(served, venue, folder)
        for scratch in (_DATA, _KITS):
            shutil.rmtree(home / scratch)


def _give_up(node: int, reason: str) -> NoReturn:
    """Nobody mends a simulated node, so waiting for it would never end."""
    raise RunError(f"A simulated node cannot take part: {reason.rstrip('.')}.")


def _node_config(context: Context) -> dict[str, Any]:
    config = read_config(RunConfig, context.run_config, "run config")
    home = _home(config)
    if not (home / _DATA / INDEX).exists():
        text = "it cannot see the run folder; give `out` as an absolute path that all of Ray's machines share"
        raise InputError(text, public=text)
    sites = list(read_json(home / _DATA / INDEX)["sites"].items())
    if (nodes := context.node_config.get("num-partitions")) != len(sites):
        text = f"the job has {len(sites)} sites and Flower simulates {nodes}; set num-supernodes={len(sites)}"
        raise InputError(text, public=text)
    name, file = sites[int(context.node_config["partition-id"])]
    model = Job.load(home / _DATA / JOB).model
    return {
        "kit": home / _KITS / name,
        "data": str(home / _DATA / file),
        "out": home / name,
        "device": config.device,
        "allow": model.name if model.is_factory else "",
        "min-sites": 1,
        "share-counts": True,
    }


server_app = hosted(_simulate)
client_app = node_app(_node_config, lambda config: Path(config.data).parent, logging.WARNING)
