"""What the vetted rule gains by remembering the sites."""

import pytest
import torch
from support.robust_cases import assert_near, defence, normal

from unskew.base.rng import stream
from unskew.strategies.robust.attacks import ATTACKS
from unskew.strategies.robust.vetting import Similarities
from unskew.strategies.state import State

WIDTH = 400


def vet(state, sites, rows, f, *, learns=True):
    return defence("vetted", min(f, (len(rows) - 1) // 2))(
        rows, 0, memory=Similarities(state, list(sites), f, learns=learns)
    )


def attacked(attack, step, honest=7, liars=3):
    rows = 0.1 + normal(honest, WIDTH, seed=step)
    return rows, torch.cat([rows, ATTACKS.parse(attack).forge(rows, liars, None, stream(step), step, {})])


@pytest.fixture
def state():
    return State(torch.zeros(WIDTH), torch.zeros(0))


@pytest.mark.parametrize("attack", ["sign-flip", "foe", "alie", {"name": "alie", "jitter": 0.7}])
def test_liars_that_push_together_end_up_with_no_say(state, attack):
    errors = []
    for step in range(4):
        honest, rows = attacked(attack, step)
        errors.append(float((vet(state, "abcdefgxyz", rows, 3) - honest.mean(0)).norm()))
    assert errors[0] > 1  # with no record yet
    assert errors[-1] < 1e-4


def test_honest_sites_are_simply_averaged(state):
    for step in range(5):
        rows = normal(10, WIDTH, seed=step)
        assert_near(vet(state, "abcdefghij", rows, 3), rows.mean(0))


def test_evidence_from_one_class_protects_another_where_the_liars_are_half(state):
    vet(state, "abcdexy", attacked("sign-flip", 0, 5, 2)[1], 2)
    honest, rows = attacked("foe", 1, 2, 2)
    assert_near(vet(state, "fgxy", rows, 2), honest.mean(0))


def test_framed_honest_sites_do_not_let_far_liars_in(state):
    vet(state, "defgxyzabc", attacked("alie", 0)[1], 3)  # a, b and c now look like a ring
    honest, rows = attacked({"name": "huge", "value": 1e6}, 1)
    assert_near(vet(state, "abcdefgxyz", rows, 3), honest[3:].mean(0), 1e-3)


def test_an_attackers_trials_leave_no_record(state):
    rows = attacked("alie", 0)[1]
    first, second = (vet(state, "abcdefgxyz", rows, 3, learns=False) for _ in range(2))
    assert torch.equal(first, second)
    assert not state.tensors["vetting"].any()
