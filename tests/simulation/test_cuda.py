"""On a GPU, a run gives what it gives on the CPU."""

import pytest
import torch
from support.lab import assert_same, distance

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    ("method", "model"),
    [
        ("scaffold", "mlp"),
        ("fedlc", "nets:normed"),
        ({"name": "fedbss", "curriculum": {"warmup": 0}}, "nets:frozen"),
        ({"name": "wola", "tolerate": 1}, "nets:tied"),
        ("stratify", "nets:normed"),
        ("stratify-relay", "linear"),
        ("strata", "mlp"),
        ({"name": "fedavg", "refit": True}, "nets:small"),
        ("alone", "nets:normed"),
    ],
)
def test_a_gpu_gives_the_cpus_weights(lab, method, model):
    job = lab.job(method, model={"name": model}, train={"epochs": 2}, passes=2)
    assert_same(lab.simulate(job, device="cuda").weights, lab.simulate(job, device="cpu").weights, 1e-3)


def test_dropout_across_sites_follows_the_seed(lab):
    job = lab.job("stratify", model={"name": "nets:normed_dropout"})
    assert_same(lab.simulate(job, device="cuda").weights, lab.simulate(job, device="cuda").weights)


def test_mixed_precision_is_close_and_keeps_float32_weights(lab):
    plain, mixed = (
        lab.simulate(lab.job(model={"name": "mlp"}, train={"mixed_precision": on}), device="cuda").weights
        for on in (False, True)
    )
    assert {weight.dtype for weight in mixed.values()} == {torch.float32}
    assert 0 < distance(mixed, plain) < 0.01
