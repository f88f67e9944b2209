"""The same job gives the same run: again, after a stop, and from the run folder's job.toml."""

import numpy as np
import pytest
import torch
from support.lab import assert_same, distance, images

from unskew import InputError, Job
from unskew.strategies.presets import PRESETS

HOLDINGS = {"a": (6, 3, 1), "b": (7, 3, 0), "c": (1, 2, 3), "d": (2, 2, 2)}
TRAIN = {"schedule": "cosine", "sites_per_round": 3, "epochs": 2}
TIMELESS = ("round", "sites", "progress", "passes", "accuracy", "loss", "alpha", "dropped", "rejected")


def some_slow(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def check_resuming(lab, job):
    unbroken, out = lab.simulate(job), lab.out()
    lab.stopped(job, out, after=2)
    assert not (out / "result.json").exists()
    heard = []
    resumed = lab.simulate(job, out, watch=lambda line: heard.append(line["round"]))
    assert heard == list(range(3, unbroken.result["rounds"] + 1))
    assert_same(resumed.weights, unbroken.weights, 0)
    for ours, theirs in zip(resumed.metrics, unbroken.metrics, strict=True):
        assert [ours.get(key) for key in TIMELESS] == [theirs.get(key) for key in TIMELESS]
    assert resumed.result["rejected"] == unbroken.result["rejected"]


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "alone"])
def test_a_resumed_run_equals_an_unbroken_one(lab, name):
    model = {"name": "nets:" + {"stratify-relay": "dropout", "inco": "resnet"}.get(name, "normed_dropout")}
    keys = {"model": model, "data": {"augment": ["flip", "crop"]}, "rounds": 7, "evaluate_every": 2}
    keys |= {"train": None, "privacy": None} if name == "auto" else {"train": TRAIN}
    check_resuming(lab, lab.job(name, HOLDINGS, **keys))


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        (
            {"name": "heavy-ball", "rule": "centered-clipping", "pre": "bucketing", "tolerate": 1},
            {"simulation": {"attackers": 1, "attack": "alie-tuned"}},
        ),
        ({"name": "fedbss", "curriculum": {"warmup": "auto", "patience": 1}}, {"train": {"epochs": 2}}),
        ("fedavg", {"train": {"compression": "int8"}, "simulation": {"attackers": 1, "attack": "nan"}}),
        ("heavy-ball", {"privacy": {"secure_aggregation": True}}),
    ],
    ids=["attack", "warm-up", "rounding", "masks"],
)
def test_so_does_one_whose_other_parts_remember(lab, method, keys):
    check_resuming(lab, lab.job(method, HOLDINGS, rounds=6, **keys))


def test_the_seed_decides_the_run_and_the_callers_generator_is_left_alone(lab):
    before, keys = torch.get_rng_state(), {"model": {"name": "nets:dropout"}}
    first = lab.run(seed=1, **keys)
    assert torch.get_rng_state().equal(before)
    torch.rand(3)
    assert_same(lab.run(seed=1, **keys).weights, first.weights, 0)
    assert distance(lab.run(seed=2, **keys).weights, first.weights) > 0.01


def test_a_finished_run_is_not_repeated_and_another_job_is_refused(lab):
    ran, heard = lab.run(), []
    assert lab.simulate(ran.job, ran.folder, watch=heard.append).result == ran.result
    assert not heard
    with pytest.raises(InputError, match="holds another job"):
        lab.simulate(lab.job(seed=1), ran.folder)


def test_changed_data_is_not_resumed(lab):
    lab.stopped(job := lab.job(), out := lab.out(), after=1)
    x, y = images((5, 5, 5), 99)
    np.savez(job.data.source[0], x=x, y=y)
    with pytest.raises(InputError, match="data has changed"):
        lab.simulate(job, out)


NOISY = {"sites": 4, "alpha": 1.0, "label_noise": 0.2}  # a clean test set is set aside before dealing
ATTACKED = {"sites": 5, "attackers": 1, "attack": {"name": "alie", "z": 0.5}}


def check_repeating(lab, method, simulation):
    x, y = images((40, 30, 20), 0)
    np.savez(lab.folder / "all.npz", x=x, y=y)
    table = {
        "data": {"source": "all.npz"},
        "model": {"name": "nets:resnet" if method == "inco" else "nets:dropout"},
        "passes": 2,
        "evaluate_every": 99,
    }
    first = lab.simulate(Job.from_table(table | {"method": method, "simulation": simulation}, lab.folder))
    again = lab.simulate(Job.load(first.folder / "job.toml"))
    assert_same(again.weights, first.weights, 0)
    for key in ("method", "rounds", "accuracy", "scored_on"):
        assert again.result[key] == first.result[key]
    assert (again.folder / "job.toml").read_text() == (first.folder / "job.toml").read_text()


@pytest.mark.parametrize("name", some_slow(PRESETS, ("auto", "fedwcm-x", "alone")))
def test_the_run_folders_job_repeats_the_run(lab, name):
    check_repeating(lab, name, NOISY)


def test_the_run_folders_job_repeats_an_attack(lab):
    check_repeating(lab, {"name": "wola", "tolerate": 1}, ATTACKED)


def test_a_part_that_auto_may_not_choose_makes_another_job(lab):
    ran = lab.run({"name": "auto"})
    with pytest.raises(InputError, match="holds another job"):
        lab.simulate(lab.job({"name": "auto", "refit": False}), ran.folder)
