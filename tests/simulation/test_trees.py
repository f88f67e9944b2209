"""Trees, from a job to an exported model."""

import signal

import numpy as np
import onnxruntime
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from support.lab import assert_same
from support.tree_jobs import WARDS, job_for, patients, simulated, thirds
from support.wiretap import Wiretap

import unskew
from unskew import InputError, Job
from unskew.errors import Stopped
from unskew.protos import census_pb2 as pb
from unskew.protos.payload import Payload
from unskew.queries import Histograms, disclosures
from unskew.secagg.handshake import read_plan
from unskew.simulation.dry_run import dry_run

TRAIN, TEST = patients(2400), patients(6000, seed=1)
SHORT = {"rounds": 12, "method": {"loop": {"name": "boosting", "depth": 3}}}
UNGUARDED = {"privacy": {"guard": False}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return simulated(job_for(tmp_path_factory.mktemp("trees"), thirds(TRAIN, "label"), TEST, **SHORT))


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    sites = thirds(TRAIN, "label")
    return simulated(job_for(tmp_path_factory.mktemp("exact"), sites, TEST, **SHORT, **UNGUARDED))


def test_the_guard_changes_the_trees_and_hardly_their_score(run, exact):
    assert not run.weights["forest"].equal(exact.weights["forest"])
    assert run.result["auc"] == pytest.approx(exact.result["auc"], abs=0.01)


def test_more_categories_than_bins_are_all_told_apart(tmp_path):
    codes = np.random.default_rng(0).integers(0, 250, 9000)
    frame = pl.DataFrame({"code": [f"k{code}" for code in codes], "label": codes % 2})
    frame = frame.with_columns(noise=np.random.default_rng(1).normal(size=9000))
    job = job_for(tmp_path, thirds(frame), data={"categorical": ["code"]}, **SHORT | {"rounds": 8})
    assert simulated(job).result["accuracy"] > 0.97


def test_they_score_as_pooled_scikit_learn_does(run):
    def numbers(frame):
        return frame.drop("label").with_columns(pl.col("ward").cast(pl.Enum(WARDS)).to_physical()).to_numpy()

    pooled = HistGradientBoostingClassifier(
        max_iter=12, learning_rate=0.6, max_depth=3, categorical_features=[2]
    )
    theirs = roc_auc_score(
        TEST["label"], pooled.fit(numbers(TRAIN), TRAIN["label"]).predict_proba(numbers(TEST))[:, 1]
    )
    assert run.result["auc"] > theirs - 0.015 > 0.85  # its bins are coarser, and these risks jump
    assert (run.result["model"], run.result["privacy"]) == ("trees", {"masked": True, "guarded": True})
    assert run.result["exchanges"] < 12 * 3 + 40


@pytest.mark.parametrize(
    "sites", [thirds(TRAIN, "age"), [TRAIN[:7], TRAIN[7:].reverse()]], ids=["masked", "two"]
)
def test_without_the_guard_any_split_of_the_rows_gives_the_same_trees(exact, tmp_path, sites):
    other = simulated(job_for(tmp_path, sites, TEST, **SHORT, **UNGUARDED))
    assert_same(other.weights, exact.weights, 0)
    assert other.result["privacy"]["masked"] == (len(sites) > 2)


@pytest.mark.parametrize("fails_from", [(1, 0), (3, 1)])
def test_after_an_abandoned_sum_the_others_are_asked_of_other_trees(tmp_path, monkeypatch, fails_from):
    def fails(site, kind, request):
        asked = request.values
        if site == "site-3" and asked.get("nodes") and (asked["round"], asked["step"]) >= fails_from:
            return Payload(asked | {"nodes": [99]}, request.tensors, request.blobs)
        return None

    tap, sites = Wiretap(monkeypatch, fails), [patients(200, seed) for seed in range(4)]
    run = simulated(job_for(tmp_path, sites, TEST[:200], **SHORT | {"rounds": 4}))
    rosters = {}
    for _, request, _ in tap.of(Histograms.kind):
        roster = read_plan(pb.Roster.FromString(request.blobs["roster"]).plan)
        if roster.unpadded or len(roster.roster) == 3:  # so its total may be known
            rosters.setdefault(request.blobs["digest"], set()).add(len(roster.roster))
    assert {*map(frozenset, rosters.values())} == {frozenset([4]), frozenset([3])}
    assert run.result["auc"] > 0.7


def test_a_stopped_run_resumes_to_the_same_trees_and_its_job_repeats_it(run, tmp_path):
    job, heard = job_for(tmp_path, thirds(TRAIN, "label"), TEST, **SHORT), []
    with pytest.raises(Stopped):
        simulated(job, watch=lambda line: line["round"] == 4 and signal.raise_signal(signal.SIGINT))
    resumed = simulated(job, watch=lambda line: heard.append(line["round"]))
    assert heard[0] == 5
    assert_same(resumed.weights, run.weights, 0)
    assert_same(simulated(Job.load(resumed.folder / "job.toml"), "again").weights, run.weights, 0)


@pytest.mark.slow
def test_the_exported_model_predicts_alike(run, tmp_path):
    model = unskew.load(run.folder)
    rows = TEST[:300].with_columns(pl.col("ward").replace("ward a", "a new ward"))
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names, chances = session.run(None, {own.name: rows[own.name].to_numpy() for own in session.get_inputs()})
    np.testing.assert_allclose(chances, model.predict_proba(rows), atol=1e-5)
    assert (names == model.predict(rows)).all() and len(set(names)) == 2
    assert model.evaluate(TEST)["auc"] == run.result["auc"]


def with_targets(frame, task):
    band, rng = abs(frame["age"].to_numpy() - 55) < 15, np.random.default_rng(0)
    days = rng.exponential(np.where(band, 50, 1000)).round() + 1
    targets = {
        "classes": {"label": np.where(band, "band", np.where(frame["test"].is_null(), "untested", "other"))},
        "regression": {"label": 100 + 50 * band + rng.normal(0, 5, len(band))},
        "survival": {"label": (days < 700).astype(int), "days": days.clip(max=700)},
        "multi-label": {"label": band.astype(int), "untested": frame["test"].is_null().cast(int)},
    }
    return frame.with_columns(**targets[task])


@pytest.mark.parametrize(
    ("task", "data", "score", "least"),
    [
        ("classes", {}, "accuracy", 0.95),
        ("regression", {"task": "regression"}, "r2", 0.88),
        ("survival", {"time": "days"}, "c_index", 0.72),
        ("multi-label", {"label": ["label", "untested"]}, "micro_f1", 0.95),
    ],
)
def test_they_serve_every_task(tmp_path, task, data, score, least):
    sites = thirds(with_targets(TRAIN, task), "age")
    run = simulated(job_for(tmp_path, sites, data={"label": "label", **data}, **SHORT | {"rounds": 8}))
    assert run.result[score] > least


def test_pooled_is_the_federation_and_alone_is_worse(tmp_path):
    auc = {
        name: simulated(job_for(tmp_path, thirds(TRAIN, "age"), TEST, method=name, rounds=6), name).result[
            "auc"
        ]
        for name in ("auto", "pooled", "alone")
    }
    assert auc["pooled"] == pytest.approx(auc["auto"], abs=0.01) and auc["alone"] < auc["auto"] - 0.05


def test_a_dry_run_comes_near_the_cost(run, tmp_path):
    estimate = dry_run(job_for(tmp_path, thirds(TRAIN, "label"), TEST, **SHORT), "cpu")
    assert estimate["exchanges"] == pytest.approx(run.result["exchanges"], rel=0.1)
    assert estimate["bytes"] == pytest.approx(run.result["bytes_up"] + run.result["bytes_down"], rel=0.3)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("method.tolerate=1", "method.tolerate"),
        ("method.rule=median", "method.rule"),
        ("privacy.blind_server=true", "privacy.blind_server"),
        ("method.name=fedavg", "fedavg"),
        ("method.optimizer=adam", "method.optimizer"),
        ("method.objective=calibrated", "calibrated"),
        ("method.refit=true", "method.refit"),
        ("train.sites_per_round=2", "train.sites_per_round"),
        ("model.weights=earlier", "model.weights"),
    ],
)
def test_what_trees_cannot_have_is_refused_by_name(setting, named):
    with pytest.raises(InputError, match=f"trees cannot have .*{named}"):
        Job.from_table({"model": {"name": "trees"}}).with_overrides([setting])


def test_so_is_differential_privacy():
    with pytest.raises(InputError, match="epsilon cannot cover the model trees"):
        Job.from_table({"model": {"name": "trees"}, "privacy": {"epsilon": 3.0}})


def test_explain_declares_the_histograms_and_a_network_has_no_boosting():
    page = disclosures.page(Job.from_table({"model": {"name": "trees"}, "train": {"lr": 0.3}}))
    assert "sums of rounded gradients by node" in page and "very few samples" not in page
    with pytest.raises(InputError, match="grows trees"):
        Job.from_table({"method": {"loop": "boosting"}})


@pytest.mark.slow
def test_a_handful_of_rows_grows_no_tree_and_auto_knows_better(tmp_path, caplog):
    for model, taken in ("trees", "trees"), ("auto", "linear"):
        keys = {"rounds": 3, "simulation": {"sites": 3}, "privacy": {"guard": False}}
        job = Job.from_table(keys | {"model": {"name": model}}, tmp_path)
        assert unskew.simulate(job, tmp_path / model, data=TRAIN[:40], report=False)["model"] == taken
        assert caplog.text.count("No trees grow for 1 of 1 outputs") == 1
        caplog.clear()
