"""Whole comparisons, with real worker processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import pytest
from support.small_jobs import small_job

import unskew
from unskew.comparison import compare
from unskew.errors import InputError
from unskew.job import Job

DIVERGES = "fedavg:lr=1e6:clip=0:weight_decay=1"
METHODS = ["fedavg", "fedavg:lr=1e-6", DIVERGES]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    home = tmp_path_factory.mktemp("comparison")
    job = Job.load(small_job(home))
    return job, home / "out", compare(job, METHODS, home / "out", seeds=2, jobs=1)


def finish_times(out):
    return {path: path.stat().st_mtime_ns for path in out.glob("*/*/result.json")}


def test_each_score_is_what_simulate_gives_for_that_seed(done, tmp_path):
    job, out, summary = done
    assert summary == json.loads((out / "compare.json").read_text())
    assert list(summary["methods"]) == [*METHODS, "pooled", "alone"]
    own = unskew.simulate(job.with_overrides(["method.name=fedavg", "seed=1"]), tmp_path, report=False)
    row = summary["methods"]["fedavg"]
    for key in ("accuracy", "balanced_accuracy", "rounds"):
        assert row[key][1] == own[key]
    assert [path.parent for path in out.rglob("report.html")] == [out]


@pytest.mark.slow
def test_it_says_which_entries_were_guarded(done, tmp_path):
    job = Job.from_table({key: done[0].to_table()[key] for key in ("data", "simulation")} | {"rounds": 2})
    summary = compare(job, ["auto", "fedavg"], tmp_path, seeds=1, yardsticks=(), jobs=1)
    assert {name: row["guarded"] for name, row in summary["methods"].items()} == {
        "auto": True,
        "fedavg": False,
    }
    assert any(note.startswith("Only auto had the guard's noise") for note in summary["notes"])


def test_methods_share_a_seeds_split_and_seeds_do_not(done):
    _, out, summary = done
    splits = [
        {
            json.loads((out / row["runs"][seed] / "run.json").read_text())["data"]
            for row in summary["methods"].values()
        }
        for seed in (0, 1)
    ]
    assert [len(own) for own in splits] == [1, 1]
    assert splits[0] != splits[1]


def test_a_diverged_run_is_reported_and_the_rest_finish(done):
    methods = done[2]["methods"]
    assert methods[DIVERGES]["accuracy"] == [None, None]
    assert all("diverged" in error for error in methods[DIVERGES]["errors"])
    assert None not in methods["pooled"]["accuracy"] + methods["alone"]["accuracy"]


@pytest.mark.slow
def test_more_seeds_and_tuning_keep_the_finished_runs(done, tmp_path):
    job, first, before = done
    out = shutil.copytree(first, tmp_path / "out")
    kept = finish_times(out)
    summary = compare(
        job, ["fedavg:lr=1e-6", "scaffold"], out, seeds=3, tune=True, yardsticks=["alone"], jobs=1
    )
    assert kept.items() <= finish_times(out).items()
    pinned, tuned, alone = summary["methods"].values()
    assert pinned["accuracy"][:2] == before["methods"]["fedavg:lr=1e-6"]["accuracy"]
    assert pinned["tuning"] is None
    for row in (tuned, alone):
        tried = {step["lr"]: step["balanced_accuracy"] for step in row["tuning"]["tried"]}
        assert len(tried) >= 3
        assert tried[row["tuning"]["chosen"]] == max(tried.values())
        assert row["lr"] == [row["tuning"]["chosen"]] * 3
    for folder in (out / "tuning").iterdir():
        assert json.loads((folder / "run.json").read_text())["mode"] == "validate"
        assert tomllib.loads((folder / "job.toml").read_text())["seed"] == 0


def test_a_folder_of_another_job_is_refused(done):
    job, out, _ = done
    with pytest.raises(InputError, match="another job"):
        compare(job.with_overrides(["passes=3"]), "fedavg", out)


def test_changed_data_is_refused(done):
    job, out, _ = done
    rows = (job.folder / "rows.csv").read_bytes()
    (job.folder / "rows.csv").write_bytes(rows.replace(b"1", b"2", 1))
    try:
        with pytest.raises(InputError, match="data has changed"):
            compare(job, "fedavg", out)
    finally:
        (job.folder / "rows.csv").write_bytes(rows)


@pytest.mark.slow
def test_a_sweep_over_attacks_outlives_a_dead_worker_and_shows_the_worst_case(tmp_path):
    keys = ["simulation.sites=5", "simulation.attackers=1", "passes=8"]
    job, dies = Job.load(small_job(tmp_path), keys), "pooled:model.name=small_nets:die"
    methods = [dies, "heavy-ball:lr=0.5", "heavy-ball:lr=0.5:tolerate=1"]
    summary = compare(
        job, methods, tmp_path / "out", seeds=1, vary="simulation.attack=mimic,huge", yardsticks=[], jobs=1
    )
    assert summary["methods"][dies]["errors"] == ["Its process ended with code 7."]
    plain, cases = summary["methods"]["heavy-ball:lr=0.5"], summary["sweep"]["cases"]
    assert plain["worst_attack"] == "huge"
    assert cases["mimic"]["methods"]["heavy-ball:lr=0.5"]["accuracy"][0] > 0.5
    assert summary["methods"]["heavy-ball:lr=0.5:tolerate=1"]["accuracy"][0] > 0.5
    assert "worst attack" in (tmp_path / "out" / "report.html").read_text()


def is_alive(pid):
    found = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return found.strip()[:1] not in ("", "Z")


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_comparison_leaves_no_process_and_carries_on(tmp_path, number):
    command = [sys.executable, "-m", "unskew", "compare", small_job(tmp_path), "--out", tmp_path / "out"]
    command += ["--methods=fedavg", "--seeds=1", "--no-pooled", "--no-alone", "--set=passes=60"]
    command += ["--set=model.name=small_nets:dawdle"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as first:
        try:
            wait_for(lambda: any(path.stat().st_size for path in tmp_path.glob("out/runs/*/metrics.jsonl")))
        finally:
            os.killpg(first.pid, number)
        worker = int(next(tmp_path.glob("*.pid")).stem)
        first.wait()
        if number == signal.SIGINT:
            assert not is_alive(worker)
            assert (first.returncode, first.stderr.read()) == (130, "Stopped. The same command carries on.\n")
        wait_for(lambda: not is_alive(worker))
    (metrics,) = tmp_path.glob("out/runs/*/metrics.jsonl")
    begun = metrics.read_text()
    (tmp_path / "hurry").touch()
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    assert "fedavg reaches" in second.stderr
    assert metrics.read_text().startswith(begun)  # with their seconds, which a second try would not repeat


@pytest.mark.slow
def test_a_mistake_that_stops_every_run_is_bad_input_and_leaves_the_folder_free(tmp_path):
    path = small_job(tmp_path)
    with pytest.raises(InputError, match=r"No run finished.*nothing\.csv"):
        compare(Job.load(path, ["data.source=nothing.csv"]), "fedavg", tmp_path / "out", seeds=1, jobs=1)
    assert compare(Job.load(path), "fedavg", tmp_path / "out", seeds=1, jobs=2)["methods"]["fedavg"][
        "accuracy"
    ][0]
