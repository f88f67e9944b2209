"""Predicted values, and not only their ranks, against the models that the rows were drawn from."""

import os

import numpy as np
import onnxruntime
import polars as pl
import pytest
from support.known_models import MODELS, Drawn
from support.tree_jobs import job_for, simulated, thirds

import unskew

slow = pytest.mark.slow
IN_CI = [
    (Drawn("survival", ("ties", "rare gaps", "unequal sites"), rows=1500), "linear"),
    (Drawn("regression", ("long tail", "outliers"), rows=1500), "trees"),
]
BEHIND = {1: pytest.mark.xfail(reason="the guard's noise grows with a long tail, and slows a network")}
AT_RANDOM = [
    pytest.param(Drawn.at_random(seed), MODELS[seed % 3], marks=[slow, BEHIND.get(seed, slow)])
    for seed in range(int(os.environ.get("DRAWS", 12)))
]


def trained(folder, columns, data, **keys):
    job = job_for(folder, thirds(pl.DataFrame(columns)), None, "linear", data, **keys)
    return unskew.load(simulated(job).folder)


@pytest.mark.parametrize(("drawn", "model"), [*IN_CI, *AT_RANDOM], ids=str)
def test_values_are_about_as_near_the_truth_as_a_pooled_peers(tmp_path, drawn, model):
    (error, bias), (peers, peers_bias) = map(drawn.errors, (drawn.ours(tmp_path, model), drawn.theirs(model)))
    is_like = drawn.task != "survival" or model == "linear"  # Cox's model has the truth's very form
    assert error < 1.2 * peers + (0.1 if is_like else 0.25) and bias < peers_bias + 0.1


@pytest.mark.parametrize("whole_years", [False, pytest.param(True, marks=slow)])
def test_a_hazard_ratio_of_ten_is_not_drawn_toward_one(tmp_path, whole_years):
    rng = np.random.default_rng(0)
    late = rng.integers(0, 2, 3000)
    until, lost = rng.exponential(np.where(late, 0.5, 5.0)), rng.uniform(0, 12, 3000)
    until, lost = (np.floor(own) if whole_years else own for own in (until, lost))
    columns = {"late": late, "time": np.minimum(until, lost), "died": (until <= lost) * 1}
    model = trained(tmp_path, columns, {"label": "died", "time": "time"}, rounds=40)
    (low, high), times = model.predict({"late": [0, 1]}), np.array([0, 1, 4])
    truth = np.exp(-np.outer([0.2, 2.0], times + whole_years))
    assert 8.5 < high / low < 12
    assert model.predict_survival({"late": [0, 1]}, times) == pytest.approx(truth, abs=0.035)


@pytest.mark.parametrize("task", ["classification", pytest.param("regression", marks=slow)])
@pytest.mark.parametrize("model", ["linear", pytest.param("mlp", marks=slow)])
def test_privacy_epsilon_biases_no_rare_risk_or_long_tailed_mean(tmp_path, task, model):
    drawn = Drawn(task, ("long tail",), rows=6000)
    ours, truth = drawn.ours(tmp_path, model, privacy={"epsilon": 8}, rounds=60), drawn.new[1]
    assert ours.mean() == pytest.approx(truth.mean(), rel=0.12)
    assert drawn.errors(ours)[0] < drawn.errors(drawn.theirs("linear"))[0] + 0.2


def test_the_exported_model_keeps_the_digits_of_a_target_far_from_zero(tmp_path):
    x = np.random.default_rng(0).normal(size=300)
    model = trained(tmp_path, {"x": x, "y": 1.7e9 + 100 * x}, {"label": "y", "task": "regression"}, rounds=10)
    model.export(tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    assert abs(found - model.predict({"x": x})).max() < 0.01 < found.std()
