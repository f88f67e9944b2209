"""A model as two vectors, and its fast path."""

import pytest
import torch
from support import nets
from torch import nn

from unskew.errors import BadMessage, InputError
from unskew.models.builtin import linear, mlp
from unskew.models.flat import FlatModel, pick_device
from unskew.strategies.parts.objectives import Loss

SHAPE = (1, 8, 8)
CLASS_WISE = {"scale": [1, 0.5, 1], "shift": [0, -2.0, 1], "weight": [0.3, 0, 2]}


def gradient(model, x, y, loss):
    params = model.read()[0]
    model.gradient(params, x, y, loss, 7, out := torch.full_like(params, torch.nan))
    return out


@pytest.mark.parametrize("build", [linear, mlp])
@pytest.mark.parametrize("changes", [(), ("weight",), ("scale", "shift", "weight")])
@pytest.mark.parametrize("rows", [1, 9])
def test_the_dense_path_equals_autograd(build, changes, rows):
    torch.manual_seed(0)
    module, x, y = build(SHAPE, 3), torch.randn(rows, *SHAPE), torch.arange(rows) % 3
    loss = Loss(**{key: torch.tensor(CLASS_WISE[key]) for key in changes})
    fast, plain = FlatModel(module), FlatModel(nn.Sequential(module))
    assert fast.is_dense
    assert not plain.is_dense
    torch.testing.assert_close(gradient(fast, x, y, loss), gradient(plain, x, y, loss), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda module: module, nn.Sequential])
def test_a_bound_gradient_follows_the_params_as_they_move(wrap):
    model, x, y = FlatModel(wrap(mlp(SHAPE, 3))), torch.randn(9, *SHAPE), torch.arange(9) % 3
    params = model.read()[0]
    fill = model.bound(params, out := torch.empty_like(params))
    for _ in range(3):
        fill(x, y, Loss(), 9)
        model.gradient(params, x, y, Loss(), 9, afresh := torch.empty_like(params))
        assert torch.equal(out, afresh)
        params -= 0.1 * out


def _tie(module):
    module.insert(5, module[3]).insert(6, nn.ReLU())


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module[1].requires_grad_(False),
        lambda module: module.double(),
        lambda module: module.append(nn.ReLU()),
        lambda module: module.insert(2, nn.Dropout()),
        lambda module: module[1].register_forward_hook(lambda layer, x, y: 2 * y),
        lambda module: module[1].register_parameter("bias", None),
        _tie,
    ],
)
def test_anything_unusual_takes_autograd(change):
    change(module := mlp(SHAPE, 3))
    assert not FlatModel(module).is_dense


@pytest.mark.parametrize(
    ("build", "params", "buffers", "fixed"),
    [
        (nets.normed, 512 + 16 + 27, 17, 0),
        (nets.frozen, 27, 0, 6),
        (nets.tied, 520 + 64 + 16 + 27, 0, 0),
        (nets.lookup, 8 + 2 + 771, 64, 1),
    ],
)
def test_only_what_trains_is_in_the_vectors(build, params, buffers, fixed):
    module = build(SHAPE, 3)
    if build is nets.frozen:
        module[2].train = lambda mode: nn.Module.train(module[2], False)
    model = FlatModel(module)
    assert (*map(len, model.read()), len(model.fixed())) == (params, buffers, fixed)


def test_writing_restores_types_and_keeps_variances_from_going_negative():
    model = FlatModel(nets.bf16_normed(SHAPE, 3))
    params, buffers = model.read()
    norm = model.write(params, torch.full_like(buffers, -2.7))[2]
    assert (norm.running_mean.dtype, norm.running_var.min()) == (torch.bfloat16, 0)
    assert (norm.num_batches_tracked.dtype, norm.num_batches_tracked) == (torch.int64, -3)


def test_other_frozen_weights_than_the_sites_are_refused():
    with pytest.raises(BadMessage, match="other frozen weights"):
        FlatModel(nets.frozen(SHAPE, 3)).write_fixed({"1.weight": torch.zeros(1)})


@pytest.mark.parametrize("name", ["cuda:99", "gpu", ""])
def test_a_missing_device_is_bad_input(name):
    with pytest.raises(InputError, match="use auto or cpu"):
        pick_device(name)
