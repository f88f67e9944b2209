"""A frozen backbone reads each row once, and trains as if it had read it every time."""

import pytest
import torch
from support.lab import SKEWED, Lab, assert_same
from torch.nn.functional import cross_entropy

from unskew.data.read import read_data
from unskew.models.features import KEPT, HeadModel, flat_model

NETS = """
import pathlib, torch
from torch import nn

class Counter(nn.Module):
    def forward(self, x):
        with pathlib.Path(__file__).with_name("rows.log").open("a") as log:
            log.write(f"{len(x)}\\n")
        return x

def stem():
    return [Counter(), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()]

def plain(shape, n):
    return nn.Sequential(*stem(), nn.Linear(144, n))

def dropping(shape, n):
    return nn.Sequential(*stem(), nn.Dropout(), nn.Linear(144, n))

def squashed(shape, n):
    return nn.Sequential(*stem(), nn.Linear(144, n), nn.LogSoftmax(1))

class Squeeze(nn.Module):
    def forward(self, x):
        return x.mean((2, 3), keepdim=True).squeeze()

def squeezing(shape, n):
    return nn.Sequential(*stem()[:-1], Squeeze(), nn.Linear(4, n))

def clamped(shape, n):
    return nn.Sequential(*stem(), nn.Linear(144, n), nn.Hardtanh(-50, 50, inplace=True))
"""
ROWS = sum(map(sum, SKEWED.values())) + 60  # with the test set


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "frozen.py").write_text(NETS)
    return Lab(tmp_path)


def rows_read(lab, net, method, rounds, **keys):
    (log := lab.folder / "rows.log").write_text("")
    model = {"name": f"frozen:{net}", "freeze": "backbone"}
    lab.run(method, model=model, rounds=rounds, evaluate_every=1, **keys)
    return sum(map(int, log.read_text().split()))


@pytest.mark.parametrize(("net", "method"), [("plain", "fedavg"), ("dropping", "summed")])
def test_more_rounds_read_no_more_rows(lab, net, method):
    few, many = rows_read(lab, net, method, 1), rows_read(lab, net, method, 4)
    assert ROWS <= few == many < 2 * ROWS


@pytest.mark.parametrize(
    ("net", "keys"),
    [("squashed", {}), ("clamped", {}), ("dropping", {}), ("plain", {"data": {"augment": "flip"}})],
)
def test_where_features_would_change_the_training_the_whole_model_runs(lab, net, keys):
    assert rows_read(lab, net, "fedavg", 3, **keys) > 3 * ROWS


def test_it_is_gradient_descent_on_the_whole_model(lab):
    model = {"name": "frozen:plain", "freeze": "backbone"}
    ran = lab.run("fedavg", model=model, train={"batch_size": 100})

    net, (x, y) = ran.fresh_model(), map(torch.cat, zip(*ran.site_data().values(), strict=True))
    optimizer = torch.optim.SGD(net[-1].parameters(), 0.05)
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(net(x), y).backward()
        optimizer.step()
    assert_same(ran.weights, net.state_dict())


def test_kept_features_serve_a_new_process_and_only_for_the_same_rows(lab):
    ran = lab.run(model={"name": "frozen:plain", "freeze": "backbone"}, rounds=1)
    schema, kept, log = ran.trained().schema, {}, lab.folder / "rows.log"
    one, other = (read_data(path, ran.job.data) for path in ran.job.data.source[:2])
    models = [flat_model(ran.fresh_model(), ran.job.model, schema, torch.device("cpu")) for _ in range(2)]
    first = models[0].encode(schema, one, kept)
    log.write_text("")

    assert isinstance(models[1], HeadModel)
    assert models[1].encode(schema, one, kept).inputs.x.equal(first.inputs.x)
    assert log.read_text() == ""
    assert not models[1].encode(schema, other, kept).inputs.x.equal(first.inputs.x)
    assert [key.startswith(KEPT) for key in kept] == [True, True]


def test_a_private_job_shows_a_users_backbone_one_row_at_a_time(lab):
    model, holdings = {"name": "frozen:squeezing", "freeze": "backbone"}, dict.fromkeys("abc", (40, 40, 40))
    lab.run("auto", holdings, model=model, train=None, privacy={"epsilon": 8.0}, rounds=1)

    assert (lab.folder / "rows.log").read_text().split().count("1") >= 360
