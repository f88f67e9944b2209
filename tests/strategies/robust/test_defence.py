import subprocess
import sys

import pytest
import torch
from support.robust_cases import ROBUST, SEVEN, assert_near, defence, normal

from unskew.strategies.robust.defence import Defence
from unskew.strategies.robust.preaggregators import Bucketing
from unskew.strategies.robust.rules import Median
from unskew.strategies.state import State


@pytest.mark.parametrize(
    ("chain", "f", "least", "arithmetic"),
    [
        ("trimmed-mean", 3, 7, "2f + 1 = 7"),
        ("nnm+mean", 2, 5, "nnm needs 2f + 1 = 5"),
        ("foundation+median", 2, 5, "foundation needs 2f + 1 = 5"),
        ("krum", 1, 4, "max(2f + 1, f + 3) = 4"),
        ("multi-krum", 8, 17, "max(2f + 1, f + 3) = 17"),
        ("bulyan", 2, 11, "4f + 3 = 11"),
    ],
)
def test_too_few_sites_are_refused_with_the_arithmetic(chain, f, least, arithmetic):
    defence(chain, f).check(least)
    with pytest.raises(ValueError, match="lower `tolerate`") as refusal:
        defence(chain, f).check(least - 1)
    assert arithmetic in str(refusal.value)


@pytest.mark.parametrize("rule", ROBUST)
def test_no_rule_falls_back_when_sites_drop_out(rule):
    with pytest.raises(ValueError, match="gets 4"):
        defence(rule, 2)(SEVEN[:4], 0)


def test_the_rule_is_checked_against_the_buckets():
    with pytest.raises(ValueError, match=r"17 updates into 6.*`size`.*gets 6"):
        Defence((Bucketing(size=3),), Median(), 3).check(17)


def test_default_buckets_always_leave_enough():
    for n in range(1, 60):
        for f in range((n + 1) // 2):
            defence("bucketing+median", f).check(n)


def test_mda_refuses_a_search_that_would_not_end():
    with pytest.raises(ValueError, match="30,045,015 ways"):
        defence("mda", 10).check(30)


def test_multi_krum_cannot_keep_more_than_the_honest():
    with pytest.raises(ValueError, match="at most n - f = 7 - 2 = 5"):
        defence("multi-krum", 2, keep=6).check(7)


def test_no_updates_are_refused():
    with pytest.raises(ValueError, match="at least one site"):
        defence("mean", 0).check(0)


def test_krum_warns_once_outside_its_proof(caplog):
    for _ in range(3):
        defence("krum", 40).check(81)
    defence("krum", 40).check(83)
    assert caplog.messages == ["krum is only proven for 2f + 3 = 83 updates or more, and gets 81."]


def test_clipping_comes_before_mixing_whatever_the_order_given():
    clipped = SEVEN * (2 / SEVEN.norm(dim=1, keepdim=True)).clamp(max=1)
    for chain in ("nnm+clip+median", "clip+nnm+median"):
        assert_near(defence(chain, 2)(SEVEN, 0), defence("nnm+median", 2)(clipped, 0))


def test_another_seed_draws_other_buckets():
    rows, bucketed = normal(12, 4), defence("bucketing+median", 1)
    assert not torch.equal(bucketed(rows, 0), bucketed(rows, 1))


def test_the_mean_heeds_weights():
    mean = defence("mean", 0)
    assert mean.is_mean
    assert_near(mean(SEVEN[:2], 0, weights=torch.tensor([30, 10])), (3, 1.5))


@pytest.mark.parametrize("weights", [(0.0, 0.0), (2.0, -1.0), (1.0, float("nan")), (1.0, float("inf"))])
def test_senseless_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        defence("mean", 0)(SEVEN[:2], 0, weights=torch.tensor(weights))


def test_only_centered_clipping_remembers_its_last_result():
    for name in ROBUST:
        rule, state = defence(name, 1).rule, State(torch.zeros(2), torch.zeros(0))
        rule.remember(state, "0", torch.ones(2))
        assert bool(state.tensors) == (name == "centered-clipping")


def test_a_model_without_buffers_gives_an_empty_result():
    assert defence("nnm+median", 1)(torch.zeros(3, 0), 0).shape == (0,)


def test_checking_a_defence_loads_neither_torch_nor_numpy():
    script = """
import sys
from unskew.strategies.robust.attacks import ATTACKS
from unskew.strategies.robust.defence import Defence
from unskew.strategies.robust.preaggregators import PREAGGREGATORS
from unskew.strategies.robust.rules import RULES
for attack in ATTACKS.members:
    ATTACKS.parse(attack)
for rule in RULES.members:
    Defence((), RULES.parse(rule), 1).check(9)
Defence(tuple(map(PREAGGREGATORS.parse, PREAGGREGATORS.members)), RULES.parse("median"), 1).check(9)
"""
    probe = "print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script + probe], text=True).strip() == "[]"
