"""Solving for the last layer from private sums."""

import numpy as np
import pytest
import torch
from support.lab import assert_same, images

from unskew import InputError
from unskew.data.holdout import hold_back
from unskew.simulation.deal import deal
from unskew.strategies import refit

REFIT = {"name": "fedavg", "refit": True}
APART = {"a": (120, 0, 0), "b": (0, 60, 0), "c": (0, 0, 30)}
MIXED = {"a": (40, 20, 10), "b": (70, 5, 0), "c": (10, 35, 20)}
BACKBONE = {"name": "nets:small", "freeze": "backbone"}


def rows_of(ran, raws):
    schema = ran.trained().schema
    parts = [schema.encode(raw) for raw in raws]
    return torch.cat([part.take(torch.arange(len(part))) for part in parts]), torch.cat([p.y for p in parts])


def fitting_and_judging_rows(ran):
    raws = deal(ran.job).sites.values()
    kept, held = zip(*(hold_back(raw, 0.2, ran.job.seed, "refit") for raw in raws), strict=True)
    return rows_of(ran, kept), rows_of(ran, held)


@pytest.mark.parametrize("holdings", [APART, MIXED], ids=["apart", "mixed"])
def test_with_no_rounds_it_is_calibrated_ridge_regression_on_the_pooled_rows(lab, holdings):
    ran = lab.run(REFIT, holdings, model=BACKBONE, data={"validation": 0.2}, rounds=0)
    (x, y), (held_x, held_y) = fitting_and_judging_rows(ran)
    model, weights = ran.trained().module, 1 / np.array([120, 60, 30])
    assert ran.result["refit"]["kept"]
    assert ran.result["rounds"] == 0
    assert_same(model[:-1].state_dict(), ran.fresh_model()[:-1].state_dict(), 0)

    root = np.sqrt(weights[y])[:, None]
    h = root * np.c_[model[:-1](x).detach().numpy(), np.ones(len(x))]
    found = torch.cat([model[-1].weight.T, model[-1].bias[None]]).detach().numpy()
    errors = []
    for ridge in refit.RIDGES:
        penalty = np.sqrt(ridge * (h**2).sum(0).mean()) * np.eye(9)
        head = np.linalg.lstsq(np.r_[h, penalty], np.r_[root * np.eye(3)[y], np.zeros((9, 3))])[0]
        errors.append(np.abs(found / np.linalg.norm(found) - head / np.linalg.norm(head)).max())
    assert min(errors) < 1e-5

    def loss(scale):
        return torch.nn.functional.cross_entropy(scale * model(held_x), held_y, torch.tensor(weights).float())

    assert loss(1) < min(loss(0.7), loss(1.4))


def test_it_repairs_a_head_that_one_class_per_site_has_spoiled(lab):
    keys = {"holdings": APART, "model": {"name": "nets:small"}, "rounds": 2}
    before, after = (lab.run(method, **keys).result for method in ("fedavg", REFIT))
    assert after["refit"]["after"] > after["refit"]["before"]
    assert after["balanced_accuracy"] > before["balanced_accuracy"] + 0.15


def test_it_is_dropped_when_it_is_no_better(lab):
    """Least squares cannot pick out a class that lies between two others; a trained head can."""
    rng, y = np.random.default_rng(0), np.arange(600) % 3
    np.savez(lab.folder / "line.npz", x=(y + rng.normal(0, 0.1, 600))[:, None], y=y)
    data = {"source": "line.npz", "test": "line.npz"}
    keys = {"data": data, "simulation": {"sites": 3}, "train": {"lr": 0.5}, "rounds": 5}
    result = lab.run(REFIT, **keys).result
    assert not result["refit"]["kept"]
    assert result["refit"]["after"] < 0.9 < result["refit"]["before"]
    assert result["accuracy"] > 0.95


def test_it_is_dropped_when_no_site_has_rows_to_judge_by(lab, caplog):
    ran = lab.run(REFIT, {"a": (1, 1, 0), "b": (0, 1, 1), "c": (1, 0, 1)})
    assert ran.result["refit"] == {"kept": False}
    assert "too few rows" in caplog.text


def test_a_sum_that_fails_costs_the_refit_and_not_the_run(lab, caplog):
    x, y = images((20, 20, 20), 0)
    np.savez(lab.folder / "all.npz", x=x, y=y)
    (lab.folder / "loud.py").write_text(
        "from torch import nn\n"
        "def build(shape, n):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Threshold(0, 1e8), nn.Linear(64, n))\n"
    )
    keys = {"data": {"source": "all.npz"}, "simulation": {"sites": 3}, "train": {"clip": 1.0}}
    assert lab.run(REFIT, model={"name": "loud:build"}, **keys).result["refit"] == {"kept": False}
    assert "Refit dropped" in caplog.text


@pytest.mark.parametrize(("model", "reason"), [("headless", "ends in a linear layer"), ("tied_head", "tied")])
def test_a_head_that_cannot_be_replaced_is_refused_before_training(lab, model, reason):
    lines = []
    with pytest.raises(InputError, match=reason):
        lab.simulate(lab.job(REFIT, model={"name": f"nets:{model}"}), watch=lines.append)
    assert not lines
