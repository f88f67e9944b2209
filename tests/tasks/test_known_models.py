"""Predicted values, and not only their ranks, against the models that the rows were drawn from."""

import os

import numpy as np
import onnxruntime
import polars as pl
import pytest
from support.known_models import MODELS, Drawn
from support.tree_jobs import job_for, simulated, thirds

import unskew
from unskew.queries.baseline import RiskSums

slow = pytest.mark.slow
IN_CI = [
    (Drawn("survival", ("ties", "rare gaps", "unequal sites"), rows=1500), "linear"),
    (Drawn("regression", ("long tail", "outliers"), rows=1500), "trees"),
]
NOISIEST = {19, 43, 67}  # a network for labels, on repeated patients
AT_RANDOM = [
    pytest.param(Drawn.at_random(seed), MODELS[seed % 3], marks=slow)
    for seed in sorted({*range(int(os.environ.get("DRAWS", 12))), *NOISIEST})
]


def trained(folder, columns, data, model="linear", **keys):
    job = job_for(folder, thirds(pl.DataFrame(columns)), None, model, data, **keys)
    return unskew.load(simulated(job).folder)


@pytest.mark.parametrize(("drawn", "model"), [*IN_CI, *AT_RANDOM], ids=str)
def test_values_are_about_as_near_the_truth_as_a_pooled_peers(tmp_path, drawn, model):
    (error, bias), (peers, peers_bias) = map(drawn.errors, (drawn.ours(tmp_path, model), drawn.theirs(model)))
    is_like = drawn.task != "survival" or model == "linear"  # Cox's model has the truth's very form
    assert error < 1.2 * peers + (0.1 if is_like else 0.25) and bias < peers_bias + 0.1


LIARS = {"method": {"tolerate": 1}}


@pytest.mark.parametrize(
    ("whole_years", "keys"),
    [(False, {}), *(pytest.param(*own, marks=slow) for own in ((True, {}), (False, LIARS), (True, LIARS)))],
)
def test_a_hazard_ratio_of_ten_is_not_drawn_toward_one(tmp_path, whole_years, keys):
    rng = np.random.default_rng(0)
    late = rng.integers(0, 2, 3000)
    until, lost = rng.exponential(np.where(late, 0.5, 5.0)), rng.uniform(0, 12, 3000)
    until, lost = (np.floor(own) if whole_years else own for own in (until, lost))
    columns = {"late": late, "time": np.minimum(until, lost), "died": (until <= lost) * 1}
    model = trained(tmp_path, columns, {"label": "died", "time": "time"}, rounds=40, **keys)
    (low, high), times = model.predict({"late": [0, 1]}), np.array([0, 1, 4])
    truth = np.exp(-np.outer([0.2, 2.0], times + whole_years))
    assert 8.5 < high / low < 12
    assert model.predict_survival({"late": [0, 1]}, times) == pytest.approx(truth, abs=0.035)


@pytest.mark.parametrize("task", ["classification", pytest.param("regression", marks=slow)])
@pytest.mark.parametrize(
    ("model", "guard"),
    [("linear", True), pytest.param("mlp", True, marks=slow), pytest.param("linear", False, marks=slow)],
)
def test_privacy_epsilon_biases_no_rare_risk_or_long_tailed_mean(tmp_path, task, model, guard):
    drawn = Drawn(task, ("long tail",), rows=6000)
    ours, truth = drawn.ours(tmp_path, model, privacy={"epsilon": 8, "guard": guard}, rounds=60), drawn.new[1]
    assert ours.mean() == pytest.approx(truth.mean(), rel=0.12)
    assert drawn.errors(ours)[0] < drawn.errors(drawn.theirs("linear"))[0] + 0.2


def test_the_exported_model_keeps_the_digits_of_a_target_far_from_zero(tmp_path):
    x = np.random.default_rng(0).normal(size=300)
    model = trained(tmp_path, {"x": x, "y": 1.7e9 + 100 * x}, {"label": "y", "task": "regression"}, rounds=10)
    model.export(tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    assert abs(found - model.predict({"x": x})).max() < 0.01 < found.std()


def test_a_liar_cannot_move_the_baseline_beyond_the_honest_sites():
    def site(events):
        return RiskSums(np.full(4, float(events)), np.full((3, 4), 10.0), np.full(5, 40.0))

    for lie in -1e6, 1e6:
        total = RiskSums.withstanding(1, [*map(site, (8, 10, 12)), site(lie)])
        assert total.events / total.expected[0] == pytest.approx(1, abs=0.11)


@slow
def test_a_networks_curve_follows_a_long_tail_in_its_scores_and_its_export(tmp_path):
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=3000), np.linspace(-4, 4, 17)
    columns = {"x": x, "z": rng.normal(size=3000), "y": 100 * np.exp(x + rng.normal(-0.125, 0.5, 3000))}
    model = trained(tmp_path, columns, {"label": "y", "task": "regression"}, "mlp")
    assert model.schema.calibration.bend
    assert model.predict({"x": [0, 1, 2], "z": [0] * 3}) == pytest.approx(100 * np.exp([0, 1, 2]), rel=0.2)
    errors = model.predict(columns) - columns["y"]
    assert model.evaluate(columns)["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    model.export(tmp_path / "model.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": new, "z": new})
    assert found == pytest.approx(model.predict({"x": new, "z": new}), rel=1e-3, abs=0.01)


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_curve_does_not_swell_what_a_network_has_learnt_of_noise(tmp_path, seed):
    names, cells = [*"abcdefghijklmnopqrst", "y"], np.random.default_rng(seed).normal(size=(2, 21, 600))
    old, new = (dict(zip(names, own, strict=True)) for own in cells)
    assert trained(tmp_path, old, {"label": "y", "task": "regression"}, "mlp").evaluate(new)["r2"] > -0.15


@pytest.mark.parametrize("model", ["linear", pytest.param("trees", marks=slow)])
def test_without_the_guard_too_a_wild_cell_and_rare_gaps_are_taken_for_what_they_are(tmp_path, model):
    rng, rows = np.random.default_rng(0), np.arange(3000)
    x, gaps = rng.normal(size=3000), rows % 110 == 0
    columns = {"x": np.where(rows % 1000 == 7, 123456789.5, x), "y": x + 5 * gaps + rng.normal(0, 0.1, 3000)}
    columns["test"] = pl.Series(np.where(gaps, np.nan, rng.normal(size=3000)), nan_to_null=True)
    found = trained(tmp_path, columns, {"label": "y", "task": "regression"}, model, privacy={"guard": False})
    *slope, gap = found.predict({"x": [-1, 1, 0], "test": [0.0, 0.0, None]})
    assert slope == pytest.approx([-1, 1], abs=0.2)
    assert (4.4 if model == "trees" else 2) < gap < 5.6  # a line's weight for 22 rows is drawn toward zero


@slow
@pytest.mark.parametrize(("rows", "guard"), [(9000, True), (12000, True), (12000, False)])
def test_trees_learn_a_lone_column_of_many_categories(tmp_path, rows, guard):
    codes = np.random.default_rng(0).integers(0, 250, rows)
    columns, data = {"code": [f"k{code}" for code in codes], "label": codes % 2}, {"categorical": ["code"]}
    model = trained(tmp_path, columns, data, "trees", rounds=10, privacy={"guard": guard})
    assert model.evaluate(columns)["accuracy"] > 0.95


def test_survival_beside_liars_at_tiny_sites_is_refused_before_training(tmp_path):
    rows = np.arange(60)
    columns = {"x": np.sin(rows), "time": 1.0 + rows, "died": rows % 3 > 0}
    with pytest.raises(unskew.InputError, match="sites are too small"):
        trained(tmp_path, columns, {"label": "died", "time": "time"}, **LIARS)
