"""Reshaped losses against worked examples, and their hand-written slopes against autograd."""

import pytest
import torch
from torch import tensor

from unskew.strategies.parts.objectives import Aligned, Focal, LocallyBalanced, Restricted, site_loss
from unskew.tasks.loss import Loss

EVEN = torch.full((3,), 1 / 3)


@pytest.mark.parametrize(
    ("parts", "expected"), [([], 1.551445), ([Focal()], 0.963503), ([LocallyBalanced()], 3.011098)]
)
def test_worked_example(parts, expected):
    loss = site_loss(parts, tensor([6.0, 3.0, 1.0]), EVEN, Loss())
    assert loss.value(tensor([[1.0, 0.0, 0.0]]), tensor([2]), 1).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "parts",
    [[Focal()], [Focal(gamma=0)], [Focal(gamma=0.5), Focal(), Aligned(), Restricted(), LocallyBalanced()]],
)
def test_the_slope_is_the_derivative_even_for_rows_beyond_doubt(parts):
    loss = site_loss(parts, tensor([6.0, 3.0, 0.0]), EVEN, Loss())
    logits = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    logits[:2] = tensor([200.0, -200.0, 0.0])
    y = torch.arange(8) % 2
    (expected,) = torch.autograd.grad(loss.value(logits.requires_grad_(), y, 5), logits)
    torch.testing.assert_close(loss.slope(logits.detach(), y, 5), expected)
