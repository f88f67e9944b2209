"""A whole simulation of each preset against the paper's loop, and the reductions of one method to another."""

import pytest
import torch
from support import naive
from support.lab import EVEN, SKEWED, assert_same, distance

SMALL = {"name": "nets:small"}
LOCAL = {"epochs": 2, "lr": 0.2, "sites_per_round": 2, "weight_decay": 0.01, "clip": 0.8}
ADAPTIVE = {"lr": 0.02, "beta1": 0.8, "beta2": 0.9, "tau": 0.01}
HEAVY = {"name": "momentum", "beta": 0.9, "nesterov": False}


def check(ran, loop, **settings):
    reference = naive.Naive(ran)
    expected = reference.at(loop(reference, **settings)).state_dict()
    assert distance(expected, reference.model.state_dict()) > 1e-3
    assert_same(ran.weights, expected)


@pytest.mark.parametrize(
    ("name", "slot", "settings"),
    [
        ("fedavg", None, {}),
        ("fedavgm", "optimizer", {"beta": 0.7, "nesterov": True}),
        ("fedavgm", "optimizer", {"beta": 0.7, "nesterov": False}),
        ("fedadam", "optimizer", ADAPTIVE),
        ("fedyogi", "optimizer", ADAPTIVE),
        ("fedexp", "optimizer", {"eps": 0.001}),
        ("fedprox", "corrections", {"mu": 0.5}),
        ("scaffold", None, {}),
        ("fednova", None, {}),
        ("fedlc", "objective", {"tau": 0.7}),
        ("fedrs", "objective", {"factor": 0.3}),
        ("fedcm", "corrections", {"alpha": 0.3}),
        ("fedbss", "curriculum", {"warmup": 1}),
    ],
)
def test_local_epochs(lab, name, slot, settings):
    method = {"name": name} | ({slot: settings} if slot else {})
    check(lab.run(method, model=SMALL, train=LOCAL, rounds=4), getattr(naive, name), **settings)


@pytest.mark.parametrize("name", ["fedavg", "fednova"])
def test_local_momentum(lab, name):
    check(lab.run(name, model=SMALL, train=LOCAL | {"momentum": 0.6}), getattr(naive, name))


def test_fedexp_extrapolates_when_updates_cancel_out(lab):
    apart = {"a": (9, 0, 0), "b": (0, 9, 0), "c": (0, 0, 9)}
    ran = lab.run({"name": "fedexp", "optimizer": {"eps": 1e-6}}, apart, model=SMALL, rounds=1)
    check(ran, naive.fedexp, eps=1e-6)
    with pytest.raises(AssertionError):
        check(ran, naive.fedexp, eps=1e6)


@pytest.mark.parametrize(("name", "score"), [("fedwcm", "abs"), ("fedwcm", "deficit"), ("fedwcm-x", "abs")])
def test_fedwcm(lab, name, score):
    method = {"name": name, "weighting": {"score": score}, "corrections": {"alpha": 0.1}}
    ran = lab.run(method, model=SMALL, train=LOCAL, rounds=4)
    check(ran, naive.fedwcm, score=score, sizes=name == "fedwcm-x")


def test_scaffold_with_sites_of_very_unequal_size(lab):
    holdings = {"a": (10, 5, 5), "b": (2000, 2000, 1000), "c": (1, 1, 0)}
    check(lab.run("scaffold", holdings, train={"batch_size": 250}), naive.scaffold)


def test_sfl_visits_every_site_in_each_lap(lab):
    ran = lab.run("sfl", model=SMALL, rounds=12)
    check(ran, naive.fedavg)  # of one site a round
    route = [site for line in ran.metrics for site in line["sites"]]
    laps = {tuple(route[i : i + 3]) for i in range(0, 12, 3)}
    assert len(laps) > 1
    assert all(sorted(lap) == ["a", "b", "c"] for lap in laps)


WHOLE = {"batch_size": 50, "lr": 0.5, "weight_decay": 0.01, "clip": 0.8}


@pytest.mark.parametrize("sites_per_round", [2, 3])
def test_heavy_ball(lab, sites_per_round):
    method = {"name": "heavy-ball", "loop": {"momentum": 0.8}}
    ran = lab.run(method, model=SMALL, train=WHOLE | {"sites_per_round": sites_per_round}, rounds=5)
    check(ran, naive.wola, beta=0.8)


@pytest.mark.parametrize(
    ("target", "shares"),
    [("global", [0.56, 0.30, 0.14]), ("uniform", [1 / 3] * 3), ([1, 1, 2], [0.25, 0.25, 0.5])],
)
def test_wola_with_a_median(lab, target, shares):
    aligned = {"target": target, "eps": 0.001}
    method = {"name": "wola", "loop": {"momentum": 0.8}, "objective": aligned, "rule": "median"}
    ran = lab.run(method, model=SMALL, train=WHOLE, rounds=4)
    check(ran, naive.wola, beta=0.8, target=torch.tensor(shares), combine=lambda rows: rows.median(0).values)
    assert ran.notes["coverage"] == pytest.approx({"a": 1, "b": 1 - shares[2], "c": 1}, abs=1e-4)
    assert all(line["dissimilarity"] > 0 for line in ran.metrics)


@pytest.mark.parametrize("loop", ["pooled", "minibatch", "stratified"])
def test_steps_on_one_batch(lab, loop):
    method = {"name": "fedavg", "loop": loop, "optimizer": HEAVY}
    check(lab.run(method, model=SMALL, train=WHOLE), naive.pooled, beta=0.9)


UNWEIGHTED = {"name": "fedavg", "weighting": "uniform"}
EQUAL_SIZES = {"a": (8, 3, 1), "b": (9, 3, 0), "c": (2, 4, 6)}
ONE_SITE = {"a": (12, 6, 2)}


@pytest.mark.parametrize(
    ("method", "simpler", "holdings", "keys"),
    [
        ({"name": "fedavgm", "optimizer": {"beta": 0}}, "fedavg", SKEWED, {}),
        ({"name": "fedprox", "corrections": {"mu": 0}}, "fedavg", SKEWED, {}),
        ({"name": "fedlc", "objective": {"tau": 0}}, "fedavg", SKEWED, {}),
        ({"name": "fedrs", "objective": {"factor": 1}}, "fedavg", SKEWED, {}),
        ({"name": "fedcm", "corrections": {"alpha": 1}}, UNWEIGHTED, SKEWED, {}),
        ({"name": "fedbss", "curriculum": {"warmup": 0}}, "fedavg", SKEWED, {}),
        ({"name": "fedbss", "curriculum": {"warmup": 3}}, "fedavg", SKEWED, {"train": {"epochs": 3}}),
        ({"name": "fedavg", "rule": "trimmed-mean"}, UNWEIGHTED, SKEWED, {}),
        ("fednova", "fedavg", EVEN, {}),
        ("scaffold", "fedavg", EVEN, {"rounds": 1}),
        ("fedwcm", "fedcm", EVEN, {}),
        ("fedwcm-x", "fedwcm", EQUAL_SIZES, {}),
        ("sfl", "fedavg", ONE_SITE, {}),
        ({"name": "wola", "objective": {"target": "global", "eps": 0}}, "heavy-ball", ONE_SITE, {}),
    ],
)
def test_reductions(lab, method, simpler, holdings, keys):
    assert_same(lab.run(method, holdings, **keys).weights, lab.run(simpler, holdings, **keys).weights, 1e-6)
