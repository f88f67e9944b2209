"""What every rule and pre-aggregator promises, on the plain path and on the fast one."""

import math
from itertools import combinations

import pytest
import torch
from support.robust_cases import CHAINS, ROBUST, WIDTHS, assert_near, defence, normal

from unskew.strategies.robust.preaggregators import Bucketing
from unskew.strategies.robust.rules import RULES
from unskew.strategies.robust.stack import Stack

pytestmark = pytest.mark.filterwarnings("error")
every_width = pytest.mark.parametrize("width", WIDTHS)
LARGEST = torch.finfo(torch.float32).max


@every_width
@pytest.mark.parametrize("chain", ["mean", *(c for c in CHAINS if "bucketing" not in c and c != "mda")])
def test_the_order_of_sites_does_not_matter(chain, width):
    for seed in range(4):
        rows = normal(15, width, seed=seed) * (1 + normal(15, 1, seed=seed).abs())
        shuffled = rows[normal(15, seed=seed + 9).argsort()]
        assert_near(defence(chain, 3)(shuffled, 0), defence(chain, 3)(rows, 0), 1e-4)


@every_width
def test_mda_averages_a_narrowest_subset_in_any_order(width):
    """Several subsets often share the least diameter, and then the order decides among them."""
    for seed in range(4):
        rows = normal(8, width, seed=seed) * (1 + normal(8, 1, seed=seed).abs())
        diameters = {kept: torch.pdist(rows[list(kept)].double()).max() for kept in combinations(range(8), 5)}
        best = [
            rows[list(kept)].mean(0) for kept, size in diameters.items() if size == min(diameters.values())
        ]
        assert_near(defence("mda", 3)(rows, 0), best[0])
        result = defence("mda", 3)(rows.flip(0), 0)
        assert any(torch.allclose(result, mean, atol=1e-5) for mean in best)


def recalled(chain, previous):
    """The last round's result, for the rules that start from it. What `vetted` remembers is another thing."""
    return None if chain == "vetted" else previous


def test_bucketing_treats_all_sites_alike():
    """Its order is random: over many seeds, any two of 6 sites share a bucket of 2 a fifth of the time."""
    matrices = [Bucketing(size=2).matrix(Stack(torch.zeros(6, 1)), 1, seed) for seed in range(1000)]
    together = sum(4 * matrix.T @ matrix for matrix in matrices) / len(matrices)
    assert_near(torch.from_numpy(together), 0.2 + 0.8 * torch.eye(6), 0.05)


@every_width
@pytest.mark.parametrize("chain", ["mean", *CHAINS])
def test_unanimity_is_kept(chain, width):
    # Clipping at a fixed radius keeps only what lies within it.
    for scale in [0, 1e-20, 1e-2] + ([] if chain.startswith("clip") else [1e4, 1e30, LARGEST]):
        row = normal(width).clamp(-1, 1) * scale
        for n, f in [(1, 0), (2, 0), (7, 1), (12, 2)]:
            assert_near(defence(chain, f)(row.repeat(n, 1), 0), row, 1e-6 * scale)


def hostile(honest, f, size, seed):
    """Ways to fill f rows with values of about this size."""
    width = honest.shape[1]
    signs = normal(f, width, seed=seed).sign()
    yield torch.full((f, width), size)
    yield signs * size
    yield torch.linspace(1, -1, f)[:, None] * signs[0] * size  # two set the extremes, the rest lie between
    yield signs * size * torch.logspace(0, -12, f)[:, None]
    hidden = honest[:f].clone()
    hidden[:, 1] = size
    yield hidden


def bound(chain, n, f):
    """The result's greatest squared distance from the honest mean, in units of the honest variance.

    These are the rules' robustness coefficients; Bulyan's result lies within the range of a trimmed mean's.
    """
    ratio = f / (n - 2 * f)
    trimmed, median, krum = 6 * ratio * (1 + ratio), 4 * (1 + ratio) ** 2, 6 * (1 + ratio)
    if "+" in chain and chain != "nnm+trimmed-mean":
        return median
    return {
        "trimmed-mean": trimmed,
        "nnm+trimmed-mean": 8 * f / (n - f) * (1 + trimmed),
        "caf": 6 * f / (n - f) * (1 + ratio) ** 2,
        "krum": krum,
        "multi-krum": krum,
    }.get(chain, median)


@every_width
@pytest.mark.parametrize("chain", CHAINS)
def test_f_arbitrary_rows_move_the_result_only_within_the_bound(chain, width):
    """The honest rows differ by far less than their length, so a distance that is spoiled shows."""
    for seed, size in enumerate([0.0, 1.0, 1e6, 1e18, 1e30, 3e38, -LARGEST]):
        n, f = (15, 3) if seed % 2 or chain == "bulyan" else (7, 3)
        honest = (normal(width, seed=50) + 1e-3 * normal(n - f, width, seed=seed)) / math.sqrt(width) / 2
        mean, variance = honest.double().mean(0), honest.double().var(0, correction=0).sum()
        for lies in hostile(honest, f, size, seed):
            rows = torch.cat([lies, honest] if seed % 3 else [honest, lies])
            result = defence(chain, f)(rows, seed, memory=recalled(chain, honest[0]))
            assert (result - mean).square().sum() <= bound(chain, n, f) * variance, (size, lies[:, :3])


@pytest.mark.parametrize("radius", [None, 2.0])
def test_centered_clipping_moves_a_bounded_way_from_a_poor_start(radius):
    honest = normal(6, 5) + 10
    rows = torch.cat([honest, torch.full((2, 5), 3e38)])
    step = radius or honest.norm(dim=1).max()
    assert defence("centered-clipping", 2, radius=radius, iterations=1)(rows, 0).norm() <= step * 1.0001


@every_width
@pytest.mark.parametrize("chain", [chain for chain in CHAINS if not chain.startswith("clip")])
def test_one_liar_at_a_thousand_leaves_the_result_near_one(chain, width):
    ones = 6 if chain == "bulyan" else 4  # Bulyan needs seven
    rows = torch.tensor([1.0] * ones + [1000.0])[:, None].repeat(1, width)
    assert_near(defence(chain, 1)(rows, 0), torch.ones(width), 1e-4)


@pytest.mark.parametrize("chain", sorted(set(RULES.members) - {"median", "geometric-median", "krum"}))
def test_without_liars_the_averaging_rules_are_the_mean(chain):
    for n in (1, 2, 3, 9):
        rows = normal(n, 5, seed=n)
        assert_near(defence(chain, 0)(rows, 0), rows.mean(0))


@every_width
@pytest.mark.parametrize("chain", ["mean", *CHAINS])
def test_a_defence_is_pure(chain, width):
    rows, previous = normal(7, width), normal(width, seed=1)
    for n, f in [(1, 0), (7, 1)]:
        first = defence(chain, f)(rows[:n], 5, memory=recalled(chain, previous))
        second = defence(chain, f)(rows[:n], 5, memory=recalled(chain, previous))
        assert torch.equal(first, second)
        first += 1
        assert not torch.equal(first, second)
        assert torch.equal(rows, normal(7, width))
        assert torch.equal(previous, normal(width, seed=1))


@pytest.mark.parametrize("chain", [*ROBUST, "nnm+mean"])
def test_claimed_weights_are_ignored(chain):
    rows, robust = normal(7, 5), defence(chain, 1)
    assert not robust.is_mean
    assert torch.equal(robust(rows, 0, weights=torch.tensor([1.0] * 6 + [1e9])), robust(rows, 0))
