"""The model `auto`: what it tries, what it takes, and that it says why."""

import re
import signal

import numpy as np
import polars as pl
import pytest
from support.lab import assert_same
from support.tree_jobs import job_for, patients, simulated, thirds

import unskew
from unskew import Job
from unskew.client.training.grower import Grower
from unskew.data.schema import Schema
from unskew.errors import BadMessage, Stopped
from unskew.queries import TrialLosses, disclosures
from unskew.server.training.selection import candidates
from unskew.server.training.trials import Trials
from unskew.simulation.dry_run import dry_run
from unskew.tasks.verdict import Verdict, cannot_catch_up, favourite

TRAIN, TEST = patients(2400), patients(600, seed=1)


def auto_job(folder, train=TRAIN, test=TEST, **keys):
    return job_for(folder, thirds(train, "label"), test, model="auto", **{"rounds": 10} | keys)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return simulated(auto_job(tmp_path_factory.mktemp("auto")))


def test_it_takes_trees_for_a_band_and_says_why(run):
    trials = run.notes["trials"]
    assert run.result["model"] == min(trials, key=trials.get) == "trees" and len(trials) == 3
    assert "The model is trees: on" in run.notes["reasons"][0]
    assert unskew.load(run.folder).evaluate(TEST)["auc"] == run.result["auc"] > 0.85
    assert any("gradients by node" in line for line in run.notes["disclosed"])


def test_its_job_names_the_winner_and_repeats_the_run(run):
    again = simulated(job := Job.load(run.folder / "job.toml"), "again")
    assert job.model.name == "trees" and again.result["bytes_up"] < run.result["bytes_up"] - 3 * 10 * 15_000
    assert_same(again.weights, run.weights, 0)
    assert 0 < run.result["exchanges"] - again.result["exchanges"] < 10  # less than one network's rounds


def test_stopped_in_a_trial_it_goes_on_from_there(run, tmp_path, monkeypatch):
    job, grow, rounds = auto_job(tmp_path), Grower.level, []

    def stopping(self, request):
        rounds.append(request.round)
        if request.round == 3 and rounds.count(3) == 1:
            signal.raise_signal(signal.SIGINT)
        return grow(self, request)

    monkeypatch.setattr(Grower, "level", stopping)
    with pytest.raises(Stopped):
        simulated(job)
    before = len(rounds)
    resumed = simulated(job)
    assert rounds[before] == 3 and resumed.notes["trials"] == run.notes["trials"]
    assert_same(resumed.weights, run.weights, 0)


@pytest.mark.slow
def test_it_takes_linear_for_a_line_and_then_trains_it_on_all_rows(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 8))
    frame = pl.DataFrame(x).with_columns(label=(x.sum(1) + rng.logistic(size=1200) > 0).astype(int))
    run = simulated(auto_job(tmp_path, frame, None, rounds=25))
    named = simulated(job_for(tmp_path, thirds(frame, "label"), model="linear", rounds=25), "named")
    assert run.result["model"] == "linear"
    assert_same(run.weights, named.weights, 0)


def test_rows_of_a_few_cases_get_trees(tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 2, (2, 900))
    frame = pl.DataFrame({"a": a, "b": b, "label": (a ^ b) | (rng.random(900) < 0.1 * a)})
    run = simulated(auto_job(tmp_path, frame, None))
    assert run.result["model"] == "trees" and "too few cases" in run.notes["reasons"][0]
    assert run.result["accuracy"] > 0.9


def test_under_differential_privacy_it_tries_nothing(tmp_path):
    run = simulated(auto_job(tmp_path, privacy={"epsilon": 8.0}, rounds=3))
    assert run.result["model"] == "linear" and "trials" not in run.notes
    assert "would spend privacy.epsilon" in run.notes["reasons"][0]


def test_a_blind_server_chooses_between_networks(tmp_path):
    run = simulated(auto_job(tmp_path, test=None, privacy={"blind_server": True}, rounds=3))
    assert list(run.notes["trials"]) == ["linear", "mlp"]
    assert "Trees are not tried, since they cannot have privacy.blind_server." in run.notes["reasons"]


@pytest.mark.parametrize(
    ("settings", "shape", "names", "why"),
    [
        ([], (3, 32, 32), ["cnn"], "images"),
        (["privacy.epsilon=3"], (3, 32, 32), ["scattering"], "noise"),
        ([], (5000,), ["linear", "mlp"], "5,000 histograms"),
        ([], (1400,), ["linear", "mlp"], "1,400 histograms, of 1,500 rows"),
        (["method.tolerate=1"], (9,), ["mlp"], "a site that lies"),
        (["method.max_bytes=1e6"], (9,), ["mlp"], "method.max_bytes"),
        (["method.name=fedavg"], (9,), ["linear", "mlp"], "fedavg trains networks"),
        (["train.lr=0.01"], (9,), ["linear", "mlp"], "train.lr is given"),
    ],
)
def test_it_keeps_to_what_the_job_allows(settings, shape, names, why):
    job = Job.from_table({"model": {"name": "auto"}}).with_overrides(settings)
    schema = Schema(kind="image" if len(shape) == 3 else "array", classes=("a", "b"), input_shape=shape)
    found, (reason,) = candidates(job, schema, 1500)
    assert found == names and why in reason
    assert ("for trees" in disclosures.page(job)) == (not settings)


def verdict(losses):
    return Verdict([10] * 16 + [100] * 16 + [round(1e7 * loss) for loss in [*losses + 1, *losses]])


def test_a_trial_has_lost_only_if_its_pace_could_not_close_the_gap():
    base, jitter = np.linspace(0.2, 0.8, 16), np.tile([0.2, -0.2], 8)
    before, now = verdict(base + 0.12), verdict(base + 0.1)
    assert [cannot_catch_up(before, now, strides, verdict(base)) for strides in (4, 6)] == [True, False]
    assert not cannot_catch_up(before, now, 4, verdict(base + jitter))


@pytest.mark.slow
def test_trees_that_have_clearly_lost_are_dropped(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 30))
    frame = pl.DataFrame(x).with_columns(label=(x.sum(1) > 0).astype(int))
    run = simulated(auto_job(tmp_path, frame, None, rounds=32))
    (last,) = re.findall(r"The trial of trees ended after round (\d+)", " ".join(run.notes["reasons"]))
    assert run.result["model"] != "trees" and int(last) <= 24


def test_the_simplest_wins_a_tie():
    base, jitter = np.linspace(0.2, 0.8, 16), np.tile([0.1, -0.1], 8)
    assert favourite({"linear": verdict(base), "trees": verdict(base + jitter - 0.02)}) == "linear"
    assert favourite({"linear": verdict(base), "trees": verdict(base + jitter / 10 - 0.02)}) == "trees"


def test_a_dry_run_counts_every_trial(run, tmp_path):
    estimate = dry_run(auto_job(tmp_path), "cpu")
    assert list(estimate["trials"]) == ["linear", "mlp", "trees"]
    assert run.result["exchanges"] < estimate["exchanges"] < 2 * run.result["exchanges"]


def test_a_verdict_that_lacks_a_site_is_never_summed_and_the_run_says_so(tmp_path, monkeypatch):
    share, read, summed = TrialLosses.share, TrialLosses.read, set()

    def failing(query, site):
        if (site.name, query.model) == ("site-3", "mlp"):
            raise BadMessage("it is away")
        return share(query, site)

    monkeypatch.setattr(TrialLosses, "share", failing)
    monkeypatch.setattr(
        TrialLosses, "read", lambda query, *rest: summed.add(query.model) or read(query, *rest)
    )
    run = simulated(job_for(tmp_path, [patients(200, seed) for seed in range(4)], model="auto", rounds=2))
    assert list(run.notes["trials"]) == ["linear", "trees"]
    assert summed == {"linear", "trees"}
    assert "The trial of mlp does not count" in run.notes["reasons"][1]


def test_with_no_verdict_it_does_not_blame_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(Trials, "_judged", lambda trials, trial: (None, []))
    run = simulated(auto_job(tmp_path, TRAIN[:300], rounds=1))
    assert run.notes["reasons"][0] == "The model is linear, the simplest: no trial counts."
