"""Models that are too large, under a real resource limit."""

import re
import resource
import sys
from pathlib import Path

import pytest
import torch

from unskew.errors import InputError
from unskew.models.build import build_model
from unskew.models.checks.size import TO_TRAIN
from unskew.models.flat import FlatModel
from unskew.models.spec import ModelSpec
from unskew.tasks.loss import Loss

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def status(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.fixture(autouse=True)
def only_200_megabytes_more():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + 200_000_000, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


@pytest.mark.parametrize("side", [200, 2048], ids=["its copies don't fit", "nor does it"])
def test_a_large_input_names_the_key_to_lower(side):
    with pytest.raises(InputError, match=r'too large.*lower data\.image_size or set model\.name = "cnn"'):
        build_model(ModelSpec(), (3, side, side), 2, 0, copies=TO_TRAIN)


def test_frozen_weights_are_held_only_once():
    build_model(ModelSpec(freeze="backbone"), (3, 200, 200), 2, 0, copies=TO_TRAIN)


@pytest.mark.parametrize("layers", [4, 400])
def test_a_users_model_is_measured_too(tmp_path, layers):
    code = (
        f"def build(s, n): return Sequential(*(Linear(2000, 2000) for _ in range({layers})), Linear(2000, n))"
    )
    (tmp_path / "net.py").write_text(f"from torch.nn import Linear, Sequential\n{code}")
    with pytest.raises(InputError, match=r"net:build is too large.*model\.name"):
        build_model(
            ModelSpec(name="net:build"), (2000,), 2, 0, allow=["net:build"], folder=tmp_path, copies=TO_TRAIN
        )


def test_a_batch_that_does_not_fit_names_the_batch_size():
    model = FlatModel(build_model(ModelSpec(name="cnn"), (1, 512, 512), 2, 0))
    params = model.read()[0]
    with pytest.raises(InputError, match=r"lower train\.batch_size or data\.image_size"):
        model.gradient(
            params, torch.zeros(32, 1, 512, 512), torch.zeros(32).long(), Loss(), 1, params.clone()
        )
