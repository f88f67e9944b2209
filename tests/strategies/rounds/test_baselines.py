"""The methods that the five papers compare with: whole simulations against naive loops, and their edges."""

import pytest
import torch
from support import naive, naive_baselines
from support.bench import scripted, working
from support.lab import SKEWED, assert_same, distance
from torch import nn

from unskew import InputError, RunError
from unskew.protos.payload import Payload
from unskew.protos.requests import Kind

SMALL = {"name": "nets:small"}
PLAIN = {"epochs": 2, "lr": 0.2, "sites_per_round": 2}
LOCAL = PLAIN | {"weight_decay": 0.01, "clip": 0.8}
FOUR = SKEWED | {"d": (0, 1, 8)}


def check(ran, loop, **settings):
    """The parameters are the loop's, and not FedAvg's."""
    n = naive.Naive(ran)
    expected, plain = (dict(n.at(x).named_parameters()) for x in (loop(n, **settings), naive.fedavg(n)))
    assert distance({key: w.detach() for key, w in plain.items()}, ran.weights) > 1e-3
    assert_same({key: ran.weights[key] for key in expected}, expected, 3e-5)


@pytest.mark.parametrize("alpha", [0.5, 4.0])  # the second is capped at the smallest site
def test_feddyn(lab, alpha):
    ran = lab.run({"name": "feddyn", "corrections": {"alpha": alpha}}, model=SMALL, train=LOCAL, rounds=5)
    check(ran, naive_baselines.feddyn, alpha=alpha)


def test_fedcda(lab):
    settings = {"keep": 3, "group": 2, "smoothness": 3.0, "warmup": 2}
    train = LOCAL | {"sites_per_round": 3}
    ran = lab.run({"name": "fedcda", "corrections": settings}, FOUR, model=SMALL, train=train, rounds=7)
    check(ran, naive_baselines.fedcda, **settings)
    assert sum(line["older_picks"] for line in ran.metrics[2:]) > 0


@pytest.mark.parametrize("variant", ["focal", "locally-balanced", "balanced-sampler"])
def test_fedcm_variants(lab, variant):
    method = {"name": "fedcm", "curriculum" if variant == "balanced-sampler" else "objective": variant}
    ran = lab.run(method, model=SMALL, train=LOCAL, rounds=4)
    check(ran, naive_baselines.fedcm_variant, variant=variant)


@pytest.mark.parametrize("model", ["nets:small", "linear"])  # by autograd, and written out
def test_balancefl(lab, model):
    settings = {"temperature": 1.5, "weight": 3.0, "smoothing": 0.02}
    keys = {"model": {"name": model}, "train": PLAIN | {"batch_size": 3, "lr": 0.05}}
    ran = lab.run({"name": "balancefl", "objective": settings}, FOUR, **keys)
    check(ran, naive_baselines.balancefl, **settings)


@pytest.mark.parametrize("model", ["nets:small", "linear"])
def test_fedgrab(lab, model):
    check(lab.run("fedgrab", model={"name": model}, train=PLAIN, rounds=4), naive_baselines.fedgrab)


@pytest.mark.parametrize("name", ["balancefl", "fedgrab"])
def test_a_model_without_a_last_linear_layer_is_refused(lab, name):
    with pytest.raises((InputError, RunError), match="ends in a linear layer"):
        lab.run(name, model={"name": "nets:headless"})


def test_balancefl_under_masks(lab):
    masked = lab.run("balancefl", privacy={"secure_aggregation": True})
    assert_same(masked.weights, lab.run("balancefl").weights, 1e-4)


def test_a_rejected_update_leaves_feddyn_s_memory_alone():
    deltas = {"a": [1.0], "b": [3.0]}
    bench = scripted("feddyn", {"a": 1, "b": 1}, lambda site, _: {"delta": deltas[site]})
    bench.step()
    deltas["b"] = [float("nan")]
    bench.step()
    assert [bench.state.tensors[f"drift/{site}"].item() for site in "ab"] == [2, 3]


def test_fedcda_rejects_an_update_without_a_loss():
    losses = {"a": {"loss": 0.5}, "b": {}}
    bench = scripted("fedcda", {"a": 1, "b": 1}, lambda site, _: {"delta": [1.0], **losses[site]})
    assert list(bench.step().samples) == ["a"]
    assert bench.rejected == {"b": "its loss is not finite"}


@pytest.mark.parametrize("memory", [None, torch.zeros(3, 3), torch.full((3, 2), torch.inf)])
def test_fedgrab_rejects_a_malformed_memory(memory):
    def answer(site, request):
        tensors = {"delta": torch.ones(1), "buffers": torch.zeros(0), "memory": torch.ones(3, 2)}
        tensors |= {"memory": memory} if site == "b" else {}
        values = {"round": 1, "steps": 1, "samples": 1}
        return Payload(values, {key: tensor for key, tensor in tensors.items() if tensor is not None})

    bench = scripted("fedgrab", {"a": 1, "b": 1}, answer)
    bench.step()
    assert "memory" in bench.rejected["b"]
    assert list(bench.state.tensors) == ["memory/a"]


def test_inco(lab):
    method, model = {"name": "inco", "corrections": {"bound": 0.02}}, {"name": "nets:resnet"}
    ran = lab.run(method, model=model, train={"lr": 0.1, "batch_size": 12}, rounds=2)
    check(ran, naive_baselines.inco, bound=0.02)


def test_inco_refuses_a_model_without_pairs(lab):
    with pytest.raises(InputError, match="has no such pair"):
        lab.run("inco", model={"name": "cnn"})


TINY_SITE = SKEWED | {"d": (2, 1, 0)}  # its batch is smaller than the others'


def test_fedtan(lab):
    ran = lab.run("fedtan", TINY_SITE, model={"name": "nets:normed"}, train=PLAIN | {"sites_per_round": 4})
    check(ran, naive_baselines.fedtan)


def test_fedtan_with_one_step_a_round_is_pooled_training(lab):
    """Statistics included; with layers before the first BatchNorm, whose weights the way back needs."""
    keys = {"model": {"name": "nets:resnet"}, "train": {"batch_size": 51}, "rounds": 2}
    holdings = SKEWED | {"d": (1, 0, 0)}
    pooled = lab.run({"name": "pooled", "optimizer": "sgd"}, holdings, **keys).weights
    assert_same(lab.run("fedtan", holdings, **keys).weights, pooled, 1e-4)


def test_fedtan_without_batch_norm_is_fedavg(lab):
    assert_same(lab.run("fedtan").weights, lab.run("fedavg").weights, 0)


def normed_sites(names):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    data = {site: (torch.randn(8, 2) + i, torch.arange(8) % 2) for i, site in enumerate("abc")}
    return working("fedtan", module, {s: data[s] for s in names}, train={"batch_size": 4, "lr": 0.3})


def test_fedtan_begins_again_without_a_site_that_drops_out():
    bench, without = normed_sites("abc"), normed_sites("ab")
    answer = bench.answer
    bench.answer = lambda site, kind, sent: (
        None if (site, kind) == ("c", Kind.NORM) else answer(site, kind, sent)
    )
    assert bench.step().samples == without.step().samples == {"a": 8, "b": 8}
    torch.testing.assert_close(bench.state.params, without.state.params)


def test_fedtan_s_simulated_sites_do_not_disturb_each_other_through_their_one_model():
    shared, apart, own = normed_sites("abc"), normed_sites("abc"), {s: normed_sites("abc") for s in "abc"}
    apart.answer = lambda site, *request: own[site].answer(site, *request)
    assert shared.step().samples == apart.step().samples
    torch.testing.assert_close(shared.state.params, apart.state.params)
