"""On a GPU, a run gives what it gives on the CPU."""

import numpy as np
import pytest
import torch
from support.causal_models import tiny_llama
from support.lab import assert_same, distance
from support.pages import ROOT
from support.scan_files import blobs, nifti, table

from unskew import Job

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


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_the_guarded_default_learns(lab, norm):
    holdings = {"a": (200, 0, 0), "b": (0, 200, 0), "c": (0, 0, 200)}
    job = lab.job("auto", holdings, model={"name": "cnn", "norm": norm}, train=None, privacy=None, rounds=20)
    result = lab.simulate(job, device="cuda").result
    assert result["privacy"] == {"masked": True, "guarded": True} and result["accuracy"] > 0.9


def segmentation(folder):
    rng, rows = np.random.default_rng(0), []
    for number in range(15):
        pair = zip(("scan", "mask"), blobs(rng, (12, 16, 12)), strict=True)
        rows.append([nifti(folder / f"{kind}{number}.nii", array) for kind, array in pair])
    data = {
        "source": str(table(folder / "scans.csv", ["scan", "mask"], rows)),
        "files": "scan",
        "label": "mask",
    }
    return Job.from_table({"data": data | {"task": "segmentation"}, "model": {"name": "unet"}}, folder)


def generation(folder):
    rows = table(folder / "rows.csv", ["ask", "reply"], [("say " * n + "cat", "meow") for n in range(15)])
    data = {"source": str(rows), "text": "ask", "label": "reply", "task": "generation"}
    return Job.from_table({"data": data, "model": {"name": f"hf:{tiny_llama(folder / 'base')}"}}, folder)


def own_step(folder):
    return Job.load(ROOT / "examples/own_step/job.toml")


@pytest.mark.parametrize("make", [segmentation, generation, own_step])
def test_a_gpu_gives_the_cpus_losses(lab, make):
    job = make(lab.folder).with_overrides(["rounds=2", "simulation.sites=3", "privacy.guard=false"])
    gpu, cpu = (
        [line[key] for line in lab.simulate(job, device=device).metrics for key in ("train_loss", "loss")]
        for device in ("cuda", "cpu")
    )
    assert gpu == pytest.approx(cpu, rel=0.02)
