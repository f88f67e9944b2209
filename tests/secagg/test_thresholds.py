"""A count's test against a barred range tells the server the answer, and no more."""

import numpy as np
from scipy import stats

from unskew.secagg.blind.thresholds import PRIME, Thresholds
from unskew.secagg.secret import Secret

SECRET = Secret(bytes(32))


def total_of(thresholds, counts, secret=SECRET):
    return sum(thresholds.share(own, secret, place, len(counts)) for place, own in enumerate(counts))


def test_just_the_counts_outside_their_range_get_a_ticket():
    rng = np.random.default_rng(0)
    counts = rng.choice([0, 1, 2, 3, 5, 10**7], (4, 3000), p=[0.6, 0.2, 0.1, 0.05, 0.03, 0.02])
    ranges = rng.choice([(1, 4), (0, 4), (0, 19), (1, 0)], 3000)
    thresholds = Thresholds.barring(ranges)
    tickets, totals = thresholds.tickets(total_of(thresholds, counts)), counts.sum(0)

    passed = (totals < ranges[:, 0]) | (totals > ranges[:, 1])
    assert (tickets == thresholds.true_tickets(SECRET) * passed).all() and tickets[passed].all()
    assert (tickets != thresholds.true_tickets(SECRET.branch("another run")))[ranges[:, 1] > 0].all()


def test_the_total_is_alike_for_one_person_and_for_four():
    thresholds, seen = Thresholds.barring([(1, 4)] * 2000), []
    for counts in ([1, 0, 0, 0], [1, 1, 1, 1], [0, 0, 4, 0]):
        total = total_of(thresholds, np.repeat([counts], 2000, 0).T, SECRET.branch(str(counts)))
        zero_at = (total[:8000] % PRIME).reshape(-1, 4).argmin(1)
        assert stats.chisquare(np.bincount(zero_at, minlength=4)).pvalue > 0.001
        seen.append(total)
    assert min(stats.ks_2samp(seen[0], other).pvalue for other in seen[1:]) > 0.001
