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

from unskew.client.runtime import node_app
from unskew.errors import InputError, RunError
from unskew.folders import read_json
from unskew.hosted import read_config
from unskew.server.app import RunConfig, hosted, run_to_the_end, runtime_venue
from unskew.server.run_folder import run_folder
from unskew.server.runtime_grid import RuntimeGrid
from unskew.server.serve import check_deployable, check_start, finished
from unskew.simulation.deal import deal
from unskew.simulation.premises import Premises
from unskew.simulation.write import INDEX


def _simulate(grid: Grid, run_config: Mapping[str, Any]) -> None:
    config = read_config(RunConfig, run_config, "run config")
    job, premises = config.load_job(), Premises(config.out)
    check_deployable(job)
    if job.simulation.attackers:
        raise InputError("Attackers need a view of the whole federation; use `unskew simulate` for them.")
    with run_folder(config.out, job, "ray") as folder:
        if finished(folder) is not None:
            return
        premises.furnish(job, deal(job), folder, "localhost")
        served, kit = premises.served_job(), premises.server_kit()
        check_start(served, kit, config.device)
        sites = RuntimeGrid(grid, kit, folder.mark["id"], _give_up)
        run_to_the_end(served, runtime_venue(sites, served, kit, config.device), folder)
        premises.clear()


def _give_up(node: int, reason: str) -> NoReturn:
    """Nobody mends a simulated node, so waiting for it would never end."""
    raise RunError(f"A simulated node cannot take part: {reason.rstrip('.')}.")


def _node_config(context: Context) -> dict[str, Any]:
    config = read_config(RunConfig, context.run_config, "run config")
    premises = Premises(config.out)
    if not (premises.data / INDEX).exists():
        text = "it cannot see the run folder; give `out` as an absolute path that all of Ray's machines share"
        raise InputError(text, public=text)
    sites = list(read_json(premises.data / INDEX)["sites"].items())
    if (nodes := context.node_config.get("num-partitions")) != len(sites):
        text = f"the job has {len(sites)} sites and Flower simulates {nodes}; set num-supernodes={len(sites)}"
        raise InputError(text, public=text)
    name, file = sites[int(context.node_config["partition-id"])]
    model = premises.served_job().model
    return {
        "kit": premises.kits / name,
        "data": str(premises.data / file),
        "out": premises.path / name,
        "device": config.device,
        "allow": model.name if model.is_factory else "",
        "min-sites": 1,
        "share-counts": True,
    }


server_app = hosted(_simulate)
client_app = node_app(_node_config, lambda config: Path(config.data).parent, logging.WARNING)
