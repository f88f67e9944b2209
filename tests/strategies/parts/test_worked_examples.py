"""Numbers that a reader can check with a calculator."""

import math

import numpy as np
import pytest
import torch
from support.bench import scripted, working
from torch import nn, tensor

from unskew.protos.requests import Kind
from unskew.strategies.parts.curricula import EasyFirst, loss_and_uncertainty, split_at_pivot
from unskew.strategies.parts.label_schedule import longest_runs
from unskew.strategies.parts.objectives import Aligned, Loss
from unskew.strategies.parts.weightings import ByRarity
from unskew.strategies.state import Facts, Profile

COUNTS = {"0": (60, 30, 10), "1": (70, 30, 0), "2": (10, 15, 25)}
TOTALS = (140, 75, 35)
PRIOR = [0.56, 0.30, 0.14]
FACTS = Facts(3, 250, 3, TOTALS, 2)


def close(expected):
    return pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("site", "exact", "smoothed", "coverage"),
    [
        ("0", [0.933333, 1, 1.4], [0.931780, 0.996678, 1.386139], 1),
        ("1", [0.8, 1, 0], [0.798859, 0.996678, 0], 0.86),
        ("2", [2.8, 1, 0.28], [2.786070, 0.996678, 0.279441], 1),
    ],
)
def test_wola_weights_and_coverage(site, exact, smoothed, coverage):
    counts, prior = tensor(COUNTS[site]).float(), tensor(PRIOR)
    assert Aligned(target="global", eps=0).shape(Loss(), counts, prior).weight.tolist() == close(exact)
    assert Aligned(target="global", eps=0.001).shape(Loss(), counts, prior).weight.tolist() == close(smoothed)
    assert Aligned(target="global").coverage(counts, prior) == close(coverage)


def test_wola_divides_by_the_batch_size_not_by_the_weights():
    right = (-tensor([1, 2, 0.5])).exp()
    logits = (right.diag() + (1 - right[:, None]) / 2 * (1 - torch.eye(3))).log()
    loss = Aligned(target="global", eps=0).shape(Loss(), tensor(COUNTS["0"]).float(), tensor(PRIOR))
    assert loss.value(logits, tensor([0, 1, 2]), 3).item() == close(1.211111)


def profiles(score):
    rarity = ByRarity(score=score)
    return {site: Profile(sum(own), rarity.site_score(own, PRIOR)) for site, own in COUNTS.items()}


def test_fedwcm_scores():
    assert ByRarity().gap(FACTS) == close(0.453333)
    assert [p.score for p in profiles("abs").values()] == close([0.165333, 0.168667, 0.152])
    assert [p.score for p in profiles("deficit").values()] == close([0.029333, 0.01, 0.106667])


def fedwcm(score, cohort, requests):
    def answer(site, request):
        requests.append(request)
        return {"delta": [(1, 0), (0, 2), (-1, 1)][int(site)], "steps": 5} if site in cohort else None

    momentum = {"name": "shared-momentum", "adaptive": True, "alpha": 0.1}
    method = {"name": "fedwcm", "weighting": {"score": score}, "corrections": momentum}
    train = {"lr": 0.1, "batch_size": 10}
    return scripted(method, profiles(score), answer, params=(0.0, 0.0), train=train, counts=TOTALS)


@pytest.mark.parametrize(
    ("score", "cohort", "weights", "alpha", "sized"),
    [
        ("abs", "012", [0.334832, 0.336353, 0.328815], 0.428044, [0.400712, 0.402533, 0.196756]),
        ("abs", "02", [0.504533, 0.495467], 0.421294, [0.670684, 0.329316]),
        ("deficit", "012", [0.324154, 0.315742, 0.360104], 0.428044, [0.395335, 0.385076, 0.219589]),
        ("deficit", "02", [0.473731, 0.526269], 0.558363, [0.642900, 0.357100]),
        ("deficit", "01", [0.506573, 0.493427], 0.232566, [0.506573, 0.493427]),
    ],
)
def test_fedwcm_weights_and_next_alpha(score, cohort, weights, alpha, sized):
    drawn = {site: profiles(score)[site] for site in cohort}
    assert list(ByRarity(score=score).weights(drawn, FACTS).values()) == close(weights)
    assert list(ByRarity(score=score, sizes=True).weights(drawn, FACTS).values()) == close(sized)
    bench = fedwcm(score, cohort, [])
    assert [bench.step().notes["alpha"] for _ in range(2)] == close([0.1, alpha])


def test_fedwcm_step_and_direction():
    bench = fedwcm("abs", "012", requests := [])
    bench.step()
    assert (-bench.state.params).tolist() == close([0.006017, 1.001521])
    bench.step()
    sent = requests[-1].tensors["shared-momentum"] / (1 - requests[-1].values["shared-momentum"])
    assert sent.tolist() == close([0.012034, 2.003042])


PROBABILITIES = tensor(
    [
        [0.60, 0.30, 0.10],
        [0.05, 0.90, 0.05],
        [0.36, 0.33, 0.31],
        [0.80, 0.15, 0.05],
        [0.10, 0.20, 0.70],
        [0.25, 0.50, 0.25],
        [0.02, 0.03, 0.95],
    ]
)
ORDER = [1, 4, 0, 2, 5, 3, 6]


def scored():
    return loss_and_uncertainty(PROBABILITIES.log(), tensor([0, 1, 0, 1, 2, 0, 0]))


def subsets(epochs, score=scored, **settings):
    return [
        s.tolist()
        for s in EasyFirst(**settings).subsets(torch.zeros(7), epochs, score, np.random.default_rng(0))
    ]


def test_fedbss_scores_and_pivot():
    loss, uncertainty = scored()
    assert loss.tolist() == close([0.510826, 0.105361, 1.021651, 1.897120, 0.356675, 1.386294, 3.912023])
    assert uncertainty.tolist() == close([0.50, 0.15, 0.95, 0.25, 0.40, 0.75, 0.07])
    order, easy = split_at_pivot(loss, uncertainty)
    assert (order.tolist(), easy) == (ORDER, 4)


@pytest.mark.parametrize(
    ("schedule", "sizes"),
    [
        ("cosine", [7]),
        ("cosine", [5, 7]),
        ("cosine", [4, 5, 6, 7]),
        ("cosine", [4, 4, 4, 5, 5, 5, 6, 6, 6, 7]),
        ("linear", [5, 6, 7]),
        ("filter", [4, 4]),
    ],
)
def test_fedbss_samples_per_epoch(schedule, sizes):
    assert subsets(len(sizes), schedule=schedule) == [sorted(ORDER[:size]) for size in sizes]


def test_fedbss_takes_exactly_half_at_half_way():
    def score():
        return torch.arange(7.0), tensor([0, 0, 1.0, 0, 0, 0, 0])

    assert len(subsets(2, score, schedule="cosine")[0]) == 3 + 2


def test_fedbss_sorts_broken_losses_last_and_never_pivots_on_them():
    order, easy = split_at_pivot(tensor([math.nan, 2, math.inf, 1]), tensor([1, 0.5, 1, 0.5]))
    assert (order.tolist(), easy) == ([3, 1, 0, 2], 1)


@pytest.mark.parametrize(("ranking", "scorings"), [("global", 1), ("random", 1), ("local", 4)])
def test_fedbss_rankings(ranking, scorings):
    calls = []
    chosen = subsets(4, lambda: calls.append(1) or scored(), ranking=ranking, schedule="cosine")
    assert (len(calls), [len(subset) for subset in chosen]) == (scorings, [4, 5, 6, 7])
    assert (chosen[0] == sorted(ORDER[:4])) == (ranking != "random")


def test_fedbss_warm_up_ends_by_count_by_share_or_when_the_loss_levels_off():
    assert [EasyFirst(warmup=2).warming_up(done, 0.9, []) for done in range(4)] == [True, True, False, False]
    assert [EasyFirst(warmup="quarter").warming_up(0, share, []) for share in (0.24, 0.25)] == [True, False]
    auto = EasyFirst(warmup="auto", patience=2)
    assert auto.warming_up(4, 0.1, [4, 3, 2, 1])
    assert not auto.warming_up(5, 0.1, [4, 1, 1, 1, 0.98])
    assert not auto.warming_up(4, 0.5, [4, 3, 2, 1])


def test_stratify_cuts_a_chunk_into_the_longest_runs():
    candidates = {0: ["A", "C"], 1: ["A", "B"], 2: ["B", "C"]}
    tasks = longest_runs([0, 1, 1, 2, 0, 2], candidates, np.random.default_rng(0))
    assert tasks == [["A", [0, 1, 1]], ["C", [2, 0, 2]]]


class _Probe(nn.Module):
    """Row i holds (i, g). BatchNorm's input is the weight a[i], and the loss's slope at its output is g."""

    def __init__(self):
        super().__init__()
        self.a, self.norm = nn.Parameter(tensor([1.0, 2, 6])), nn.BatchNorm1d(1)
        nn.init.constant_(self.norm.weight, 2)

    def forward(self, x):
        out = self.norm(self.a[x[:, :1].long()])
        return torch.cat([torch.zeros_like(out), 2 * x[:, 1:] * (out - out.detach())], 1)


def test_batch_norm_across_two_sites():
    data = {"a": (tensor([[0, 1.0], [1, 0]]), tensor([0, 0])), "b": (tensor([[2, -2.0]]), tensor([0]))}
    method = {"name": "stratify", "optimizer": "sgd"}
    bench = working(method, _Probe(), data, train={"batch_size": 3, "lr": 3.0}, counts=(3, 0))
    before = bench.state.params.clone()
    bench.step()
    slopes = [0.176349, -0.220432, 0.044083, -3.703276, -1]
    assert (before - bench.state.params).tolist() == close(slopes)
    assert bench.state.buffers.tolist() == close([0.3, 1.6, 1])
    assert bench.asked.count(("a", Kind.NORM)) == 2


@pytest.mark.parametrize(("nesterov", "falls"), [(False, [1, 1.9]), (True, [1.9, 2.71])])
def test_fedavgm(nesterov, falls):
    method = {"name": "fedavgm", "optimizer": {"beta": 0.9, "nesterov": nesterov}}
    bench, places = scripted(method, {"a": 1}, lambda *_: {"delta": [1]}), [0.0]
    for _ in falls:
        bench.step()
        places.append(bench.state.params.item())
    assert (-np.diff(places)).tolist() == close(falls)


def test_scaffold_on_two_quadratics():
    """Site a minimises (x - 1)^2 / 2 in one step, and site b (x + 3)^2 / 2 in two, at rate 0.5."""
    shifts = []

    def answer(site, request):
        (centre, steps), start = {"a": (1, 1), "b": (-3, 2)}[site], request.tensors["params"]
        x = start
        shifts.append(request.tensors["controls"].item())
        for _ in range(steps):
            x = x - 0.5 * (x - centre + shifts[-1])
        return {"delta": start - x, "steps": steps}

    bench = scripted("scaffold", {"a": 1, "b": 2}, answer, train={"lr": 0.5, "batch_size": 1})
    bench.step()  # deltas -0.5 and 2.25, so c_a = -1, c_b = 2.25 and c = 0.625
    assert bench.state.params.item() == -0.875
    bench.step()  # deltas -0.125 and 0.375
    assert shifts == [0, 0, 1.625, -1.625]
    assert bench.state.params.item() == -1
