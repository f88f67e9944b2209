"""Flower apps with unskew's mod, and the same jobs for `unskew simulate`."""

import importlib.util
import shutil

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from safetensors.torch import load_file, save_file
from support.flower_jobs import EXAMPLES
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from unskew import Job, LocalGrid, simulate
from unskew.flower import prepare, unskew_mod
from unskew.strategies import to_record, to_state_dict

PAPERS = EXAMPLES / "papers"
RUN_CONFIG = {"local-epochs": 1}


def example():
    spec = importlib.util.spec_from_file_location("papers_app", PAPERS / "app.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def first_weights(net):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return net().state_dict()


def simulated(folder, loaders, start, table, secrets=None):
    """The weights of `unskew simulate` for the example's net, on these sites' rows."""
    shutil.copy(PAPERS / "app.py", folder / "papers_app.py")
    (folder / "net.py").write_text("from papers_app import Net\n\ndef build(*_):\n    return Net()\n")
    save_file(start, folder / "start.safetensors")
    for number, loader in enumerate(loaders):
        np.savez(folder / f"site-{number}.npz", **dict(zip("xy", loader.dataset.tensors, strict=True)))
    data = {"source": [f"site-{number}.npz" for number in range(len(loaders))], "raw": True, "holdout": 0.0}
    model = {"name": "net:build", "weights": "start.safetensors"}
    job = Job.from_table({"data": data | {"classes": list("0123456789")}, "model": model} | table, folder)
    simulate(job, folder / "simulated", device="cpu", report=False, secrets=secrets)
    return load_file(folder / "simulated" / "model.safetensors")


def gap(weights, other):
    assert weights.keys() == other.keys()
    return max(float((weights[name].double() - other[name].double()).abs().max()) for name in weights)


def blobs(partition, rows=24):
    """Four numbers a row. Partition p has the classes p and p + 1 of three."""
    y = (partition + torch.arange(rows) % 2) % 3
    noise = torch.randn(rows, 4, generator=torch.Generator().manual_seed(partition))
    return noise + 3 * nn.functional.one_hot(y, 4), y


def plain_loop(net, loader, criterion, optimizer):
    for x, y in loader:
        optimizer.zero_grad()
        criterion(net(x), y).backward()
        optimizer.step()


class SmallApp:
    """Each part of it can be replaced."""

    def __init__(self, **parts):
        self.net, self.criterion, self.loop = lambda: nn.Linear(4, 3), nn.CrossEntropyLoss(), plain_loop
        self.loader = lambda partition: DataLoader(TensorDataset(*blobs(partition)), 8, shuffle=True)
        self.optimizer, self.prepare = lambda net: torch.optim.Adam(net.parameters(), lr=9), prepare
        vars(self).update(parts)
        self.app = ClientApp(mods=[unskew_mod])
        self.app.train()(self.train)

    def train(self, message, context):
        net, loader = self.net(), self.loader(context.node_config["partition-id"])
        net.load_state_dict(message.content["arrays"].to_torch_state_dict())
        self.loop(net, *self.prepare(net, loader, self.criterion, self.optimizer(net)))
        metrics = MetricRecord({"secret": 0.123, "num-examples": len(loader.dataset)})
        return Message(
            RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=message
        )

    def result(self, strategy, rounds=1, grid=None, **more):
        grid = grid or LocalGrid(dict.fromkeys("abc", self.app))
        return strategy.start(grid, to_record(first_weights(self.net)), rounds, 60, ConfigRecord(), **more)

    def weights(self, strategy, rounds=1, grid=None):
        return to_state_dict(self.result(strategy, rounds, grid).arrays)
