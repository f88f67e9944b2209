"""Awkward models and awkward sites, with every method that can support them."""

import pytest
import torch
from safetensors.torch import load_file
from support.lab import SKEWED, assert_same, distance
from support.saved_runs import in_a_fresh_process

from unskew import InputError, RunError
from unskew.strategies.presets import PRESETS
from unskew.strategies.robust.rules import RULES

ONE_PER_LOOP = ("scaffold", "wola", "stratify", "stratify-relay", "strata", "alone")
METHODS = [
    name if name in ONE_PER_LOOP else pytest.param(name, marks=pytest.mark.slow)
    for name in PRESETS
    if name != "inco"  # it refuses all but ResNets and transformers
]
HANDFUL = {"a": (1, 0, 0), "b": (0, 2, 1), "c": (5, 3, 1), "d": (0, 0, 2)}  # c's last batch is one row
THREE_MORE = dict.fromkeys("efg", (2, 1, 1))  # bulyan needs seven sites to tolerate one
SMALL_BATCHES = {"batch_size": 4}


def trained(lab, method, model, holdings=HANDFUL, **keys):
    """The run, and the weights that it began with; whatever the model, types are kept and weights move."""
    ran = lab.run(method, holdings, model={"name": f"nets:{model}"}, train=SMALL_BATCHES, passes=2, **keys)
    start, weights = ran.fresh_model().state_dict(), ran.weights
    assert ran.result["rejected"] == {}
    assert {key: w.dtype for key, w in weights.items()} == {key: w.dtype for key, w in start.items()}
    assert all(weight.isfinite().all() for weight in weights.values())
    assert distance(weights, start) > 1e-3
    return ran, start


@pytest.mark.parametrize("method", METHODS)
def test_batch_norm_in_bfloat16(lab, method):
    if method == "stratify-relay":
        with pytest.raises(InputError, match="BatchNorm cannot train on single samples"):
            trained(lab, method, "bf16_normed")
        trained(lab, method, "bf16")
        return
    weights = trained(lab, method, "bf16_normed")[0].weights
    assert weights["2.num_batches_tracked"] > 0
    assert (weights["2.running_var"] > 0).all()
    assert weights["2.running_mean"].any()


@pytest.mark.parametrize("method", METHODS)
def test_tied_weights_stay_tied(lab, method):
    ran, start = trained(lab, method, "tied")
    assert ran.weights["2.weight"].equal(ran.weights["4.weight"])
    assert not ran.weights["2.weight"].equal(start["2.weight"])


@pytest.mark.parametrize("method", METHODS)
def test_frozen_layers_stay_as_they_are(lab, method):
    ran, start = trained(lab, method, "frozen")
    assert {key for key, weight in ran.weights.items() if not weight.equal(start[key])} == {
        "4.weight",
        "4.bias",
    }


def test_sparse_gradients_idle_weights_and_constant_buffers(lab):
    ran, start = trained(lab, "fedavgm", "lookup")
    assert {key for key, weight in ran.weights.items() if weight.equal(start[key])} == {
        "idle",
        "keep",
        "order",
    }


@pytest.mark.parametrize(("model", "values"), [("tied", 627), ("frozen", 27)])
def test_only_what_trains_travels(lab, model, values):
    first, second = lab.run(model={"name": f"nets:{model}"}, rounds=2).metrics
    for key in ("bytes_up", "bytes_down"):
        assert 0 <= (second[key] - first[key]) / len(SKEWED) - 4 * values < 100


@pytest.mark.parametrize("rule", RULES.members)
def test_batch_norm_counters_stay_whole_under_every_rule(lab, rule):
    method = {"name": "fedavg", "rule": rule, "tolerate": int(rule != "mean")}
    ran, _ = trained(lab, method, "normed", HANDFUL | THREE_MORE)
    assert ran.weights["2.num_batches_tracked"].dtype == torch.int64


def test_a_server_optimiser_that_adds_nothing_gives_fedavg_buffers_included(lab):
    plain = {"name": "fedavgm", "optimizer": {"lr": 1, "beta": 0}}
    (ran, start), (fedavg, _) = trained(lab, plain, "normed"), trained(lab, "fedavg", "normed")
    assert_same(ran.weights, fedavg.weights, 1e-6)
    assert not ran.weights["2.running_var"].equal(start["2.running_var"])


def test_running_statistics_are_the_weighted_mean_of_the_sites(lab):
    keys = {"model": {"name": "nets:normed"}, "train": {"batch_size": 50}, "rounds": 1}
    ran = lab.run({"name": "fedavg", "optimizer": "adam"}, **keys)
    expected = {"2.running_mean": 0, "2.running_var": 0}
    for x, _ in ran.site_data().values():
        (model := ran.fresh_model())(x)
        expected = {key: value + model.state_dict()[key] * len(x) / 50 for key, value in expected.items()}
    assert_same({key: ran.weights[key] for key in expected}, expected)


def test_a_hundred_sites_that_change_nothing_leave_bfloat16_weights_unchanged(lab):
    keys = {"data": {"source": lab.job(holdings={"all": (50, 50, 50)}).data.source[0]}, "rounds": 1}
    ran = lab.run(model={"name": "nets:bf16"}, simulation={"sites": 100}, train={"lr": 1e-20}, **keys)
    assert len(ran.metrics[0]["sites"]) == 100
    assert_same(ran.weights, ran.fresh_model().state_dict(), 0)


@pytest.mark.parametrize("method", ["fedavg", "heavy-ball", "sfl", "stratify", "stratify-relay"])
def test_when_every_site_fails_the_run_stops_and_names_them(lab, method):
    with pytest.raises(RunError, match=r"a, b.* c: ZeroDivisionError") as caught:
        lab.run(method, model={"name": "nets:failing"}, rounds=50)
    assert "patient" not in str(caught.value)


@pytest.mark.slow
def test_a_failing_site_shows_its_traceback_once(lab):
    (lab.folder / "job.toml").write_text(lab.job(model={"name": "nets:failing"}).to_toml())
    done = in_a_fresh_process("simulate", lab.folder / "job.toml", "--out", lab.out())
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1
    assert 'nets.py", line' in done.stderr and "ZeroDivisionError: a patient's name" in done.stderr


def test_divergence_stops_the_run_with_a_remedy_and_keeps_a_sound_checkpoint(lab):
    with pytest.raises(RunError, match=r"lower train\.lr"):
        lab.simulate(
            lab.job("scaffold", model={"name": "mlp"}, train={"lr": 1e6}, rounds=50), out := lab.out()
        )
    assert load_file(out / "checkpoint" / "state.safetensors")["params"].isfinite().all()
