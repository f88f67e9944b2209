"""The job's own step, on items that are dicts of any length, against a plain loop."""

import pytest
import torch
from support.lab import Ran, assert_same, merged

import unskew
from unskew.models.build import build_model

CODE = """
import torch
from torch import nn

class Reader(nn.Module):
    def __init__(self, shape, n):
        super().__init__()
        self.words, self.last = nn.Embedding(9, 4, padding_idx=0), nn.Linear(5, 1)

    def forward(self, ids, age):
        return self.last(torch.cat([self.words(ids).sum(1), age[:, None]], 1))[:, 0]

def notes(rows=30, first=0):
    return [dict(ids=torch.arange(1, 2 + i % 7), age=i / 30, y=i % 7 / 7) for i in range(first, rows)]

def later(): return notes(50, 30)
def last(): return notes(60, 50)

def collate(items):
    ids = nn.utils.rnn.pad_sequence([item["ids"] for item in items], batch_first=True)
    return {"ids": ids, **{key: torch.tensor([item[key] for item in items]) for key in ("age", "y")}}

def step(model, batch): return (model(batch["ids"], batch["age"]) - batch["y"]) ** 2
def error(model, batch): return step(model, batch).sqrt()
def mean(model, batch): return step(model, batch).mean()
def logged(model, batch): return {"loss": step(model, batch)}
def detached(model, batch): return step(model, batch).detach()
"""
ALLOW = [f"reader:{name}" for name in ("Reader", "step", "collate", "error", "last")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("step")).joinpath("reader.py").write_text(CODE)
    return folder


def run(home, out, **changes):
    table = {
        "rounds": 3,
        "privacy": {"guard": False},
        "data": {
            "source": ["reader:notes", "reader:later"],
            "test": "reader:last",
            "collate": "reader:collate",
        },
        "model": {"name": "reader:Reader", "step": "reader:step", "metrics": {"error": "reader:error"}},
        "method": {"name": "summed", "optimizer": "sgd"},
        "train": {"lr": 0.01, "schedule": "constant", "compression": "none", "clip": 0, "micro_batch": 7},
    }
    job = unskew.Job.from_table(merged(table, changes), home)
    return Ran(job, out, unskew.simulate(job, out, report=False))


def test_it_is_the_plain_loop_on_the_pooled_items(home, tmp_path):
    ran = run(home, tmp_path)

    exec(CODE, own := {})
    net = build_model(ran.job.model, (1,), 1, 0, allow=ALLOW, folder=home)
    optimizer, test = torch.optim.SGD(net.parameters(), 0.01), own["collate"](own["last"]())
    for _ in range(3):
        optimizer.zero_grad()
        own["step"](net, own["collate"](own["notes"](50))).mean().backward()
        optimizer.step()
    assert_same(ran.weights, net.state_dict())
    assert ran.result["loss"] == pytest.approx(own["step"](net, test).mean().item(), rel=1e-4)
    assert ran.result["metrics"]["error"] == pytest.approx(own["error"](net, test).mean().item(), rel=1e-4)
    trained, source = unskew.load(ran.folder, ALLOW), f"{home / 'reader.py'}:last"
    assert trained.evaluate(source)["loss"] == pytest.approx(ran.result["loss"])
    with pytest.raises(unskew.InputError, match="from your own code"):
        trained.predict(source)
    with pytest.raises(unskew.InputError, match="--allow reader:collate"):
        unskew.load(ran.folder, [name for name in ALLOW if name != "reader:collate"]).evaluate(source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"step": "reader:mean"}}, "not one value for each of"),
        ({"model": {"step": "reader:detached"}}, "passes no gradient"),
        ({"model": {"step": "reader:logged"}}, "gives a dict. Return just the tensor"),
        (
            {"data": {"source": "reader:notes"}, "simulation": {"alpha": 0.1}},
            "no classes that unskew can see",
        ),
        ({"data": {"collate": None}}, r"set data\.collate for your own.*equal size"),
        ({"model": {"step": None, "metrics": None}}, r"data\.collate makes the batches of model\.step"),
        ({"data": {"task": "regression"}}, r"remove data\.task"),
    ],
)
def test_what_cannot_work_is_named(home, tmp_path, changes, message):
    with pytest.raises(unskew.InputError, match=message):
        run(home, tmp_path, **changes)
