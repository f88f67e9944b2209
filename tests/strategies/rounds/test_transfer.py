"""What travels: compressed updates, and masked ones."""

import pytest
import torch
from support.lab import assert_same, distance

from unskew import InputError
from unskew.errors import BadMessage
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.uplink import BLOCK, Plain, Upload
from unskew.strategies.state import Facts, State
from unskew.strategies.train import Train

SECURE = {"secure_aggregation": True}


def round_trip(rows, compression):
    uplink = Plain(Plan(None, Train(compression=compression), Facts(1, 1, 1, None, rows.shape[-1])))
    state = State(torch.zeros(rows.shape[-1]), torch.zeros(0))
    share, seal = uplink.send(Upload("a", 1, rows, state.buffers), None)
    reply = seal(share.values)
    return uplink.receive(state, "a", reply, len(rows) if rows.ndim > 1 else None).delta


def test_int8_is_right_on_average_even_for_values_below_one_level():
    values = torch.tensor([1.0, 0.3, -0.002, 0.001, 0])
    copies = round_trip(values.repeat(20_000), "int8").view(-1, 5)
    assert (copies - values).abs().max() <= 1 / 127
    torch.testing.assert_close(copies.mean(0), values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1,), (BLOCK,), (3, BLOCK + 5)])
@pytest.mark.parametrize("compression", ["bfloat16", "int8"])
def test_any_shape_comes_back_close(shape, compression):
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert (round_trip(rows, compression) - rows).abs().max() <= rows.abs().max() / 126
    assert not round_trip(torch.zeros(shape), compression).any()


def test_a_large_value_coarsens_only_its_own_block():
    values = torch.cat([torch.full([BLOCK], 1e6), torch.full([BLOCK], 1e-3)])
    torch.testing.assert_close(round_trip(values, "int8"), values, atol=0, rtol=0.01)


@pytest.mark.parametrize("compression", ["none", "bfloat16", "int8"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_compression_does_not_hide_a_broken_update(compression, value):
    with pytest.raises(BadMessage, match="not finite"):
        round_trip(torch.tensor([1, value]), compression)


@pytest.mark.parametrize("name", ["scaffold", "heavy-ball"])
def test_compression_cuts_the_bytes_and_hardly_moves_the_model(lab, name):
    plain, half, quarter = (
        lab.run(name, model={"name": "mlp"}, train={"compression": compression})
        for compression in ("none", "bfloat16", "int8")
    )
    moved = distance(plain.weights, plain.fresh_model().state_dict())
    for ran, share in ((half, 1 / 2), (quarter, 1 / 4)):
        sent, usual = ran.metrics[-1], plain.metrics[-1]
        assert sent["bytes_up"] / usual["bytes_up"] == pytest.approx(share, abs=0.005)
        assert sent["bytes_down"] / usual["bytes_down"] == pytest.approx(1 / 2, abs=0.005)
        assert 0 < distance(ran.weights, plain.weights) < moved / 4


@pytest.mark.parametrize(
    ("method", "model"),
    [
        ("fedavgm", "normed"),
        ("fednova", "small"),
        ("fedwcm-x", "small"),
        ({"name": "heavy-ball", "weighting": "size"}, "normed"),
        ({"name": "fedavg", "loop": "minibatch"}, "small"),
    ],
)
def test_secure_aggregation_equals_the_plain_mean(lab, method, model):
    keys = {"model": {"name": f"nets:{model}"}}
    assert_same(lab.run(method, privacy=SECURE, **keys).weights, lab.run(method, **keys).weights)


def test_a_masked_step_of_a_small_batch_still_has_three_sites(lab):
    method, holdings = (
        {"name": "fedavg", "loop": "minibatch"},
        {"a": (90, 9, 1), "b": (1, 1, 0), "c": (0, 1, 1)},
    )
    ran = lab.run(method, holdings, privacy=SECURE, train={"batch_size": 2})
    assert [line["sites"] for line in ran.metrics] == [["a", "b", "c"]] * 3


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"train": {"sites_per_round": 2}}, "needs three sites a round"),
        ({"simulation": {"attackers": 1}}, "secure aggregation hides"),
        ({"method": {"name": "fedavg", "loop": "minibatch"}, "model": {"name": "nets:normed"}}, "BatchNorm"),
    ],
)
def test_what_masks_cannot_cover_is_refused(lab, keys, reason):
    with pytest.raises(InputError, match=reason):
        lab.run(privacy=SECURE, **keys)
