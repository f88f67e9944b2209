import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import r2_score
from support.tree_jobs import boosted, guarded_total, predicted, site_sums

from unskew.data.raw import mixed
from unskew.errors import BadMessage
from unskew.trees.bins import MOST_BINS, Bins
from unskew.trees.boosting import Booster
from unskew.trees.columns import InputGroup
from unskew.trees.forest import SPLIT, Forest, packed_splits
from unskew.trees.queries import Leaves, Level, Variety
from unskew.trees.splits import Splitter
from unskew.trees.sums import LEVELS, SAMPLED, Draw, apart


def noisy(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    truth = np.sign(x[:, 0]) + (x[:, 1] > 0.5) * (x[:, 0] > 0)
    return x, truth + 0.3 * rng.normal(size=rows), truth


@pytest.fixture(scope="module")
def forest():
    return boosted(*noisy(3000)[:2])[0]


def test_trees_find_steps_and_their_product(forest):
    x, _, truth = noisy(2000, seed=1)
    assert np.sqrt(np.mean((predicted(forest, x) - truth) ** 2)) < 0.2 < truth.std() / 5


@pytest.mark.parametrize("people", [None, np.arange(2400)], ids=["exact", "guarded"])
def test_a_long_tail_is_learnt_about_as_well_as_by_scikit_learn(people):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(12_400, 2))
    truth = np.exp(1.3 * x[:, 0]) / 5
    y = (truth * rng.lognormal(-0.045, 0.3, len(x)))[:2400]
    forest, _ = boosted(x[:2400], y, people=people, patience=10)
    theirs = HistGradientBoostingRegressor(max_iter=40).fit(x[:2400], y).predict(x[2400:])
    ours = predicted(forest, x[2400:])
    assert r2_score(truth[2400:], ours) > r2_score(truth[2400:], theirs) - 0.1 > 0.4
    assert ours.mean() == pytest.approx(y.mean(), rel=0.15)


@pytest.mark.parametrize("visits", [1, 8])
def test_each_bin_has_noise_larger_than_a_person_and_the_server_measures_it(forest, visits):
    x, y, _ = noisy(800)
    site = site_sums(x, y, people=np.arange(800) // visits)
    query = Level(forest, Draw(((1.0, 1.0),), True), np.zeros((1, 0, SPLIT), np.float32), np.array([0]))
    noise = apart((guarded_total(site)(query) - query.answer(site))[None, : query.cells])[0]
    blur = Variety.read(guarded_total(site)(Variety()))[1]
    assert blur > visits and noise.std(1) == pytest.approx([1.6 * blur * LEVELS] * 2, rel=0.25)


def begun_under_the_guard():
    """The first tree takes the two highest steps, and the third is then the highest."""
    x = np.random.default_rng(0).normal(size=(6000, 3))
    y = np.sign(x) @ [1.0, 0.8, 0.6]
    total, asked = guarded_total(site_sums(x, y, people=np.arange(6000))), []
    booster = Booster([InputGroup(True, 0)] * 3, 6000, torch.zeros(1), 1, 2, 0.6, 0.5, 5)
    return booster, *booster.begin(total), lambda query: asked.append(query) or total(query), asked


def test_a_root_that_is_guessed_takes_no_sum_and_is_the_one_that_a_sum_would_give():
    booster, forest, course, total, asked = begun_under_the_guard()
    forest, course = booster.round(forest, course, total, False)
    plain, _ = booster.round(forest, replace(course, guesses=None), total, False)
    asked.clear()
    forest, _ = booster.round(forest, course, total, False)
    assert [type(query) for query in asked] == [Level, Leaves]
    assert forest.trees[:, 0, 0].tolist() == plain.trees[:, 0, 0].tolist() == [0, 2]


def test_a_bad_guess_gives_way_to_the_best_root():
    booster, forest, course, total, asked = begun_under_the_guard()
    bad = packed_splits(np.array([2]), np.arange(MOST_BINS)[None] > 8).tolist()
    forest, _ = booster.round(forest, replace(course, guesses=bad), total, False)
    assert forest.trees[0, 0, 0] == 0 and len(asked) == 3


def test_on_noise_they_stop_early_and_keep_the_best_round():
    rng = np.random.default_rng(0)
    forest, taken = boosted(rng.normal(size=(2000, 5)), rng.normal(size=2000), rounds=50)
    assert len(forest) < 5 and taken == len(forest) + 5 + 1


def test_a_table_of_a_few_cases_keeps_none_of_them_back():
    cases = np.repeat(np.arange(16), 200)
    x, y = np.stack([cases % 4, cases // 4], 1), np.random.default_rng(0).normal(size=16)[cases]
    forest, _ = boosted(x, y, keys=mixed(cases.astype(np.uint64) + np.uint64(1)), rounds=60, depth=4)
    assert abs(predicted(forest, x) - y).max() < 0.15


def test_sums_add_up_whoever_holds_the_rows(forest):
    x, y, _ = noisy(900)
    keys = mixed(np.arange(1, 901, dtype=np.uint64))
    splits = forest.trees[0, :, : 3 * SPLIT].reshape(1, 3, SPLIT).numpy()
    for known, nodes in ((0, [0]), (3, [3, 0])):
        query = Level(forest, Draw(((1.0, 1.0),), True), splits[:, :known], np.array(nodes))
        parts = [
            query.answer(site_sums(x[at], y[at], keys=keys[at])) for at in np.split(np.argsort(y), [5, 600])
        ]
        assert sum(parts).any() and (sum(parts) == query.answer(site_sums(x, y, keys=keys))).all()


def test_a_histogram_is_right_on_average(forest):
    x, y, _ = noisy(60_000)
    bare, draw = forest.first(0), Draw(((4.0, 1.3),), False)
    query = Level(bare, draw, np.zeros((1, 0, SPLIT), np.float32), np.array([0]))
    sums = apart(query.answer(site_sums(x, y))[None, : query.cells])[0, :, : bare.offsets[1]]
    bins = bare.bins.codes(torch.tensor(x, dtype=torch.float32))[:, 0].numpy()
    expected = SAMPLED * np.stack([np.bincount(bins, -y), np.bincount(bins)])
    found = sums * np.array(draw.reaches[0])[:, None] / LEVELS
    assert np.median(abs(found / expected - 1)) < 0.04 and found[1].sum() == pytest.approx(
        SAMPLED * 60_000, rel=0.02
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_split_is_the_best_of_all_that_a_search_tries(seed):
    """A number with four ranges and gaps, and five categories, with the same 400 rows in both."""
    edges = torch.full((2, MOST_BINS), torch.inf)
    edges[0, :3] = torch.arange(3)
    bins = Bins(torch.tensor([0, 2, 6]), edges, torch.tensor([0, 5, 2, 3, 4, 5]))
    rng = np.random.default_rng(seed)
    codes = rng.permuted(np.tile(np.arange(400) % 5, (2, 1)), axis=1)
    slopes = rng.integers(-3, 4, 400) + rng.integers(-1, 2, 5)[codes[seed % 2]]
    sums = np.stack([np.concatenate([np.bincount(own, w) for own in codes]) for w in (slopes, np.ones(400))])

    def gain(right):
        return sum(
            sign * slopes[at].sum() ** 2 / (at.sum() + 1)
            for sign, at in ((1, right), (1, ~right), (-1, right | True))
        )

    ranges = [[*range(cut, 4), *gaps] for cut in range(1, 5) for gaps in ([], [4])]
    subsets = [own for size in range(1, 5) for own in itertools.combinations(range(5), size)]
    best = max(
        gain(np.isin(own, right))
        for own, rights in zip(codes, (ranges, subsets), strict=True)
        for right in rights
    )
    found = Splitter(Forest.bare(bins, torch.zeros(1), 1, 1))(
        sums[None].astype(int), np.ones((1, 2)), np.ones(1), np.ones(1), np.zeros(1)
    )
    right = found.rights[0, codes[found.columns[0]]]
    assert found.gains[0] == pytest.approx(best) == gain(right)
    assert found.left[0].tolist() == [slopes[~right].sum(), (~right).sum()]


def test_histograms_that_no_rows_could_have_are_refused():
    x, y, _ = noisy(500)
    site, booster = (
        site_sums(x, y),
        Booster([InputGroup(True, 0)] * 3, 500, torch.zeros(1), 1, 2, 0.3, 0.5, 5),
    )
    forest, course = booster.begin(lambda query: query.answer(site))
    with pytest.raises(BadMessage, match="no rows could have"):
        booster.round(forest, course, lambda query: query.answer(site) + (np.arange(query.size) == 0), False)


def test_a_damaged_vector_is_refused_or_still_answers(forest):
    rng, refused = np.random.default_rng(0), 0
    for place in [*range(16), *rng.integers(0, len(forest.vector), 60)]:
        for value in (-1, 0, 3e4, 1e30, torch.nan):
            vector = forest.vector.clone()
            vector[place] = value
            try:
                assert predicted(Forest.read(vector), rng.normal(size=(4, 3))).shape == (4,)
            except BadMessage:
                refused += 1
    assert refused > 76
    with pytest.raises(BadMessage, match="cut short"):
        Forest.read(forest.vector[:-1])
