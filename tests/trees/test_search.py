import numpy as np
import pytest
import torch
from support.tree_jobs import site_sums

from unskew.errors import BadMessage
from unskew.trees.bins import MOST_BINS
from unskew.trees.columns import InputGroup
from unskew.trees.search import LEAST_IN_BIN, BinRules, find_bins

RNG = np.random.default_rng(0)
ROWS = 40_000
SHAPES = {
    "bell": RNG.normal(size=ROWS),
    "far and narrow": 1e6 + 1e3 * RNG.normal(size=ROWS),
    "one outlier": np.append(1e-3 * RNG.normal(size=ROWS - 1), 200),
    "mostly zero": RNG.lognormal(size=ROWS) * (RNG.random(ROWS) < 0.1),
}


def binned(x, columns=None):
    """The bins, each row's, and every count that the server was told."""
    site, told = site_sums(x, np.zeros(len(x)), columns), []

    def count(cells, length):
        told.append(site.counts(cells, length))
        return told[-1]

    bins = find_bins(columns or [InputGroup(True, 0)] * x.shape[1], len(x), count, BinRules())
    return bins, bins.codes(torch.tensor(x, dtype=torch.float32)).numpy(), told


@pytest.mark.parametrize("shape", SHAPES)
def test_bins_are_many_and_none_is_nearly_empty(shape):
    x = SHAPES[shape][:, None]
    bins, codes, _ = binned(x)
    counts = np.bincount(codes[:, 0])
    assert MOST_BINS / 2 < len(counts) == bins.sizes[0] < MOST_BINS and counts.min() >= LEAST_IN_BIN
    assert (codes[:, 0] == np.searchsorted(bins.edges[0].numpy(), x[:, 0].astype(np.float32))).all()


def test_the_search_looks_only_into_cells_that_are_too_full():
    _, _, told = binned(RNG.normal(size=(500, 1)))
    cells = np.concatenate([counts[: len(counts) // 4 * 4] for counts in told]).reshape(-1, 4)
    assert cells.sum(1).min() >= 2 * LEAST_IN_BIN and len(cells) < 40


def test_an_edge_lies_midway_between_two_values():
    bins, _, _ = binned(np.repeat([-1.0, 2.0, 3.0], 100)[:, None])
    assert bins.edges[0, : bins.sizes[0] - 1].tolist() == pytest.approx([0.5, 2.5], abs=1e-4)


@pytest.mark.parametrize(("gaps", "own_bin"), [(LEAST_IN_BIN, True), (LEAST_IN_BIN - 1, False)])
def test_gaps_have_a_bin_if_they_are_enough(gaps, own_bin):
    absent = np.arange(400) < gaps
    x = np.stack([np.where(absent, 0, RNG.normal(size=400)), absent], 1)
    _, codes, _ = binned(x, [InputGroup(True, 1)])
    assert len(set(codes[absent, 0])) == 1 and (codes[0, 0] not in codes[~absent, 0]) == own_bin


@pytest.mark.parametrize(
    ("counts", "bins"), [([90, 50, 15, 10], [1, 2, 0, 0]), ([90, 50, 1, 30], [0, 1, 0, 2])]
)
def test_rare_categories_share_a_bin_and_too_few_join_the_commonest(counts, bins):
    categories = np.repeat(np.arange(4), counts)
    _, codes, _ = binned(np.eye(4)[categories], [InputGroup(False, 4)])
    assert (codes[:, 0] == np.array(bins)[categories]).all()


def test_a_site_refuses_a_fine_histogram():
    cells = np.stack([np.zeros(1000, int), np.arange(1000)], 1)
    with pytest.raises(BadMessage, match="does not need"):
        site_sums(np.zeros((5, 1)), np.zeros(5)).counts(cells, 1)
