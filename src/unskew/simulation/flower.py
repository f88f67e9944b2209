"""The two apps on Flower's Ray simulation, whose nodes know only their partition id.

The ServerApp deals the job's [simulation] into files and provisions kits, all inside the run folder. From
there on both sides run what they run on a SuperLink.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from flwr.app import Context
from flwr.serverapp import Grid

from unskew.base.folders import read_json
from unskew.client.runtime import node_app
from unskew.errors import InputError, RunError
from unskew.job.flower_config import read_config
from unskew.server.app import RunConfig, hosted, run_to_the_end, runtime_environment
from unskew.server.run.folder import run_folder
from unskew.server.serve import check_deployable, check_start, finished
from unskew.server.transport.runtime_grid import RuntimeGrid
from unskew.simulation.deal import deal
from unskew.simulation.site_folders import SiteFolders
from unskew.simulation.write import INDEX


def _simulate(grid: Grid, run_config: Mapping[str, Any]) -> None:
    config = read_config(RunConfig, run_config, "run config")
    job, folders = config.load_job(), SiteFolders(config.out)
    check_deployable(job)
    if job.simulation.attackers:
        raise InputError("Attackers need a view of the whole federation; use `unskew simulate` for them.")
    with run_folder(config.out, job, "ray") as folder:
        if finished(folder) is not None:
            return
        folders.write(folder.job, deal(folder.job), folder, "localhost")
        served, kit = folders.served_job().with_defaults(folder.job.defaults), folders.server_kit()
        check_start(served, kit, config.device)
        sites = RuntimeGrid(grid, kit, folder.mark["id"], _give_up)
        run_to_the_end(served, runtime_environment(sites, served, kit, config.device), folder)
        folders.clear()


def _give_up(node: int, reason: str) -> NoReturn:
    """Nobody mends a simulated node, so waiting for it would never end."""
    raise RunError(f"A simulated node cannot take part: {reason.rstrip('.')}.")


def _node_config(context: Context) -> dict[str, Any]:
    config = read_config(RunConfig, context.run_config, "run config")
    folders = SiteFolders(config.out)
    if not (folders.data / INDEX).exists():
        text = "it cannot see the run folder; give `out` as an absolute path that all of Ray's machines share"
        raise InputError(text, public=text)
    sites = list(read_json(folders.data / INDEX)["sites"].items())
    if (nodes := context.node_config.get("num-partitions")) != len(sites):
        text = f"the job has {len(sites)} sites and Flower simulates {nodes}; set num-supernodes={len(sites)}"
        raise InputError(text, public=text)
    name, file = sites[int(context.node_config["partition-id"])]
    job = folders.served_job()
    return {
        "kit": folders.kits / name,
        "data": str(folders.data / file),
        "out": folders.path / name,
        "device": config.device,
        "allow": ",".join(job.to_allow),
        "accept": job.hash,
        "min-sites": 1,
        "share-counts": True,
        "unguarded": True,
    }


server_app = hosted(_simulate)
client_app = node_app(_node_config, lambda config: Path(config.data).parent, logging.WARNING, simulated=True)
