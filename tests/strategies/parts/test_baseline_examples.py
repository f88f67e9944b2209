"""The further baselines against examples that were worked out in float64."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from support.bench import scripted, working
from torch import nn, tensor

from unskew import InputError
from unskew.data.samples import Dense, Samples
from unskew.models.flat import FlatModel
from unskew.protos.requests import EpochsRequest
from unskew.strategies.parts.corrections import Dynamic, Steer
from unskew.strategies.parts.criterion import Visit
from unskew.strategies.parts.cross_layer import bent, pairs, rewrite
from unskew.strategies.parts.cross_round import _costs, _Settled, search
from unskew.strategies.parts.curricula import BalancedSampler
from unskew.strategies.parts.inheritance import inherited_loss, within_classes
from unskew.strategies.parts.objectives import GradientBalancer, Inherited


def close(expected):
    return pytest.approx(expected, abs=1e-5)


def feddyn(steps, cohorts):
    """Three sites whose gradient is the way from their own optimum."""
    optima = {"0": tensor([1.0, 0.0]), "1": tensor([0.0, 2.0]), "2": tensor([-1.0, 1.0])}

    def answer(site, payload):
        request = EpochsRequest.from_payload(payload)
        start, y = request.params, request.params.clone()
        for _ in range(steps):
            Dynamic().direction(grad := y - optima[site], y, start, Steer(*request.steers["dynamic"]))
            y -= request.lr * grad
        return {"delta": start - y} if site in cohort else None

    method = {"name": "feddyn", "corrections": {"alpha": 0.5}}
    bench = scripted(method, {"0": 10, "1": 20, "2": 30}, answer, params=(0.0, 0.0), train={"lr": 0.1})
    for cohort in cohorts:  # noqa: B007
        bench.step()
    return bench.state.params.tolist(), Dynamic().start(bench.state, bench.state.params).tolist()


def test_feddyn():
    assert feddyn(2, ["01"]) == (close([0.09, 0.185]), close([0.15, 0.308333]))
    assert feddyn(2, ["01", "02"]) == (close([0.102967, 0.345139]), close([0.131611, 0.493009]))
    assert feddyn(20, ["01", "02", "12"] * 20) == (close([-1 / 3, 7 / 6]),) * 2


def test_fedcda():
    models = {"0": tensor([[2.0, 0], [1, 1]]), "1": tensor([[0.0, 2], [0, 1]]), "2": tensor([[1.0, 2]])}
    losses = {"0": tensor([0.2, 0.5]), "1": tensor([0.1, 0.3]), "2": tensor([0.4])}
    (absent := _Settled(torch.zeros(2).double())).add(models["2"][0], losses["2"][0])
    _, costs = _costs(absent, [models["0"], models["1"]], [losses["0"], losses["1"]], 1.0)
    assert costs.tolist() == close([1.011111, 0.966667, 0.555556, 0.622222])
    assert search(models, losses, {"2": 0}, [["0", "1"]], 1.0) == {"0": 1, "1": 0, "2": 0}


def test_fedcda_s_ties_go_to_the_newer_model():
    assert search({"0": torch.ones(3, 2)}, {"0": torch.ones(3)}, {}, [["0"]], 1.0) == {"0": 0}


def visit(head, rng=None):
    samples = Samples(Dense(tensor([[0.0, 0], [2, 0], [1, 3], [0, 1], [2, 3]])), tensor([0, 0, 0, 1, 1]))
    return Visit(FlatModel(head), samples, tensor([3, 2]), rng, None)


def test_balancefl():
    site = visit(nn.Linear(2, 2))
    covariance = within_classes(site.model.module, site.samples, site.counts, "inherited")
    assert covariance.flatten().tolist() == close([1.4, 0.8, 0.8, 2.6])
    assert Inherited().criterion(site).chance_of_noise.tolist() == close([0, 1 / 3])
    clean, taught = tensor([[2.0, 0, 1, 0], [0, 1, 0, 2]]), tensor([[0.0, 0, 2, 0], [0, 0, 1, 1]])
    noisy = tensor([[2.0, 0, 1, 0], [0.5, 1, 0, 2]])
    assert inherited_loss(Inherited(), clean, noisy, taught, tensor([0, 1])).item() == close(1.009512)


def test_balancefl_refuses_logits_that_are_not_the_last_layers():
    with pytest.raises(InputError, match="ends in a linear layer"):
        Inherited().criterion(visit(nn.Sequential(nn.Linear(2, 2), nn.LogSoftmax(1))))


def test_the_balanced_sampler():
    epochs = BalancedSampler().subsets(tensor([0, 0, 0, 2, 2]), 4000, None, np.random.default_rng(0))
    shares = torch.cat(list(epochs)).bincount() / 20_000
    assert shares.tolist() == pytest.approx([1 / 6] * 3 + [1 / 4] * 2, abs=0.01)


def test_fedgrab():
    (head := nn.Linear(2, 2)).weight.data = tensor([[3.0, 4], [0, 1]])
    lots = iter([[0.9, 0.9], [0.5, 0.5]])  # both gates are open, then only the second
    balancer = GradientBalancer().criterion(
        visit(head, SimpleNamespace(random=lambda _: np.array(next(lots))))
    )
    assert balancer.chance_shut.tolist() == close([0.833333, 0.166667])
    batch = tensor([[1.0, -1], [0, 0], [1, 0]]), tensor([0, 0, 1]), 3
    balancer.slope(*batch)
    assert balancer.memory[0].tolist() == close([0.012628, -0.089647])
    assert balancer.slope(*batch)[:, 1].tolist() == close([0.059136, 0.109942, -0.247997])
    assert balancer.memory[0].tolist() == close([0.012628, -0.010727])


def test_inco():
    own, anchor = tensor([[-0.1, 0], [0.1, 0], [0, 0]]), tensor([[0.03, 0.04]] * 3)
    assert bent(own, anchor).flatten().tolist() == close([-0.021002, 0.071997, 0.128998, 0.071997, 0, 0])
    delta = tensor([0.03, 0.04, 0.1, 0])
    rewrite(delta, {"block.ln_1.weight": (2,), "block.ln_2.weight": (2,)}, 0.1)
    assert delta.tolist() == close([0.03, 0.04, 0.1, 0.071997])


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("resnet18", 8, ("layer4.1.conv2.weight", "layer4.0.conv2.weight")),
        ("resnet50", 12, ("layer4.2.conv2.weight", "layer4.0.conv2.weight")),
        ("vit_b_32", 12, tuple(f"encoder.layers.encoder_layer_11.ln_{i}.weight" for i in (2, 1))),
        ("densenet121", 0, None),
    ],
)
def test_inco_s_pairs_in_torchvision_s_networks(name, count, last):
    with torch.device("meta"):
        shapes = {key: tuple(p.shape) for key, p in torchvision.models.get_model(name).named_parameters()}
    found = list(pairs(shapes))
    assert (len(found), found[-1] if found else None) == (count, last)


def test_fedtan():
    """Each site's loss is its `h` times BatchNorm's output, so the gradient by `a` is that of `offsets`."""

    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.offsets, self.norm = nn.Parameter(torch.zeros(4)), nn.BatchNorm1d(1, affine=False)

        def forward(self, rows):
            place, a, h = rows.T
            out = self.norm((a + self.offsets[place.long()])[:, None])[:, 0] * h
            return torch.stack([torch.zeros_like(out), 4 * (out - out.detach())], 1)  # a slope of 1/4 a row

    rows = tensor([[0, 1, 1], [1, 2, 0], [2, 4, -2], [3, 9, 0.0]])
    data = {"a": (rows[:2], tensor([0, 0])), "b": (rows[2:], tensor([0, 0]))}
    bench = working("fedtan", Probe(), data, counts=(4, 0))
    bench.step()
    assert (-2 * bench.state.params).tolist() == close([0.328712, 0.029883, -0.567775, 0.209180])
