"""Simulated attackers, from the job's keys to the model."""

import pytest
import torch
from support.lab import Ran, assert_same, distance

from unskew import InputError
from unskew.server.run.folder import run_folder
from unskew.server.serve import run_job, to_the_end
from unskew.simulation.run import Simulation
from unskew.strategies.robust.attacks import ATTACKS

HONEST = dict.fromkeys("abcde", (12, 6, 2))
TWO = {"attackers": 2}


@pytest.mark.parametrize("method", ["scaffold", "fedcm", "heavy-ball", "strata"])
def test_nan_attackers_are_named_and_leave_no_trace(lab, method):
    honest = dict.fromkeys("ab", (12, 6, 2))  # each is copied once, so a census finds the same scaling
    rounds = 1 if method == "scaffold" else 3  # its shared control divides by all the members
    ran = lab.run(method, honest, simulation=TWO | {"attack": "nan"}, rounds=rounds)
    assert ran.result["rejected"] == {"attacker-0": rounds, "attacker-1": rounds}
    assert all(line["rejected"] == ["attacker-0", "attacker-1"] for line in ran.metrics)
    assert all(line["sites"] == ["a", "b"] for line in ran.metrics)
    assert_same(ran.weights, lab.run(method, honest, rounds=rounds).weights)


@pytest.mark.parametrize(("method", "vector"), [("scaffold", "control"), ("fedcm", "shared-momentum")])
def test_attacks_reach_the_side_vectors_and_the_defence_keeps_them_out(lab, method, vector):
    sizes = []
    for tolerate in (0, 2):
        attack = {"attack": {"name": "gaussian", "deviation": 1000}}
        job = lab.job({"name": method, "tolerate": tolerate}, HONEST, simulation=TWO | attack)
        sizes.append(lab.stopped(job, lab.out(), after=1)[vector].abs().max())
    assert sizes[0] > 1000
    assert sizes[1] < 1


@pytest.mark.parametrize("method", ["fedavg", "heavy-ball", "strata"])
def test_a_defence_survives_what_ruins_the_mean(lab, method):
    keys = {"simulation": TWO | {"attack": {"name": "foe", "tau": 5}}, "rounds": 12, "train": {"lr": 0.2}}
    plain, robust = (lab.run({"name": method, "tolerate": f}, HONEST, **keys).result for f in (0, 2))
    assert plain["accuracy"] < 0.4
    assert robust["accuracy"] > 0.7


@pytest.mark.parametrize("attack", ATTACKS.members)
def test_every_attack_runs(lab, attack):
    ran = lab.run({"name": "heavy-ball", "tolerate": 2}, HONEST, simulation=TWO | {"attack": attack})
    assert bool(ran.result["rejected"]) == (attack in ("nan", "inf"))
    assert 0 < distance(ran.weights, ran.fresh_model().state_dict()) < 0.1
    assert torch.tensor([line["dissimilarity"] for line in ran.metrics], dtype=torch.float64).isfinite().all()


def test_false_counts_move_the_global_target_but_not_the_robust_one(lab):
    def target(name):
        method = {"name": "wola", "objective": {"target": name}, "tolerate": 2}
        return lab.run(method, HONEST, simulation=TWO | {"false_counts": True}, rounds=1).notes["target"]

    assert target("global") == pytest.approx([60 / 140, 30 / 140, 50 / 140], abs=1e-3)
    assert target("robust") == pytest.approx([0.6, 0.3, 0.1], abs=1e-3)


def test_the_budget_counts_only_honest_rows(lab):
    result = lab.run("fedavg", HONEST, simulation=TWO, passes=3).result
    assert (result["rounds"], result["passes"]) == (3, 3)


def test_pooled_leaves_the_attackers_out(lab):
    assert_same(lab.run("pooled", HONEST, simulation=TWO).weights, lab.run("pooled", HONEST).weights, 0)


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("stratify", "stratified loop does not have"),
        ({"name": "fedavg", "tolerate": 4}, "with 7 sites a round"),
    ],
)
def test_impossible_set_ups_are_refused(lab, method, reason):
    with pytest.raises(InputError, match=reason):
        lab.run(method, HONEST, simulation=TWO)


def test_a_liar_that_was_rejected_before_its_update_is_still_defended_against(lab):
    job = lab.job({"name": "fedavg", "tolerate": 1}, simulation={"attackers": 1, "attack": "huge"})
    stage, out = Simulation.of(job, "cpu"), lab.out()
    (liar,) = stage.env.attackers
    stage.env.breaches.append((liar, "a frame came out of turn"))
    with run_folder(out, job, "simulate") as folder:
        ran = Ran(job, out, run_job(stage.job, stage.env, folder, to_the_end(lambda line: None)))
    assert ran.result["rejected"] == {liar: 1}
    assert_same(ran.weights, lab.simulate(job).weights, 0)
