"""The same trainings in bare PyTorch, pfl, ByzFL and Flower on Ray. Each returns its test accuracy.

All get their sites as ready-scaled float32 tensors in memory, use no DataLoader, and score only at the end.
"""

from __future__ import annotations

import math
import os
from functools import cache
from timeit import timeit
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from turns import Laps, family_cpu

Rows = tuple[Tensor, Tensor]


@cache
def load(data: str) -> tuple[list[Rows], Rows]:
    """The sites' rows and the test rows. Mapped, so that Ray's workers share them."""
    *sites, test = torch.load(data, mmap=True)
    return sites, test


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))


@torch.no_grad()
def accuracy(model: nn.Module, test: Rows) -> float:
    return float((model(test[0]).argmax(1) == test[1]).float().mean())


def _start(laps: Laps, data: str) -> tuple[list[Rows], Rows]:
    torch.manual_seed(0)
    laps.start()
    return load(data)


def _epoch(model: nn.Module, rows: Rows, batch: int, lr: float) -> None:
    (x, y), optimizer = rows, torch.optim.SGD(model.parameters(), lr)
    for chosen in torch.randperm(len(y)).split(batch):
        optimizer.zero_grad()
        cross_entropy(model(x.index_select(0, chosen)), y[chosen]).backward()
        optimizer.step()


def bare_fedavg(laps: Laps, data: str, cohort: int, batch: int, lr: float) -> float:
    (sites, test), model, local = _start(laps, data), mlp(), mlp()
    for _ in range(laps.rounds):
        total = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
        for site in torch.randperm(len(sites))[:cohort]:
            local.load_state_dict(model.state_dict())
            _epoch(local, sites[site], batch, lr)
            for name, value in local.state_dict().items():
                total[name].add_(value, alpha=1 / cohort)
        model.load_state_dict(total)
        laps.lap()
    return accuracy(model, test)


def products(laps: Laps, steps: int, batch: int) -> None:
    """Only the matrix products of so many steps of the mlp, which no float32 training can do without."""
    laps.start()
    weights = [layer.weight.detach() for layer in mlp()[::2]]
    gradients = [torch.empty_like(weight) for weight in weights]
    values = [torch.randn(batch, width) for width in (784, 200, 200, 10)]
    for _ in range(laps.rounds):
        for _ in range(steps):
            for layer, weight in enumerate(weights):
                torch.mm(values[layer], weight.T)
            for layer in (2, 1, 0):
                torch.mm(values[layer + 1].T, values[layer], out=gradients[layer])
                if layer:
                    torch.mm(values[layer + 1], weights[layer])
        laps.lap()


def bare_steps(laps: Laps, data: str, batch: int, lr: float, parts: int) -> float:
    """SGD with momentum on all the rows, each batch's gradient taken in so many parts."""
    (sites, test), model = _start(laps, data), mlp()
    x, y = (torch.cat(column) for column in zip(*sites, strict=True))
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    for _ in range(laps.rounds):
        optimizer.zero_grad()
        for chosen in torch.randint(len(y), (parts, batch // parts)):
            (cross_entropy(model(x.index_select(0, chosen)), y[chosen]) / parts).backward()
        optimizer.step()
        laps.lap()
    return accuracy(model, test)


def pfl_fedavg(laps: Laps, data: str, cohort: int, batch: int, lr: float) -> float:
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    class Lap(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            laps.lap()
            return False, Metrics()

    (sites, test), model = _start(laps, data), mlp()
    model.loss = lambda x, y: cross_entropy(model(x), y)
    model.metrics = lambda x, y: {"rows": Weighted.from_unweighted(len(y))}
    users = [Dataset(rows) for rows in sites]  # kept, since each caches its batches, which are not shuffled
    federation = FederatedDataset(users.__getitem__, get_user_sampler("random", list(range(len(users)))))
    FederatedAveraging().run(
        NNAlgorithmParams(laps.rounds, 10**9, cohort, None),
        SimulatedBackend(federation, None),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), 1.0)),
        NNTrainHyperParams(local_batch_size=batch, local_num_epochs=1, local_learning_rate=lr),
        NNEvalHyperParams(local_batch_size=None),
        [Lap()],
        send_metrics_to_platform=False,
    )
    return accuracy(model, test)


_actor_model = cache(mlp)


def _flower_train(message: Any, context: Any) -> Any:
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

    model, config = _actor_model(), message.content["config"]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    rows = load(config["data"])[0][context.node_config["partition-id"]]
    _epoch(model, rows, config["batch"], config["lr"])
    records = {"arrays": ArrayRecord(model.state_dict()), "m": MetricRecord({"num-examples": len(rows[1])})}
    return Message(RecordDict(records), reply_to=message)


def ray_fedavg(laps: Laps, data: str, cohort: int, batch: int, lr: float) -> float:
    """With an actor for each core, and a Grid that looks for replies every 10 ms instead of every 100."""
    from flwr.app import ArrayRecord, ConfigRecord
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    laps.cpu_clock = family_cpu
    (sites, test), model, server, client = _start(laps, data), mlp(), ServerApp(), ClientApp()
    client.train()(_flower_train)

    @server.main()
    def main(grid: Any, context: Any) -> None:
        grid.pull_interval = 0.01
        result = FedAvg(cohort / len(sites), 0.0, cohort, min_available_nodes=len(sites)).start(
            grid,
            ArrayRecord(model.state_dict()),
            laps.rounds,
            train_config=ConfigRecord({"data": data, "batch": batch, "lr": lr}),
            evaluate_fn=lambda number, arrays: laps.lap() if number else None,
        )
        model.load_state_dict(result.arrays.to_torch_state_dict())

    cores = {"client_resources": {"num_cpus": 1}, "init_args": {"num_cpus": len(os.sched_getaffinity(0))}}
    run_simulation(server, client, len(sites), backend_config=cores)
    return accuracy(model, test)


class _Batches(DataLoader):
    """Batches by indexing. ByzFL insists on the type."""

    def __init__(self, rows: Rows, size: int) -> None:
        self._rows, self._size = rows, size

    def __iter__(self) -> Any:
        x, y = self._rows
        for chosen in torch.randperm(len(y))[: len(y) - len(y) % self._size].split(self._size):
            yield x.index_select(0, chosen), y[chosen]


def _quicker_way(stage: Any, rows: Tensor) -> Any:
    """ByzFL's rules take tensors or arrays, and which is quicker differs from rule to rule."""

    def on_arrays(vectors: Any) -> Tensor:
        return torch.from_numpy(stage(np.asarray(vectors)))

    return min(stage, on_arrays, key=lambda way: min(timeit(lambda: way(rows), number=1) for _ in range(3)))


def byzfl_wola(laps: Laps, data: str, attackers: int, batch: int, lr: float) -> float:
    """ByzFL's clients, server, attack and rules, with WoLA's loss put into the clients."""
    import byzfl
    from byzfl.fed_framework import models

    (sites, test), models.mlp = _start(laps, data), mlp
    common = {"model_name": "mlp", "device": "cpu", "optimizer_name": "SGD", "learning_rate": lr}
    common |= {"weight_decay": 0.0, "milestones": [], "learning_rate_decay": 1.0}
    rules = {"aggregator_info": {"name": "TrMean", "parameters": {"f": attackers}}}
    rules["pre_agg_list"] = [{"name": "NNM", "parameters": {"f": attackers}}]
    server = byzfl.Server(common | rules | {"test_loader": _Batches(test, batch)})
    defence, trial = server.robust_aggregator, torch.randn(len(sites) + attackers, 200_000)
    defence.pre_agg_list = [_quicker_way(defence.pre_agg_list[0], trial)]
    defence.aggregator = _quicker_way(defence.aggregator, trial)
    common |= {"loss_name": "CrossEntropyLoss", "LabelFlipping": False, "nb_labels": 10, "momentum": 0.9}
    common |= {"store_per_client_metrics": False}
    clients = [byzfl.Client(common | {"training_dataloader": _Batches(rows, batch)}) for rows in sites]
    for client, (_, y) in zip(clients, sites, strict=True):
        weight = 0.1 / (y.bincount(minlength=10) / len(y) + 0.001)
        client.criterion = lambda z, y, weight=weight: cross_entropy(z, y, weight, reduction="sum") / len(y)
    liars = byzfl.ByzantineClient({"name": "SignFlipping", "f": attackers, "parameters": {}})
    for step in range(laps.rounds):
        server.optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / laps.rounds)) / 2
        for client in clients:
            client.set_model_state(server.get_dict_parameters())
            client.compute_gradients()
        honest = [client.get_flat_gradients_with_momentum() for client in clients]
        server.update_model_with_gradients(torch.stack(honest + liars.apply_attack(honest)))
        laps.lap()
    return accuracy(server.model, test)
