"""The example job for Flower's runtime, laid out for real sites, and its simulation to compare with."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from unskew import Job, simulate
from unskew.base.store import FolderStore
from unskew.kits.provision import provision
from unskew.simulation.write import write_split

EXAMPLES = Path(__file__).parents[2] / "examples" / "flower"
JOB = EXAMPLES / "job.toml"


class Deployment:
    def __init__(self, folder, *overrides):
        self.folder, self.job = folder, Job.load(JOB, overrides)
        files = write_split(self.job, folder / "data")
        provision(folder / "kits", "localhost", list(files))
        self.node_configs = [
            {"kit": str(folder / "kits" / name), "data": str(file), "out": str(folder / name)}
            for name, file in files.items()
        ]
        places = {"job": "data/job.toml", "kit": "kits/server", "out": "run"}
        self.run_config = {key: str(folder / place) for key, place in places.items()}


def distance_from_simulation(job, scratch, *runs):
    """The largest difference between any weight of these folders' models and the simulation's.

    That has the secrets of the sites whose folders are in `scratch`, and so their noise.
    """
    states = {state.parts[-3]: FolderStore(state) for state in scratch.glob("site-*/*/state")}
    secrets = {site: state["secret"] for site, state in states.items() if "secret" in state}
    simulate(job, scratch / "simulation", device="cpu", secrets=secrets)
    expected = load_file(scratch / "simulation" / "model.safetensors")
    models = [load_file(run / "model.safetensors") for run in runs]
    assert all(model.keys() == expected.keys() for model in models)
    return (
        torch.stack([(m[name] - w).abs().max() for m in models for name, w in expected.items()]).max().item()
    )
