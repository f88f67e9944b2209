"""Every Python name that the docs of 0.1 and 0.2 show, used as they show it."""

import csv
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

import unskew
from unskew import Job
from unskew.comparison import compare
from unskew.server.strategy import job_strategy
from unskew.server.transport.local_grid import LocalGrid
from unskew.simulation.deal import deal
from unskew.simulation.write import write_split
from unskew.strategies import FedAdam, FedAvg, FedAvgM, FedYogi, MethodStrategy, to_record, to_state_dict

TABLE = {"rounds": 2, "data": {"source": "north.csv", "label": "outcome"}, "model": {"name": "linear"}}
APPS = {
    "unskew.server.app:app": ServerApp,
    "unskew.client.runtime:app": ClientApp,
    "unskew.simulation.flower:server_app": ServerApp,
    "unskew.simulation.flower:client_app": ClientApp,
}


def jobs():
    job = Job.from_table(TABLE | {"method": "fedavg"}, base=Path.cwd()).with_overrides(["simulation.sites=3"])
    Path("mine.toml").write_text(job.to_toml())
    assert unskew.Job.load("mine.toml").hash == job.hash != Job.load("mine.toml", overrides=["seed=1"]).hash
    try:
        Job.from_table({"round": 1})
    except unskew.InputError as error:
        assert not isinstance(error, unskew.RunError)
        return job


def training(job):
    lines = []
    result = unskew.simulate(job, out="first", device="cpu", watch=lines.append, report=False)
    assert [line["round"] for line in lines] == [1, 2] and 0 <= result["accuracy"] <= 1
    assert unskew.simulate(job, validate=True, report=False)["rounds"] == 2
    # Its runs are finished already: a worker process would import torch again.
    found = compare(
        Job.load("comparison/job.toml"), ["fedavg"], "comparison", seeds=1, tune=False, yardsticks=[]
    )
    assert len(found["methods"]["fedavg"]["accuracy"]) == 1


def models():
    model = unskew.load("first", allow=["net:build"])
    with Path("north.csv").open() as file:
        rows = list(csv.DictReader(file))
    labels = [row.pop("outcome") for row in rows]
    assert model.classes == ("no", "yes") and isinstance(model.module, torch.nn.Module)
    assert model.predict_proba(rows).shape == (len(rows), 2)
    accuracy = np.mean(model.predict("north.csv") == labels)
    assert model.evaluate("north.csv")["accuracy"] == model.evaluate(rows, labels)["accuracy"] == accuracy
    model.export("first.onnx")
    assert Path("first.onnx").stat().st_size


def stock_app():
    app = ClientApp()

    @app.train()
    def train(message, context):
        weights = {name: tensor + 1 for name, tensor in to_state_dict(message.content["arrays"]).items()}
        content = {"arrays": to_record(weights), "metrics": MetricRecord({"num-examples": 5})}
        return Message(RecordDict(content), reply_to=message)

    shared = {"fraction_evaluate": 0, "fraction_train": 1.0, "min_train_nodes": 3, "seed": 1}
    checks = {"quorum": 3, "buffers": ["b*"], "max_examples": 10, "weighted_by_key": "num-examples"}
    for strategy in (
        MethodStrategy("fedavgm", rule="median", pre="nnm", tolerate=1, **shared, **checks),
        MethodStrategy("fedavg", optimizer="adam", weighting="uniform", **shared),
        FedAvg(**shared),
        FedAvgM(server_learning_rate=1.0, server_momentum=0.5, nesterov=False, **shared),
        FedAdam(eta=0.1, beta_1=0.9, beta_2=0.99, tau=0.001, **shared),
        FedYogi(eta=0.1, **shared),
    ):
        grid = LocalGrid(dict.fromkeys("abc", app))
        result = strategy.start(grid, ArrayRecord({key: torch.zeros(2) for key in "wb"}), num_rounds=1)
        assert (to_state_dict(result.arrays)["w"] > 0).all() and not any(strategy.rejected.values())


def own_server_app(job):
    files, node = write_split(job, Path("split")), import_module("unskew.client.runtime").app

    def site(name):
        config = {"kit": f"kits/{name}", "data": str(files[name]), "out": f"nodes/{name}"}

        def answer(message, context):
            message.metadata.group_id = "0" * 32
            return node(message, Context(1, context.node_id, config, RecordDict(), {}))

        return answer

    grid = LocalGrid({name: site(name) for name in files})
    with job_strategy(grid, Job.load("split/job.toml"), kit="kits/server", out="runs/mine") as strategy:
        strategy.start(grid, strategy.arrays, strategy.rounds_left, evaluate_fn=lambda number, arrays: None)
    assert unskew.load("runs/mine").classes == ("no", "yes")


for path, kind in APPS.items():
    module, name = path.split(":")
    assert isinstance(getattr(import_module(module), name), kind), path
mine = jobs()
training(mine)
models()
assert len(deal(mine).sites) == 3
stock_app()
own_server_app(mine)
