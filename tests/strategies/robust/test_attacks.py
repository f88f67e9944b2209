import json
import math

import numpy as np
import pytest
import torch
from support.robust_cases import SEVEN, assert_near, defence, normal

from unskew.strategies.robust.attacks import ALIE, ATTACKS

HONEST = SEVEN[:6]
MEAN, DEVIATION = torch.tensor([4.333333, 2.166667]), torch.tensor([2.658320, 2.316607])
FORGERS = [name for name in ATTACKS.members if name != "label-flip"]


class Trials:
    """A real defence that counts how often it is tried."""

    def __init__(self, chain="multi-krum", f=1):
        self.defence, self.count = defence(chain, f), 0

    def __call__(self, rows):
        self.count += 1
        return self.defence(rows, 0)

    def damage(self, honest, forged):
        return torch.dist(self.defence(torch.cat([honest, forged]), 0), honest.mean(0)).item()


def forge(attack, honest=HONEST, count=1, trials=None, step=0, memory=None, seed=0):
    rng, memory = np.random.default_rng(seed), {} if memory is None else memory
    return ATTACKS.parse(attack).forge(honest, count, trials or Trials(), rng, step, memory)


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        ("sign-flip", (-4.333333, -2.166667)),
        ("alie", (8.320814, 5.641577)),
        ({"name": "alie", "z": -1}, MEAN - DEVIATION),
        ({"name": "alie", "z": "formula"}, MEAN),
        ("foe", (-8.666667, -4.333333)),
        ("mimic", (2, 1)),
        ({"name": "mimic", "target": 8}, (8, 0)),
        ("huge", (1e30, 1e30)),
        ("inf", (math.inf, math.inf)),
    ],
)
def test_worked_example(attack, expected):
    assert_near(forge(attack)[0], expected)


@pytest.mark.parametrize(
    ("attack", "factor", "expected", "damage"),
    [("alie-tuned", -1.75, MEAN - 1.75 * DEVIATION, 1.421692), ("foe-tuned", 0.25, -0.25 * MEAN, 1.516578)],
)
def test_a_tuned_attack_is_at_its_best_from_its_first_step(attack, factor, expected, damage):
    memory = {}
    forged = forge(attack, step=7, memory=memory)
    assert memory["factor"] == factor
    assert_near(forged[0], expected)
    assert Trials().damage(HONEST, forged) == pytest.approx(damage, abs=1e-5)


@pytest.mark.parametrize(
    ("n", "f", "z"), [(7, 1, 0), (17, 2, 0.083652), (17, 4, 0.293381), (17, 8, 1.220640), (2, 1, 0)]
)
def test_alie_formula(n, f, z):
    assert ALIE.formula(n, f) == pytest.approx(z, abs=1e-5)


@pytest.mark.parametrize("attack", ["alie-tuned", "foe-tuned"])
def test_a_tuned_attack_stays_strong_at_under_one_trial_a_step(attack):
    trials, memory = Trials("nnm+trimmed-mean", 3), {}
    for step in range(41):
        honest = normal(8, 200, seed=step) + (1 - step / 60) * normal(200, seed=99)
        forged = forge(attack, honest, 3, trials, step, memory)
        memory = json.loads(json.dumps(memory))  # as a checkpoint would
        if step == 0:
            trials.count = 0
    assert 0 < trials.count <= 4 * 8
    best = forge(attack, honest, 3, trials)
    assert trials.damage(honest, forged) >= 0.9 * trials.damage(honest, best)


def test_the_whole_grid_can_be_searched_at_every_step():
    trials, memory = Trials(), {}
    for step in range(2):
        forge({"name": "alie-tuned", "search": "grid", "every": 1}, trials=trials, step=step, memory=memory)
    assert trials.count == 2 * 81


def test_gaussian_attackers_draw_apart_from_the_given_stream():
    attack, honest = {"name": "gaussian", "mean": 2, "deviation": 3}, torch.zeros(3, 20_000)
    noise = forge(attack, honest, 2)
    assert_near(noise.mean(1), (2, 2), 0.1)
    assert_near(noise.std(1), (3, 3), 0.1)
    assert abs(torch.corrcoef(noise)[0, 1]) < 0.05
    assert torch.equal(noise, forge(attack, honest, 2))
    assert not torch.equal(noise, forge(attack, honest, 2, seed=1))


def test_nan_spoils_every_coordinate_or_just_one():
    assert forge("nan").isnan().all()
    (row,) = forge({"name": "nan", "coordinates": "one"})
    assert row.isnan().sum() == 1
    assert_near(row[~row.isnan()], MEAN[~row.isnan()])


def test_huge_must_stay_finite():
    with pytest.raises(ValueError, match="less than or equal"):
        ATTACKS.parse({"name": "huge", "value": 1e39})


def test_alie_beside_one_honest_site_copies_it():
    assert torch.equal(forge("alie", HONEST[:1]), HONEST[:1])


@pytest.mark.parametrize("attack", FORGERS)
def test_every_attack_gives_a_row_each_and_leaves_the_honest_alone(attack):
    assert not ATTACKS.parse(attack).flips_labels
    for h, count in [(6, 2), (1, 1), (0, 2), (6, 0)]:
        honest = HONEST[:h].clone()
        forged = forge(attack, honest, count, Trials("mean"))
        assert (forged.shape, forged.dtype) == ((count, 2), torch.float32)
        forged[:1] = 77
        assert torch.equal(honest, HONEST[:h])


def test_label_flip_trains_instead():
    assert ATTACKS.parse("label-flip").flips_labels
    with pytest.raises(TypeError, match="train"):
        forge("label-flip")
