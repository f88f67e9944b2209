"""The accountant, against published values and a second one: Opacus's, which uses another method."""

import math

import numpy as np
import pytest
from scipy.stats import norm

from unskew.dp.budget import Budget, Guarantee
from unskew.dp.charges import CENSUS, NAMES_DELTA
from unskew.dp.noise import GRAIN
from unskew.secagg.secret import Secret

TABLE = ("classes", "categories", "ranges", "counts", "moments")


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps", "noise"),
    [
        (2.43, 8192 / 60_000, 293, 4.05),
        (2.36, 512 / 60_000, 4688, 1.23),
        (3, 0.2, 100, 3.0),
        (1, 0.2, 100, 7.7),
    ],
)
def test_the_noise_is_that_of_the_published_settings(epsilon, rate, steps, noise):
    assert Budget(Guarantee(epsilon, 1e-5), (), rate, steps).noise == pytest.approx(noise, rel=0.012)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("epsilon", "charged"),
    [pytest.param(3, ("classes", "counts", "pixels"), marks=pytest.mark.slow), (1, TABLE)],
)
def test_a_second_accountant_agrees_on_all_that_a_result_reports(epsilon, charged):
    accountant = pytest.importorskip("opacus.accountants").PRVAccountant()
    spent = Budget(Guarantee(epsilon, 1e-5), charged, 0.2, 100).summary()
    accountant.history = [(spent["noise"], spent["rate"], spent["steps"])]
    accountant.history += [(noise, 1 - 1e-12, 1) for noise in spent["census_noise"].values()]
    delta = spent["delta"] * (1 - NAMES_DELTA * sum(CENSUS[name].names for name in charged))
    theirs = accountant.get_epsilon(delta, eps_error=0.003)
    assert (
        theirs == pytest.approx(spent["epsilon"], abs=0.006) and 0.99 * epsilon < spent["epsilon"] <= epsilon
    )


@pytest.mark.parametrize("epsilon", [0.001, 0.5, 8])
def test_the_scores_noise_meets_the_exact_formula_for_one_gaussian(epsilon):
    mu = 1 / Guarantee(epsilon, 1e-6).noise("scores")  # Balle and Wang 2018, theorem 8
    delta = norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)
    assert 0.7e-6 < delta <= 1e-6


def test_each_charge_and_a_plan_that_follows_the_census_cost_noise():
    promise = Guarantee(2)
    noises = [Budget(promise, TABLE[:count], 0.2, 50).noise for count in (0, 1, 3, 5)]
    assert sorted(set(noises)) == noises and Budget(promise, TABLE, 0.2, 50, True).noise > noises[-1]
    assert Budget(promise, TABLE, 0.2, 50).spent(10) < 1.5


def test_a_budget_too_large_to_spend_reports_what_was_spent():
    assert Budget(Guarantee(1e9), TABLE, 0.4, 100).summary()["epsilon"] <= 500


def test_the_noise_is_gaussian_and_depends_on_the_secret_and_the_purpose():
    from scipy.stats import kstest

    draws = [Secret(key).normal(name, 100_001) for key, name in [(b"a", "x"), (b"a", "y"), (b"b", "x")]]
    assert all(kstest(own, "norm").pvalue > 0.001 for own in draws)
    assert abs(np.corrcoef([*draws, np.roll(draws[0], 50_001)]) - np.eye(4)).max() < 0.02


@pytest.mark.parametrize(("grain", "hides"), [(GRAIN, True), (0.3, False)])
def test_a_total_of_rounded_shares_shows_the_total_signal_and_not_its_parts(grain, hides):
    def total(*signals):
        edges = np.arange(-60.5, 61)
        first, second = (np.diff(norm.cdf(edges, signal, grain)) for signal in signals)
        return np.convolve(first, second)

    assert (abs(total(0.0, 1.0) - total(0.5, 0.5)).sum() < 1e-12) == hides
