"""The methods that the five papers compare with: whole simulations against naive loops, and their edges."""

import pytest
import torch
from support import naive, naive_baselines
from support.bench import scripted
from support.lab import SKEWED, assert_same, distance

from unskew import InputError, RunError
from unskew.protos.payload import Payload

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
