"""Small simulations for the tests of methods: a few sites with skewed 8x8 images, and what a run leaves."""

import itertools
import json
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import unskew
from unskew.errors import Stopped
from unskew.models.build import build_model
from unskew.models.flat import FlatModel

CLASSES = ["0", "1", "2"]
SKEWED = {"a": (12, 6, 2), "b": (14, 6, 0), "c": (2, 3, 5)}
EVEN = {"a": (8, 2, 2), "b": (2, 8, 2), "c": (2, 2, 8)}
TRAIN = {"lr": 0.05, "schedule": "constant", "batch_size": 8, "epochs": 1, "clip": 0.0, "weight_decay": 0.0}
_PATTERNS = np.random.default_rng(0).integers(80, 176, (len(CLASSES), 1, 8, 8))


def images(counts, seed):
    """Bytes, so that a job which lists its classes needs no census, the dearest part of a tiny run."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    return (_PATTERNS[y] + rng.normal(0, 40, (len(y), 1, 8, 8))).clip(0, 255).astype(np.uint8), y


def merged(table, changes):
    """`table` with `changes` laid over it, one section deep. None takes a key out."""
    result = dict(table)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(result.get(key), dict):
            value = {k: v for k, v in (result[key] | value).items() if v is not None}
        result[key] = value
    return {key: value for key, value in result.items() if value is not None}


def batch_sizes(monkeypatch):
    """A list that gets the number of rows of each gradient from now on."""
    sizes, bound = [], FlatModel.bound

    def noting(*arguments):
        gradient = bound(*arguments)
        return lambda x, *rest: sizes.append(len(x)) or gradient(x, *rest)

    monkeypatch.setattr(FlatModel, "bound", noting)
    return sizes


@dataclass
class Ran:
    job: unskew.Job
    folder: Path
    result: dict

    @property
    def weights(self):
        return load_file(self.folder / "model.safetensors")

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def notes(self):
        return json.loads((self.folder / "run.json").read_text())

    def fresh_model(self):
        """The model as it was before training."""
        job, schema = self.job, self.trained().schema
        shape, n_classes = schema.input_shape, len(schema.classes)
        return build_model(job.model, shape, n_classes, job.seed, allow=[job.model.name], folder=job.folder)

    def trained(self):
        return unskew.load(self.folder, allow=[self.job.model.name])

    def site_data(self):
        """Each site's inputs, scaled as the model gets them, and its labels."""
        schema, data = self.trained().schema, {}
        mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (schema.mean, schema.std))
        for path in self.job.data.source:
            with np.load(path) as stored:
                x = (torch.from_numpy(stored["x"]).float() - mean) / std
                data[Path(path).stem] = x, torch.from_numpy(stored["y"])
        return data


class Lab:
    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()
        shutil.copy(Path(__file__).with_name("nets.py"), folder)

    def job(self, method="fedavg", holdings=SKEWED, **changes):
        """Every setting that shapes training is given, so that no test depends on a default."""
        data = {
            "source": [
                self._file(name, counts, seed) for seed, (name, counts) in enumerate(holdings.items())
            ],
            "test": self._file("test", (20, 20, 20), 1000),
            "classes": CLASSES,
        }
        table = {"data": data, "model": {"name": "linear"}, "method": method, "train": TRAIN}
        table["privacy"] = {"guard": False}  # its noise would hide what the tests compare
        budget = {"evaluate_every": 1000} | ({} if "passes" in changes else {"rounds": 3})
        return unskew.Job.from_table(merged(table | budget, changes), self.folder)

    def run(self, method="fedavg", holdings=SKEWED, **changes):
        return self.simulate(self.job(method, holdings, **changes))

    def simulate(self, job, out=None, device="cpu", **options):
        out = out or self.out()
        return Ran(job, out, unskew.simulate(job, out, device=device, report=False, **options))

    def stopped(self, job, out, after):
        """Run until a Ctrl-C in round `after`. Returns the checkpoint's tensors."""

        def interrupt(line):
            if line["round"] == after:
                signal.raise_signal(signal.SIGINT)

        with pytest.raises(Stopped):
            self.simulate(job, out, watch=interrupt)
        return load_file(out / "checkpoint" / "state.safetensors")

    def out(self):
        return self.folder / f"run-{next(self._numbers)}"

    def _file(self, name, counts, seed):
        path = self.folder / "-".join(map(str, (seed, *counts))) / f"{name}.npz"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            x, y = images(counts, seed)
            np.savez(path, x=x, y=y)
        return str(path)


def assert_same(weights, expected, atol=1e-5):
    torch.testing.assert_close(dict(weights), dict(expected), atol=atol, rtol=1e-4 if atol else 0)


def distance(weights, other):
    return max(float((weights[key].double() - other[key].double()).abs().max()) for key in weights)
