"""Clipped sums against one backward pass for each row."""

import numpy as np
import pytest
import torch
from torch import nn

from unskew.data.samples import Dense, Samples
from unskew.dp import clipping
from unskew.models import builtin
from unskew.models.flat import FlatModel
from unskew.secagg.secret import Secret
from unskew.tasks.loss import Loss

SHAPE, SECRET = (1, 8, 8), Secret(b"key")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(8, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.rnn(x[:, 0] if x.sum() > -1e9 else x[:, 0] * 2)[0][:, -1])


class Mixing(nn.Linear):
    """BatchNorm's fault under another name, with a memory too."""

    def __init__(self):
        super().__init__(64, 3)
        self.register_buffer("last", torch.zeros(64))

    def forward(self, x):
        x = x.flatten(1) + x.flatten(1).mean(0) + self.last
        self.last.copy_(x[0].detach())
        return super().forward(x)


MODELS = {
    "linear": lambda: builtin.linear(SHAPE, 3),
    "mlp": lambda: builtin.mlp(SHAPE, 3),
    "cnn": lambda: builtin.cnn(SHAPE, 3, "group"),
    "recurrent": Recurrent,
    "mixing": Mixing,
}


def cut(vector, clip):
    return vector * min(1, clip / vector.norm())


def naive(model, x, y, owners, clip):
    sums = {}
    for row, target, owner in zip(x, y, owners.tolist(), strict=True):
        model.write_buffers(torch.zeros_like(model.read_buffers()))
        loss = nn.functional.cross_entropy(model.module(row[None]), target[None])
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.trainable)])
        sums[owner] = sums.get(owner, 0) + cut(gradient, clip)
    model.write_buffers(torch.zeros_like(model.read_buffers()))
    return sum(cut(total, clip) for total in sums.values()) / clip


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_sum_is_that_of_single_backward_passes(name, grouped, monkeypatch):
    torch.manual_seed(0)
    model, x, y = FlatModel(MODELS[name]()), torch.randn(23, *SHAPE), torch.randint(3, (23,))
    x *= torch.logspace(-2, 1, 23).view(-1, 1, 1, 1)
    params, owners = model.read()[0], torch.tensor([0] * 9 + [2, 3, 3] + [7] * 10 + [8])
    monkeypatch.setattr(clipping, "_MOST_VALUES", 4 * len(params))
    expected = naive(model, x, y, owners if grouped else torch.arange(23), 2.0)
    clipper = clipping.Clipper(model, Samples(Dense(x), y), Loss(), 2.0, batch=10)
    found = clipper.total(params, torch.arange(23), owners if grouped else None, SECRET)
    torch.testing.assert_close(found, 0.999 * expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
@pytest.mark.parametrize("clip", [1e-6, 1.0])
def test_no_model_or_row_however_extreme_adds_more_than_one(name, clip):
    torch.manual_seed(0)
    model, y = FlatModel(MODELS[name]()), torch.arange(6) % 3
    x = torch.randn(6, *SHAPE) * torch.tensor([1, 1e-30, 1e15, 1e30, torch.inf, torch.nan]).view(-1, 1, 1, 1)
    clipper, params = clipping.Clipper(model, Samples(Dense(x), y), Loss(), clip), model.read()[0]
    for scale in (1, 1e-12, 1e6, 1e25, torch.nan):
        for rows, owners in [*((row[None], None) for row in torch.arange(6)), (torch.arange(6), y * 0)]:
            assert clipper.total(params * scale, rows, owners, SECRET).double().norm() <= 1


def test_a_group_is_drawn_whole_or_not_at_all_and_a_huge_one_in_part():
    owners = np.random.default_rng(0).permutation(np.r_[np.repeat(np.arange(1, 401), 3), np.zeros(500, int)])
    sizes = []
    for turn in range(20):
        rows, drawn = clipping.poisson_sample(len(owners), owners, 0.25, SECRET.branch(str(turn)))
        assert drawn.tolist() == sorted(owners[rows]) and len(rows.unique()) == len(rows)
        sizes += drawn.unique(return_counts=True)[1].tolist()
    assert set(sizes) == {3, clipping.MOST_OF_A_GROUP} and len(sizes) == pytest.approx(2005, rel=0.07)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", ["linear", "mlp", "cnn"])
def test_with_a_bound_on_the_slope_a_rows_weight_does_not_depend_on_its_label(name, grouped):
    """So the gradients of the two labels cancel at the model's own risk, as they do with no clip."""
    torch.manual_seed(0)
    model, x = (
        FlatModel(getattr(builtin, name)(SHAPE, 2, *["group"] * (name == "cnn")).eval()),
        torch.randn(1, *SHAPE),
    )
    samples, params = Samples(Dense(x.expand(4, *SHAPE)), torch.tensor([0, 0, 1, 1])), 2 * model.read()[0]
    chances = model.write(params, model.read_buffers())(x).softmax(1)[0].detach()

    def imbalance(bound):
        clipper, owners = clipping.Clipper(model, samples, Loss(), 0.01, bound=bound), torch.zeros(2).long()
        no, yes = (
            clipper.total(params, rows, owners if grouped else None, SECRET)
            for rows in torch.arange(4).split(2)
        )
        assert max(no.norm(), yes.norm()) <= 2 - grouped
        return (chances[0] * no + chances[1] * yes).norm() / (chances[1] * yes).norm()

    assert imbalance(clipping.SlopeBound(2**0.5, 2)) < 1e-3 < imbalance(None)


def test_a_very_long_gradient_is_no_longer_than_the_clip():
    clipper = clipping.Clipper(None, None, Loss(), 1.0)
    assert clipper._clipped(torch.full((1, 2**24), 0.3)).double().norm() == pytest.approx(1, abs=2e-4)
