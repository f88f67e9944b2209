"""What each release wrote opens whole. `remake.py` says how it was made."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from support.releases import RELEASES, STORED, Deployment, read_json, weights

import unskew
from unskew.client.guards.rosters import Rosters
from unskew.client.ledger import Ledger
from unskew.client.standing.approvals import Approvals
from unskew.kits.grant import Grant
from unskew.kits.provision import provision
from unskew.server.standing.queue import Queue

FINISHED = [(number, run) for number in RELEASES for run in ("table", "images", "site")]
FINISHED += [("0.2", "trees"), ("0.2", "private")]
TABLES = [(number, run) for number, run in FINISHED if run in ("table", "trees")]
since_the_second = pytest.mark.parametrize("number", ["0.2"])


def data_of(run):
    return "north" if run == "images" else "north.csv"


def stored_predictions(work, run):
    with (work / f"{'table' if run == 'site' else run}-predictions.csv").open() as file:
        return list(csv.DictReader(file))


def probabilities(rows):
    return np.array([[float(row[key]) for key in row if key.startswith("p_")] for row in rows])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("number", "run"), FINISHED)
def test_a_model_predicts_and_scores_as_it_did_and_its_folder_is_only_read(current, work, run):
    before = contents(work / run)
    rows = list(csv.DictReader(current.run(work, "predict", run, data_of(run), "--proba").splitlines()))
    expected = stored_predictions(work, run)
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in expected]
    np.testing.assert_allclose(probabilities(rows), probabilities(expected), atol=1e-5)
    scores = unskew.load(work / run).evaluate(work / data_of(run))
    for key, value in read_json(work / f"{'table' if run == 'site' else run}-scores.json").items():
        assert scores[key] == (pytest.approx(value, abs=1e-5) if isinstance(value, float) else value), key
    assert contents(work / run) == before


@pytest.mark.parametrize(("number", "run"), TABLES)
def test_a_model_is_exported_with_its_preprocessing(work, run):
    unskew.load(work / run).export(work / "table.onnx")
    with (work / "north.csv").open() as file:
        rows = list(csv.DictReader(file))
    columns = {key: np.array([float(row[key] or "nan") for row in rows]) for key in ("age", "dose")}
    columns["ward"] = np.array([row["ward"] for row in rows])
    _, found = onnxruntime.InferenceSession(work / "table.onnx").run(None, columns)
    np.testing.assert_allclose(found, probabilities(stored_predictions(work, run)), atol=1e-5)


@pytest.mark.parametrize("folder", ["table", "unfinished/masked", "comparison"])
def test_a_folder_gets_its_report(current, work, folder):
    current.run(work, "report", folder)
    assert "fedavg" in (work / folder / "report.html").read_text()


@pytest.mark.parametrize("run", ["table", "images"])
def test_a_new_run_starts_from_a_model(work, run):
    keys = [f"data.source={data_of(run)}", f"model.weights={run}", "rounds=1", "train.lr=1e-9"]
    job = unskew.Job.load(work / f"{run}.toml", [*keys, "simulation.sites=3"])
    unskew.simulate(job, work / "next", device="cpu", report=False)
    for name, tensor in unskew.load(work / "next").module.state_dict().items():
        np.testing.assert_allclose(tensor, unskew.load(work / run).module.state_dict()[name], atol=1e-5)
    found = unskew.load(work / "next").predict(work / data_of(run))
    assert list(found) == [row["prediction"] for row in stored_predictions(work, run)]


def test_the_same_commands_find_their_runs_finished(current, work, number):
    deployment = Deployment(work, current)
    for run in ("table", "images"):
        assert "already holds this run" in deployment.serve(current, f"{run}.toml", out=run).succeed()
        assert weights(work / run) == weights(STORED / number / run)
    other = deployment.serve(current, "table.toml", "seed=1", out="table")
    assert other.wait() == 2 and "holds another job" in other.log
    shutil.move(work / "site", work / "run-north")
    assert "already holds the finished run" in deployment.join(current, "north").succeed()


def test_unfinished_runs_end_with_the_weights_that_the_release_gives_them(current, release, work, number):
    shutil.copytree(work / "unfinished", work / "expected")
    expecting = release.start(work, "train.py", "unfinished.json", "expected")
    current.run(work, "train.py", "unfinished.json", "unfinished", 3)  # it is upgraded once, then resumed
    current.run(work, "train.py", "unfinished.json", "unfinished")
    expecting.succeed()
    for name in read_json(work / "unfinished.json"):
        run = work / "unfinished" / name
        assert weights(run) == weights(work / "expected" / name), name
        begun = (STORED / number / "unfinished" / name / "metrics.jsonl").read_text()
        assert begun.count("\n") == 2 and (run / "metrics.jsonl").read_text().startswith(begun)


@since_the_second
def test_unfinished_runs_on_a_table_that_is_now_read_and_dealt_otherwise_go_on(current, release, work):
    rng = np.random.default_rng(0)
    lines = ["ref,who,subj no,code,dose,seen,y"]
    for row in range(600):
        dose, day = rng.normal(), np.datetime64("2020-01-01") + rng.integers(900)
        seen = "1900-01-01T00:00:00Z" if row % 50 == 7 else f"{day}T{row % 24:02}:00:00+02:00"
        ids = f"{rng.integers(10**8, 10**9)},p{row // 3},{rng.integers(40)},{rng.integers(99999):06}"
        lines.append(
            f"{ids},{999 if row % 40 == 3 else round(dose, 2)},{seen},{int(dose + rng.normal() > 0)}"
        )
    (work / "visits.csv").write_text("\n".join(lines))
    job = {"rounds": 5, "model": {"name": "linear"}, "simulation": {"sites": 3, "alpha": 0.5}}
    data = {"source": str(work / "visits.csv"), "label": "y", "dates": ["seen"]}
    jobs = {
        "ids": job | {"data": data | {"ignore": ["who"]}},
        "people": job | {"data": data | {"group": "who"}},
    }
    (work / "visits.json").write_text(json.dumps(jobs))
    release.run(work, "train.py", "visits.json", "begun", 2)
    shutil.copytree(work / "begun", work / "expected")
    release.run(work, "train.py", "visits.json", "expected")
    current.run(work, "train.py", "visits.json", "begun")
    for name in jobs:
        assert weights(work / "begun" / name) == weights(work / "expected" / name), name
        rows = [
            each.run(work, "predict", f"{out}/{name}", "visits.csv", "--proba")
            for each, out in ((current, "begun"), (release, "expected"))
        ]
        ours, theirs = (probabilities(csv.DictReader(text.splitlines())) for text in rows)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("number", "kept"), [pytest.param("0.1", False, marks=pytest.mark.slow), ("0.2", True)]
)
@pytest.mark.slow
def test_a_comparison_takes_more_seeds_and_never_averages_two_kinds_of_auto(current, work, kept):
    before = read_json(work / "comparison" / "compare.json")["methods"]
    flags = ["--methods=fedavg,auto", "--seeds=2", "--no-pooled", "--no-alone", "--jobs=1"]
    current.run(work, "compare", "comparison/job.toml", *flags, "--out=comparison")
    after = read_json(work / "comparison" / "compare.json")["methods"]
    for key in ("runs", "accuracy", "seconds"):
        assert after["fedavg"][key][:1] == before["fedavg"][key]
    assert (after["auto"]["runs"][:1] == before["auto"]["runs"]) == kept

    loops = {
        (work / "comparison" / run / "job.toml").read_text().count('"summed"')
        for run in after["auto"]["runs"]
    }
    assert loops == {1}


@since_the_second
def test_a_standing_site_keeps_its_ledger_its_rosters_and_its_approvals(work):
    assert [(entry.epsilon, entry.delta) for entry in Ledger(work / "spent.json").entries()] == [(50, 1e-6)]
    exposures = Rosters(work / "jobs-east").exposures(["east", "north", "south", "west"], "later")
    assert [exposure.newcomers for exposure in exposures] == [["west"]]
    approvals = Approvals(work / "jobs-east")
    (offered,) = map(
        read_json, (work / "jobs-east" / "offers").iterdir()
    )  # which a site hears again as it starts
    assert (
        approvals.approval(offered["key"], offered["hash"]).user == "east-operator"
        and not approvals.waiting()
    )


@since_the_second
def test_a_queue_keeps_its_jobs_and_the_one_that_waits_keeps_its_hash(work):
    queued = Queue(work / "jobs" / "queue").all()
    assert [job.ending for job in queued] == ["done", "done", None]
    (work / "waiting.toml").write_text(queued[2].job)
    assert (unskew.Job.load(work / "waiting.toml").hash,) == queued[2].hashes


@since_the_second
def test_a_request_can_be_signed_and_a_grant_read(work):
    provision(work / "kits", "localhost", ["east"], sign=[work / "request.pem"])
    assert (
        Grant.read(work / "kits" / "bob.grant").identity.name == Grant.read(work / "bob.grant").identity.name
    )


@since_the_second
def test_a_program_with_every_documented_name_runs(current, release, work):
    release.run(work, "provision", "--host=localhost", "--sites=site-0,site-1,site-2", "--out=kits")
    current.run(work, "documented.py")
