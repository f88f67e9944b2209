import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unskew.errors import InputError
from unskew.simulation import corruptions, splits

NAMES = [str(index) for index in range(100)]
SPLITS = {
    "iid": splits.iid,
    "dirichlet": lambda y, sites, rng: splits.dirichlet(y, sites, 0.1, rng),
    "dirichlet-tiny": lambda y, sites, rng: splits.dirichlet(y, sites, 1e-9, rng),
    "unequal": lambda y, sites, rng: splits.dirichlet_unequal(y, sites, 100, rng),
    "classes": lambda y, sites, rng: splits.classes(y, sites, 2, rng, NAMES),
    "shards": lambda y, sites, rng: splits.shards(y, sites, 2, rng),
}


def rng(seed=0):
    return np.random.default_rng(seed)


def labels(*sizes):
    return rng(99).permutation(np.repeat(np.arange(len(sizes)), sizes))


def counts(y, sites):
    return np.array([np.bincount(y[rows], minlength=y.max() + 1) for rows in sites])


def assert_sound(y, sites, wanted):
    given_out = np.concatenate(sites)
    assert len(sites) == wanted
    assert min(map(len, sites)) > 0
    assert len(np.unique(given_out)) == len(given_out) > len(y) - 2 * wanted


@pytest.mark.parametrize("name", SPLITS)
@given(st.lists(st.integers(80, 200), min_size=2, max_size=6), st.integers(3, 9), st.integers(0, 999))
def test_no_row_twice_no_empty_site_and_few_left_over(name, sizes, sites, seed):
    y = labels(*sizes)
    assert_sound(y, SPLITS[name](y, sites, rng(seed)), sites)


@pytest.mark.parametrize("name", SPLITS)
def test_the_seed_decides_the_split(name):
    y = labels(*[100] * 5)
    first, again, other = ([rows.tolist() for rows in SPLITS[name](y, 7, rng(seed))] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("name", SPLITS)
def test_sixty_thousand_rows_at_two_thousand_sites(name):
    y = labels(*[6000] * 10)
    assert_sound(y, SPLITS[name](y, 2000, rng()), 2000)


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_alpha_is_per_class(alpha):
    y = labels(*[3000] * 10)
    held = counts(y, splits.dirichlet(y, 1500, alpha, rng()))
    assert set(held.sum(axis=1)) == {20}
    # Two rows of one site share a class with chance (alpha + 1) / (C alpha + 1) under Dirichlet(alpha, ...).
    same_class = (held * (held - 1)).sum(axis=1).mean() / (20 * 19)
    assert same_class == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.1)


def test_dirichlet_centres_on_the_pooled_shares():
    y = labels(9000, 1000)
    held = counts(y, splits.dirichlet(y, 10, 1000.0, rng()))
    assert held[:, 1] == pytest.approx(100, abs=35)


def test_the_last_sites_are_as_mixed_as_the_first():
    y = labels(*[2000] * 10)
    kinds = (counts(y, splits.dirichlet(y, 200, 1.0, rng())) > 0).sum(axis=1)
    assert kinds[-10:].mean() == pytest.approx(kinds[:10].mean(), abs=1)


def test_unequal_dirichlet_follows_the_published_procedure():
    def published(generator):
        sizes = np.zeros(8)
        for _ in range(10):
            shares = generator.dirichlet([0.5] * 8) * (sizes < 2000 / 8)
            sizes += np.diff((np.cumsum(shares / shares.sum()) * 200).astype(int)[:-1], prepend=0, append=200)
        return sorted(sizes)

    y = labels(*[200] * 10)
    ours = [sorted(map(len, splits.dirichlet_unequal(y, 8, 0.5, rng(seed)))) for seed in range(200)]
    theirs = [published(rng(seed)) for seed in range(200, 400)]
    assert all(sum(sizes) == 2000 and sizes[0] >= 10 for sizes in ours)
    assert np.mean(ours, axis=0) == pytest.approx(np.mean(theirs, axis=0), abs=12)


@pytest.mark.parametrize(("sites", "each"), [(10, 1), (25, 1), (5, 2), (4, 3), (1, 10), (30, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_classes_per_site(sites, each, seed):
    y = labels(*range(100, 110))
    held = counts(y, splits.classes(y, sites, each, rng(seed), NAMES))
    assert set((held > 0).sum(axis=1)) == {each}
    assert held.sum(axis=0).tolist() == list(range(100, 110))
    assert all(held[site, site % 10] for site in range(sites))
    assert all(np.ptp(column[column > 0]) <= 1 for column in held.T)


def test_shards_are_equal_slices_of_the_sorted_rows():
    y = labels(*[60] * 10)
    held = counts(y, splits.shards(y, 10, 2, rng()))
    assert set(held.sum(axis=1)) == {60}
    assert set(held.flat) <= {0, 30, 60}


def test_the_remainder_of_shards_does_not_swallow_the_last_class():
    y = labels(100, 19)
    assert counts(y, splits.shards(y, 10, 2, rng()))[:, 1].sum() > 10


@pytest.mark.parametrize(
    ("split", "arithmetic"),
    [
        (lambda y: splits.iid(y, 101, rng()), "need 101 rows, and there are 100"),
        (lambda y: splits.dirichlet(y, 101, 1, rng()), "need 101 rows, and there are 100"),
        (lambda y: splits.dirichlet_unequal(y, 11, 1, rng()), "need 110 rows, and there are 100"),
        (lambda y: splits.dirichlet_unequal(y, 10, 0.5, rng()), "in 100 draws"),
        (lambda y: splits.shards(y, 40, 3, rng()), "need 120 rows, .* to 33 or fewer"),
        (lambda y: splits.classes(y, 3, 2, rng(), NAMES), "3 honest sites × 2 each = 6, fewer than the 10"),
        (lambda y: splits.classes(y, 3, 11, rng(), NAMES), "only 10 classes"),
        (lambda y: splits.classes(y // 9, 30, 1, rng(), NAMES), "15 sites share '1', which has only 10 rows"),
    ],
)
def test_an_impossible_split_shows_the_arithmetic(split, arithmetic):
    with pytest.raises(InputError, match=arithmetic):
        split(labels(*[10] * 10))


@pytest.mark.parametrize(
    ("sizes", "ratio", "kept"),
    [
        ([6000] * 10, 0.1, [6000, 4645, 3596, 2784, 2156, 1669, 1292, 1000, 774, 600]),
        ([6000] * 10, 0.01, [6000, 3596, 2156, 1292, 774, 464, 278, 166, 100, 60]),
        ([300, 100, 200], 0.25, [100, 50, 25]),
        ([10, 10, 10], 1e-6, [10, 1, 1]),
    ],
)
def test_long_tail(sizes, ratio, kept):
    y = labels(*sizes)
    rows = corruptions.long_tail(y, ratio, rng())
    assert np.bincount(y[np.unique(rows)]).tolist() == kept


@pytest.mark.parametrize(
    ("kind", "first_row"), [("symmetric", [0.7, 0.1, 0.1, 0.1]), ("pair", [0.7, 0.3, 0, 0])]
)
def test_label_noise_has_the_stated_transitions(kind, first_row):
    y = labels(*[10_000] * 4)
    noisy = corruptions.label_noise(y, 4, 0.3, kind, rng())
    for true in range(4):
        shares = np.bincount(noisy[y == true], minlength=4) / 10_000
        assert shares == pytest.approx(np.roll(first_row, true), abs=0.015)


def test_domains_are_even_within_every_class():
    y = labels(61, 45, 8)
    domain = corruptions.assign_domains(y, 6, rng())
    assert all(np.ptp(np.bincount(domain[y == c], minlength=6)) <= 1 for c in range(3))
    assert set(np.bincount(domain)) == {19}
