"""Seven points in the plane, with results worked out apart from this code."""

import numpy as np
import pytest
import torch
from support.robust_cases import SEVEN, assert_near, defence

from unskew.strategies.robust import kernels
from unskew.strategies.robust.preaggregators import ARC, NNM, Bucketing, Clip, Foundation
from unskew.strategies.robust.rules import Bulyan, dissimilarity, krum_scores
from unskew.strategies.robust.stack import NARROW, Stack


@pytest.fixture(params=[2, NARROW], ids=["plain", "fast"])
def stack(request):
    """Padding with zeros changes no distance, and brings in the fast path."""
    stack = Stack(torch.nn.functional.pad(SEVEN, (0, request.param - 2)))
    assert stack.fast == (request.param > 2)
    return stack


@pytest.mark.parametrize(
    ("chain", "f", "settings", "expected"),
    [
        ("mean", 1, {}, (6.571429, -0.285714)),
        ("median", 1, {}, (6, 1)),
        ("trimmed-mean", 1, {}, (4.8, 1.4)),
        ("trimmed-mean", 2, {}, (4.666667, 1.333333)),
        ("geometric-median", 1, {}, (4.500956, 1.741978)),
        ("geometric-median", 1, {"start": "zero", "smoothing": 0.1, "iterations": 3}, (3.927307, 1.523048)),
        ("krum", 1, {}, (2, 3)),
        ("multi-krum", 1, {}, (4.333333, 2.166667)),
        ("multi-krum", 2, {}, (3.6, 2.6)),
        ("multi-krum", 1, {"keep": 2}, (4, 3)),
        ("centered-clipping", 1, {"radius": 5, "iterations": 1}, (3.286810, 0.967372)),
        ("centered-clipping", 1, {"radius": 5}, (4.866701, 1.537121)),
        ("bulyan", 1, {}, (2, 0.333333)),
        ("mda", 1, {}, (4.333333, 2.166667)),
        ("mda", 2, {}, (4.8, 2.6)),
        ("caf", 1, {}, (4.367519, 2.130278)),
        ("nnm+median", 2, {}, (4.8, 2)),
        ("foundation+trimmed-mean", 1, {}, (3.75, 2)),
        ("foundation+median", 1, {}, (2, 3)),
    ],
)
def test_rule(stack, chain, f, settings, expected):
    assert_near(defence(chain, f, **settings)(stack.rows, 0)[:2], expected)


def test_median_of_an_even_number_is_between_the_middle_two(stack):
    assert_near(defence("median", 1)(stack.rows[:6], 0)[:2], (4, 2))


def test_krum_scores(stack):
    distances = kernels.squared_distances(stack)
    assert krum_scores(distances, 1).tolist() == [62, 58, 126, 115, 71, 54, 2018]
    assert krum_scores(distances, 2).tolist() == [25, 38, 86, 74, 35, 29, 1438]


def test_bulyan_gives_ties_to_the_first_site(stack):
    assert Bulyan.picks(kernels.squared_distances(stack), 1) == [5, 1, 4, 0, 2]


def test_centered_clipping_goes_on_from_its_last_result(stack):
    step, result = defence("centered-clipping", 1, radius=5, iterations=1), None
    for _ in range(3):
        result = step(stack.rows, 0, memory=result)
    assert_near(result[:2], (4.866701, 1.537121))


CLIPPED_AT_8 = [(2, 1), (6, 3), (8, 0), (5.656854, 5.656854), (2, 0), (2, 3), (6.4, -4.8)]


@pytest.mark.parametrize(
    ("pre", "f", "expected"),
    [
        (NNM(), 1, [(4.333333, 2.166667)] * 6 + [(7.333333, -0.833333)]),
        (NNM(), 2, [(4, 1.4), (4.8, 2.6), (4.8, 2), (4.8, 2.6), (4, 1.4), (3.6, 2.6), (7.6, -2.2)]),
        (Clip(radius=8), 1, CLIPPED_AT_8),
        (ARC(), 1, [*SEVEN[:6].tolist(), (6.788225, -5.091169)]),
        (ARC(), 2, CLIPPED_AT_8),
        (Foundation(), 1, SEVEN.tolist() + [(2, 3)] * 3),
    ],
)
def test_preaggregator(stack, pre, f, expected):
    assert_near(pre(stack, f, 0).dense()[:, :2], expected)


def test_bucketing_averages_neighbours_in_the_shuffled_order(stack):
    rows = torch.empty_like(stack.rows)
    rows[np.random.default_rng(0).permutation(7)] = stack.rows[[3, 0, 6, 1, 5, 2, 4]]
    assert_near(Bucketing(size=2)(Stack(rows), 1, 0).dense()[:, :2], [(4, 3.5), (13, -6), (5, 1.5), (2, 0)])


def test_foundation_scores(stack):
    assert Foundation.scores(stack) == pytest.approx([16, 14.317821, 13.416408, 14, 15, 18, 18])


def test_dissimilarity_is_the_total_variance(stack):
    assert dissimilarity(stack.rows) == pytest.approx(SEVEN.var(0, correction=0).sum().item())
