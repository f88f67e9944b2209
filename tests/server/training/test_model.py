"""What the server finds out about its model before any site has joined."""

import numpy as np
import pytest
import torch

from unskew.data.read import read_test
from unskew.data.schema import Schema
from unskew.errors import InputError
from unskew.job import Job
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.server.serve import serve
from unskew.server.training.model import starting_model, try_early

CPU = torch.device("cpu")
NETS = """
import torch
from torch import nn

class Pair(nn.Linear):
    def forward(self, x):
        logits = super().forward(x.flatten(1))
        return (logits, x) if self.training else logits

pair = lambda shape, n: Pair(64, n)
five = lambda shape, n: nn.Linear(4, 5)
squashed = lambda shape, n: nn.Sequential(nn.Linear(4, n), nn.Softmax(1))

def layered(shape, n, loaded=0):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, n))
    for layer in model[:loaded]:
        layer.load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)})
    return model

half_loaded = lambda shape, n: layered(shape, n, 1)
loaded = lambda shape, n: layered(shape, n, 2)
"""


def job(folder, model, freeze="none", **data):
    (folder / "early.py").write_text(NETS)
    np.savez(folder / "test.npz", x=np.eye(4), y=[0, 1, 0, 1])
    return Job.from_table({"data": data, "model": {"name": model, "freeze": freeze}}, folder)


def early(job):
    return try_early(job, read_test(job.data), CPU)


def test_serve_refuses_a_model_that_cannot_train_with_no_site_there(tmp_path):
    provision(tmp_path / "kits", host="127.0.0.1", sites=["a", "b", "c"])
    kit = load_kit(tmp_path / "kits" / "server", "server")
    with pytest.raises(InputError, match="gives tuple"):
        serve(job(tmp_path, "early:pair", source="digits"), kit, "127.0.0.1:0", tmp_path / "run")


def test_code_that_is_not_there_is_refused_though_the_input_is_unknown(tmp_path):
    assert early(job(tmp_path, "early:pair")) == []
    with pytest.raises(InputError, match="names no function"):
        early(job(tmp_path, "early:absent"))


def test_a_guess_at_the_sites_data_can_only_warn(tmp_path):
    assert "other classes" in early(job(tmp_path, "early:five", test="test.npz"))[0]
    assert "another shape" in early(job(tmp_path, "early:five", image_size=8))[0]
    with pytest.raises(InputError, match=r"it must give \[2, 2\]"):
        early(job(tmp_path, "early:five", test="test.npz", classes=[0, 1]))


SCHEMA = Schema(kind="array", classes=("a", "b"), input_shape=(4,))


def test_a_warning_is_given_once(tmp_path, caplog):
    squashed = job(tmp_path, "early:squashed", test="test.npz")
    starting_model(squashed, SCHEMA, CPU, 0, early(squashed))
    assert caplog.text.count("softmax") == 1


@pytest.mark.parametrize(
    ("model", "warning"),
    [
        ("mlp", "so the backbone stays random"),
        ("early:layered", "so the backbone stays random"),
        ("early:half_loaded", "part of the backbone (1.weight) stays random"),
        ("early:loaded", ""),
        ("linear", ""),
    ],
)
def test_a_frozen_backbone_is_called_random_only_if_it_is(tmp_path, caplog, model, warning):
    starting_model(job(tmp_path, model, "backbone"), SCHEMA, CPU, 0, ())
    assert warning in caplog.text and bool(warning) == bool(caplog.text)
