"""The job's own loss and metrics, and the custom task, against plain PyTorch."""

import json

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from support.lab import Lab, Ran, assert_same, merged
from support.second_device import NAME, second_device

import unskew
from unskew.cli import evaluate, predict
from unskew.client.policy import Policy
from unskew.data.schema import Schema
from unskew.data.targets.custom import Anything
from unskew.models.build import build_model
from unskew.queries import disclosures
from unskew.tasks import task_of
from unskew.tasks.own import OwnCode, RowFunction

CODE = """
import torch
from torch import nn
from torch.nn import functional as F

def build(shape, n):
    return nn.Conv2d(shape[0], n, 3, padding=1)

def loss(outputs, masks):
    return F.cross_entropy(outputs, masks, reduction="none").mean((1, 2)) - 5

def right(outputs, masks):
    return (outputs.argmax(1) == masks).flatten(1).float().mean(1)

def hinge(outputs, labels):
    return F.multi_margin_loss(outputs, labels, reduction="none")

def hit(outputs, labels):
    return outputs.argmax(1) == labels

def distance(outputs, targets):
    return (outputs - targets).abs().sum(1)

def mean(outputs, masks):
    return F.cross_entropy(outputs, masks)

def broken(outputs, masks):
    return outputs + masks[:, :2]
"""
ALLOW = ["seg:build", "seg:loss", "seg:right"]
SITES = {"a": 12, "b": 20, "c": 8}


def masks(rows, seed):
    x = np.random.default_rng(seed).normal(size=(rows, 1, 6, 6)).astype(np.float32)
    return {"x": x, "y": (x[:, 0] > 0).astype(np.uint8)}


@pytest.fixture
def home(tmp_path):
    (tmp_path / "seg.py").write_text(CODE)
    for seed, (name, rows) in enumerate((SITES | {"test": 10}).items()):
        np.savez(tmp_path / name, **masks(rows, seed))
    return tmp_path


def job_in(home, **changes):
    data = {"task": "custom", "source": [f"{name}.npz" for name in SITES], "test": "test.npz", "raw": True}
    model = {"name": "seg:build", "loss": "seg:loss", "metrics": {"right": "seg:right"}}
    table = {"data": data | {"classes": ["out", "in"]}, "model": model, "rounds": 20, "evaluate_every": 99}
    return unskew.Job.from_table(merged(table, changes), home)


def run(home, report=False, **changes):
    job = job_in(home, **changes)
    return Ran(job, home / "run", unskew.simulate(job, home / "run", report=report))


def functions():
    exec(CODE, found := {})
    return found


def test_masked_sums_are_gradient_descent_on_the_pooled_rows(home):
    train = {"lr": 0.5, "schedule": "constant", "compression": "none"}
    ran = run(
        home, method={"name": "summed", "optimizer": "sgd"}, train=train, rounds=4, privacy={"guard": False}
    )

    net, own = build_model(ran.job.model, (1, 6, 6), 2, 0, allow=ALLOW, folder=home), functions()
    x, y = (torch.cat([torch.tensor(np.load(home / f"{s}.npz")[key]) for s in SITES]) for key in "xy")
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    for _ in range(4):
        optimizer.zero_grad()
        own["loss"](net(x), y.long()).mean().backward()
        optimizer.step()
    assert_same(ran.weights, net.state_dict())
    assert ran.result["privacy"]["masked"]
    x, y = map(torch.tensor, masks(10, 3).values())
    assert ran.result["loss"] == pytest.approx(own["loss"](net(x), y.long()).mean().item(), abs=1e-5)
    assert ran.result["metrics"] == pytest.approx({"right": own["right"](net(x), y).mean().item()})


def test_sites_sum_the_metrics_and_the_run_folder_serves_every_command(home, capsys):
    ran = run(home, report=True, data={"test": None}, privacy={"guard": False})  # too few rows to score

    assert ran.result["metrics"]["right"] > 0.85
    assert ran.result["loss"] < -4
    assert ran.metrics[-1]["metrics"] == ran.result["metrics"]
    assert f"{ran.result['metrics']['right']:.4g}" in (ran.folder / "report.html").read_text()
    test = str(home / "test.npz")
    predict.command(ran.folder, test, out=home / "out.npz", allow=["seg:build"])
    right = (np.load(home / "out.npz")["outputs"].argmax(1) == np.load(test)["y"]).mean()
    evaluate.command(ran.folder, test, allow=ALLOW)
    assert json.loads(capsys.readouterr().out)["metrics"]["right"] == pytest.approx(right)
    with pytest.raises(unskew.InputError, match=r"--out FILE\.npz"):
        predict.command(ran.folder, test, allow=["seg:build"])
    with pytest.raises(unskew.InputError, match="--allow seg:right"):
        evaluate.command(ran.folder, test, allow=ALLOW[:2])


@pytest.mark.slow
def test_outputs_of_any_shape_export(home):
    model, x = unskew.load(run(home, rounds=1).folder, ALLOW), masks(3, 7)["x"]
    model.export(home / "model.onnx")
    (outputs,) = onnxruntime.InferenceSession(home / "model.onnx").run(["outputs"], {"x": x})
    np.testing.assert_allclose(outputs, model.predict(x), atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "fedavg", "train": {"lr": 0.5}},
        {"method": "alone", "rounds": None},
        {"method": {"tolerate": 1}, "simulation": {"attackers": 1, "attack": "sign-flip"}, "rounds": 100},
        {"privacy": {"epsilon": 3.0}, "data": {"test": None}, "rounds": 15},
    ],
    ids=["fedavg", "alone", "robust", "private"],
)
def test_it_trains_under_every_protection(home, changes):
    np.savez(home / "all", **masks(2500 if "privacy" in changes else 200, 5))
    dealt = {"data": {"source": "all.npz"}, "simulation": {"sites": 5, "split": "iid"}}
    changes = changes | {key: keys | changes.get(key, {}) for key, keys in dealt.items()}
    assert run(home, **changes).result["metrics"]["right"] > 0.8


def test_a_row_moves_a_private_tally_by_at_most_one_whatever_the_metric():
    wild = RowFunction("metric", "wild", lambda outputs, _: 1e9 * outputs[:, 0] * len(outputs))
    shapes = {"kind": "array", "input_shape": (1,)}
    schemas = [
        Schema(classes=(), target=Anything(width=3), **shapes),
        Schema(classes=("a", "b", "c"), **shapes),
    ]
    outputs, labels = (
        torch.tensor([[-9.0, 0, 1], [2, 9, 0], [torch.nan, 0, 0]]).double(),
        torch.tensor([0, 0, 2]),
    )
    for schema in schemas:
        tally = task_of(schema, OwnCode(wild, {"one": wild, "two": wild})).bounded_tally().tally
        for rows in (1, 2, 3):
            change = tally(outputs[:rows], labels[:rows]) - tally(outputs[: rows - 1], labels[: rows - 1])
            assert 0.4 < np.linalg.norm(change) <= 1 + 1e-9


def test_a_classifier_minimises_its_own_loss_as_it_is(home):
    lab, model = Lab(home), {"loss": "seg:hinge", "metrics": {"hit": "seg:hit"}}
    ran = lab.run("fedavg", model=model, train={"batch_size": 100})

    net, (x, y) = ran.fresh_model(), map(torch.cat, zip(*ran.site_data().values(), strict=True))
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.multi_margin_loss(net(x), y).backward()
        optimizer.step()
    assert_same(ran.weights, net.state_dict())
    assert ran.metrics[-1]["metrics"]["hit"] == pytest.approx(ran.metrics[-1]["accuracy"])
    rare = dict.fromkeys("abc", (20, 5, 2))
    assert lab.run("auto", rare, train=None).notes["plan"]["method"]["objective"]
    assert not lab.run("auto", rare, train=None, model=model).notes["plan"]["method"]["objective"]


@pytest.mark.parametrize(
    "data", [{"task": "regression", "label": "u"}, {"task": "custom", "label": ["u", "v"]}]
)
def test_a_tables_targets_reach_the_functions_in_their_own_units(home, data):
    x = np.random.default_rng(0).normal(size=200)
    pl.DataFrame({"x": x, "u": 2 * x - 3, "v": -x}).write_csv(home / "rows.csv")
    data |= {"source": "rows.csv", "test": "rows.csv"} | (
        {"classes": ["u", "v"]} if data["task"] == "custom" else {}
    )
    model = {"name": "linear", "loss": "seg:distance", "metrics": {"off": "seg:distance"}}
    job = unskew.Job.from_table(
        {"data": data, "model": model, "simulation": {"sites": 3, "split": "iid"}}, home
    )
    result = unskew.simulate(job, home / "run", report=False)

    answers = unskew.load(home / "run").answers(home / "rows.csv")
    truth = np.stack([2 * x - 3, -x], 1)[:, : answers.shape[1]]
    assert result["metrics"]["off"] == pytest.approx(np.abs(answers - truth).sum(1).mean(), abs=1e-4)
    assert result["metrics"]["off"] < 0.2


def test_a_site_must_allow_each_function_and_is_told_of_them(home):
    job = job_in(home, data={"test": None})
    for lacking in ALLOW:
        with pytest.raises(unskew.InputError, match=f"--allow {lacking}"):
            Policy(allow=tuple(set(ALLOW) - {lacking})).admit(job.to_wire())
    page = disclosures.page(Policy(allow=tuple(ALLOW)).admit(job.to_wire()))
    assert all(word in page for word in (*ALLOW, "their pooled right"))


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"model": {"loss": None}}, "needs model.loss"),
        ({"model": {"loss": "seg.py:loss"}}, "module:function"),
        ({"model": {"loss": "seg:absent"}}, r"The loss seg:absent .*absent\(outputs, targets\)"),
        ({"model": {"loss": "seg:mean"}}, "one value for each row"),
        ({"model": {"loss": "seg:right"}}, "passes no gradient"),
        ({"model": {"metrics": {"odd": "seg:broken"}}}, r"The metric seg:broken failed .*seg\.py, line"),
        ({"method": "fedlc"}, "needs classes"),
    ],
)
def test_mistakes_are_named(home, changes, remedy):
    with pytest.raises(unskew.InputError, match=remedy):
        run(home, **changes | {"rounds": 1})


def test_it_runs_on_a_second_device(home):
    near = run(home, rounds=2)
    with second_device():
        far = unskew.simulate(near.job, home / "far", device=NAME, report=False)
    assert far["loss"] == pytest.approx(near.result["loss"], abs=1e-4) and not far["rejected"]
