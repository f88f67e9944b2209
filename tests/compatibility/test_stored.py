"""What 0.1.0 wrote opens whole. `remake.py` says how it was made."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from support.releases import STORED, Deployment, read_json, weights

import unskew

FINISHED = [("table", "north.csv"), ("images", "north"), ("site", "north.csv")]


def stored_predictions(run):
    with (STORED / f"{'table' if run == 'site' else run}-predictions.csv").open() as file:
        return list(csv.DictReader(file))


def probabilities(rows):
    return np.array([[float(row[key]) for key in row if key.startswith("p_")] for row in rows])


def test_jobs_keep_their_hashes_and_fingerprints(current, tmp_path):
    stored = [json.loads(line) for line in (STORED / "identities.jsonl").read_text().splitlines()]
    (tmp_path / "jobs.json").write_text(json.dumps([line["job"] for line in stored]))
    assert [
        json.loads(line) for line in current.run(tmp_path, "identify.py", "jobs.json").splitlines()
    ] == stored


@pytest.mark.parametrize(("run", "data"), FINISHED)
def test_a_model_predicts_and_scores_as_it_did(current, work, run, data):
    rows = list(csv.DictReader(current.run(work, "predict", run, data, "--proba").splitlines()))
    expected = stored_predictions(run)
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in expected]
    np.testing.assert_allclose(probabilities(rows), probabilities(expected), atol=1e-5)
    scores = unskew.load(work / run).evaluate(work / data)
    for key, value in read_json(work / f"{'table' if run == 'site' else run}-scores.json").items():
        assert scores[key] == (pytest.approx(value, abs=1e-5) if isinstance(value, float) else value), key


def test_a_model_is_exported_with_its_preprocessing(work):
    unskew.load(work / "table").export(work / "table.onnx")
    with (work / "north.csv").open() as file:
        rows = list(csv.DictReader(file))
    columns = {key: np.array([float(row[key] or "nan") for row in rows]) for key in ("age", "dose")}
    columns["ward"] = np.array([row["ward"] for row in rows])
    _, found = onnxruntime.InferenceSession(work / "table.onnx").run(None, columns)
    np.testing.assert_allclose(found, probabilities(stored_predictions("table")), atol=1e-5)


@pytest.mark.parametrize("folder", ["table", "images", "unfinished/masked", "comparison"])
def test_a_folder_gets_its_report(current, work, folder):
    current.run(work, "report", folder)
    assert "fedavg" in (work / folder / "report.html").read_text()


@pytest.mark.parametrize(("run", "data"), FINISHED[:2])
def test_a_new_run_starts_from_a_model(work, run, data):
    keys = [f"data.source={data}", f"model.weights={run}", "rounds=1", "train.lr=1e-9", "simulation.sites=3"]
    unskew.simulate(unskew.Job.load(work / f"{run}.toml", keys), work / "next", device="cpu", report=False)
    found = unskew.load(work / "next").predict_proba(work / data)
    np.testing.assert_allclose(found, probabilities(stored_predictions(run)), atol=1e-4)


def test_the_same_commands_find_their_runs_finished(current, release, work):
    deployment = Deployment(work, release)
    for run in ("table", "images"):
        assert "already holds this run" in deployment.serve(current, f"{run}.toml", out=run).succeed()
        assert weights(work / run) == weights(STORED / run)
    other = deployment.serve(current, "table.toml", "seed=1", out="table")
    assert other.wait() == 2 and "holds another job" in other.log
    shutil.move(work / "site", work / "run-north")
    assert "already holds the finished run" in deployment.join(current, "north").succeed()


def test_unfinished_runs_end_with_the_weights_that_the_release_gives_them(current, release, work):
    shutil.copytree(work / "unfinished", work / "expected")
    expecting = release.start(work, "train.py", "unfinished.json", "expected")
    current.run(work, "train.py", "unfinished.json", "unfinished")
    expecting.succeed()
    for name in read_json(work / "unfinished.json"):
        run = work / "unfinished" / name
        assert weights(run) == weights(work / "expected" / name), name
        begun = (STORED / "unfinished" / name / "metrics.jsonl").read_text()
        assert begun.count("\n") == 2 and (run / "metrics.jsonl").read_text().startswith(begun)


def test_a_program_with_every_documented_name_runs(current, release, work):
    release.run(work, "provision", "--host=localhost", "--sites=site-0,site-1,site-2", "--out=kits")
    current.run(work, "documented.py")
