"""What BatchNorm costs in exchanges, and what `auto` puts in its place."""

import pytest
import torch
from support.lab import Lab

import unskew

ONE_CLASS = {"a": (64, 0, 0), "b": (0, 64, 0), "c": (0, 0, 64)}
AUTO = dict.fromkeys(("lr", "schedule", "batch_size", "epochs", "clip", "weight_decay"))


def test_under_the_guard_one_slices_statistics_serve_the_whole_step(tmp_path):
    def run(micro_batch, guard):
        keys = {"train": AUTO | {"micro_batch": micro_batch}, "privacy": {"guard": guard}, "rounds": 12}
        return (
            Lab(tmp_path)
            .simulate(
                Lab(tmp_path).job("summed", ONE_CLASS, model={"name": "nets:normed"}, **keys),
                tmp_path / f"{micro_batch}-{guard}",
            )
            .result
        )

    whole, sliced, exact = run(64, True), run(16, True), run(16, False)
    assert sliced["exchanges"] == whole["exchanges"] == exact["exchanges"] - 12 * 3 * 2
    assert sliced["accuracy"] >= exact["accuracy"] - 0.04 > 0.9


@pytest.mark.slow
def test_auto_trains_no_batchnorm_statistics_in_a_torchvision_model_unless_asked(tmp_path):
    lab = Lab(tmp_path)

    def run(**model):
        return lab.run("auto", model={"name": "shufflenet_v2_x0_5", **model}, train=AUTO, rounds=1)

    fresh, shared = run(), run(norm="batch")
    tuned, again = run(weights=str(shared.folder)), run(weights=str(fresh.folder))
    assert not any("running_mean" in name for ran in (fresh, again) for name in ran.weights)
    assert shared.result["exchanges"] > 100 > 20 > max(ran.result["exchanges"] for ran in (fresh, tuned))
    for name, before in shared.weights.items():
        if name.endswith(("running_mean", "fc.weight")):
            assert torch.equal(tuned.weights[name], before) == name.endswith("running_mean")
    assert unskew.load(tuned.folder).schema.classes == unskew.load(fresh.folder).schema.classes
