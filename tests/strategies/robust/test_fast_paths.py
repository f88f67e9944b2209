"""The fast kernels against stock torch and against the plain path."""

from itertools import product

import numpy as np
import pytest
import torch
from support.robust_cases import CHAINS, assert_near, defence, normal

from unskew.strategies.robust import kernels, sorting
from unskew.strategies.robust.preaggregators import NNM
from unskew.strategies.robust.rules import dissimilarity
from unskew.strategies.robust.stack import NARROW, Stack

pytestmark = pytest.mark.filterwarnings("error")
BLOCKS = 40_001  # columns: more than one block of a network, and a short last one


def run(program, rows):
    ((_, results),) = program.run([(slice(None), rows)])
    return torch.from_numpy(np.stack(results))


@pytest.mark.parametrize(
    "copies", [*((1,) * n for n in range(1, 15)), (2, 1), (6, 3, 1, 1), (3, 2, 2, 2, 1, 1)]
)
def test_networks_are_right_on_every_input_of_zeros_and_ones(copies):
    """A network that orders all of those orders anything."""
    rows = torch.tensor(list(product([0.0, 1.0], repeat=len(copies)))).T.contiguous()
    ordered = rows.repeat_interleave(torch.tensor(copies), 0).sort(0).values
    assert torch.equal(run(sorting.sorter(copies), rows), ordered)
    for trim in range(1, (len(ordered) + 1) // 2):
        assert torch.equal(run(sorting.trimmed_sum(copies, trim), rows)[0], ordered[trim:-trim].sum(0))


@pytest.mark.parametrize("n", [17, 22, 30, 64, 100, 257])
def test_trimmed_mean_is_that_of_a_sort(n):
    rows = normal(n, NARROW, seed=n)
    ordered = rows.sort(0).values
    for trim in (1, 3, n // 5, n // 3, (n - 1) // 2):
        assert_near(kernels.trimmed_mean(Stack(rows), trim), ordered[trim:-trim].mean(0))


@pytest.mark.parametrize("chain", ["mean", *CHAINS])
def test_the_fast_path_gives_the_plain_result(chain):
    rows = normal(11, BLOCKS) * torch.linspace(1, 2, 11)[:, None] + normal(BLOCKS, seed=1)
    rows[-2:] = -rows[:-2].mean(0)
    assert Stack(rows).fast and not Stack(rows.double()).fast
    assert_near(defence(chain, 2)(rows, 0), defence(chain, 2)(rows.double(), 0).float(), 2e-5)


@pytest.mark.parametrize(("n", "f"), [(4, 1), (8, 2), (17, 6), (30, 6)])
def test_fused_mixing_and_trimming_are_the_two_done_in_turn(n, f):
    for seed in range(6):
        rows = normal(n, 3, seed=seed) @ normal(3, NARROW) / 2  # few dimensions give varied neighbours
        if seed % 2:
            rows[-f:] = rows[:-f].mean(0) + seed * rows[:-f].std(0) / 3
        nearest = (rows[:, None] - rows).double().square().sum(2).argsort(stable=True)[:, : n - f]
        mixed = rows[nearest].mean(1)
        assert_near(NNM()(Stack(rows), f, 0).dense(), mixed)
        assert_near(defence("nnm+trimmed-mean", f)(rows, 0), mixed.sort(0).values[f:-f].mean(0))


def test_the_mean_around_the_median_is_that_of_the_nearest_values():
    for n, keep in [(5, 3), (8, 4), (11, 5), (11, 3)]:
        rows = normal(n, NARROW, seed=n)
        nearest = (rows - rows.quantile(0.5, dim=0)).abs().argsort(0)[:keep]
        assert_near(kernels.mean_around_median(Stack(rows), keep), rows.gather(0, nearest).mean(0))


@pytest.mark.parametrize(("n", "width"), [(9, 5), (9, BLOCKS), (35, NARROW)])
@pytest.mark.parametrize("size", [0.0, 1e3, 1e15, 3e38])
def test_distances_survive_a_common_offset_and_huge_rows(n, width, size):
    """Whole weights of about 0.05 that differ by 1e-6, where an uncentred product keeps no digit."""
    rows = 0.05 * normal(width) + 1e-6 * normal(n, width, seed=1)
    rows[0] = size
    rows[1] = rows[2:].mean(0)  # the most central row by any sample of columns that misses the next line's
    rows[1, 1] = -size
    exact = torch.stack([(rows.double() - row).square().sum(1) for row in rows.double()])
    np.testing.assert_allclose(kernels.squared_distances(Stack(rows)), exact.numpy(), rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-21, 1e25])
def test_norms_beyond_the_range_of_single_precision_squares(scale):
    rows = normal(3, NARROW) * scale
    np.testing.assert_allclose(
        kernels.distances_to(Stack(rows)), rows.double().norm(dim=1).numpy(), rtol=1e-6
    )


def test_a_huge_row_is_clipped_to_the_radius_and_not_to_a_rounded_factor():
    rows = torch.full((1, BLOCKS), 3e38)
    assert defence("clip+mean", 0)(rows, 0).double().norm().item() == pytest.approx(2, rel=1e-6)


@pytest.mark.parametrize("spread", [1.0, 1e-4])
def test_dissimilarity_of_rows_far_apart_and_close_together(spread):
    rows = normal(BLOCKS) + spread * normal(6, BLOCKS, seed=1)
    assert dissimilarity(rows) == pytest.approx(rows.double().var(0, correction=0).sum().item(), rel=1e-4)


def test_products_add_up_over_long_blocks():
    rows = normal(8, 300_001)
    np.testing.assert_allclose(
        kernels.distances_to(Stack(rows)), rows.double().norm(dim=1).numpy(), rtol=1e-5
    )
    distances = kernels.squared_distances(Stack(rows))[np.triu_indices(8, 1)]
    np.testing.assert_allclose(distances, torch.pdist(rows.double()).square().numpy(), rtol=1e-5)


@pytest.mark.parametrize("n", [1, 2, 9, 10, 17, 32, 33, 36, 37, 100])
def test_products_in_bands_are_the_plain_ones(n):
    stack = Stack(normal(n, NARROW + 1500))
    np.testing.assert_allclose(kernels.gram(stack), kernels.gram(stack.plain()), rtol=1e-5, atol=1e-3)


def test_rows_need_not_be_contiguous():
    rows = normal(NARROW, 14).T[::2]
    assert_near(defence("nnm+median", 2)(rows, 0), defence("nnm+median", 2)(rows.contiguous(), 0))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("chain", ["mean", *CHAINS])
def test_a_gpu_gives_the_same_result(chain):
    rows = normal(15, NARROW) * torch.linspace(1, 2, 15)[:, None]
    assert_near(defence(chain, 3)(rows.cuda(), 0), defence(chain, 3)(rows, 0).cuda(), 1e-4)
