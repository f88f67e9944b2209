"""What counts as a rebuilt row, and as a leak."""

import torch
from sklearn.metrics import roc_auc_score

from unskew.audit.finding import judged
from unskew.audit.membership import _auc, _standing
from unskew.audit.population import Population


def on_a_line(rows, others, people=None):
    rows, others = (torch.tensor(own)[:, None] for own in (rows, others))
    people = torch.tensor(people or range(len(rows)))
    return Population(rows, people * 0, people, {"a": slice(0, 1)}, others, torch.zeros(len(others)))


def guessed(population, *guesses, site=None):
    count = population.marked(torch.tensor(guesses)[:, None], site)
    return count.rebuilt, count.by_chance


def test_a_guess_must_come_within_half_of_the_way_to_the_nearest_other_row():
    population = on_a_line([0.0, 10.0, 12.0], [20.0])
    assert guessed(population, -4.9, 9.1) == (2, 0)
    assert guessed(population, -5.1, 8.9, 16.1) == (0, 1)
    assert guessed(population, torch.nan, torch.inf) == (0, 0)


def test_a_site_gets_no_credit_for_its_own_rows():
    assert guessed(on_a_line([0.0, 10.0, 12.0], [20.0]), 0.0, 10.0, site="a") == (1, 0)


def test_two_people_with_one_row_hide_each_other_and_one_persons_visits_do_not():
    assert guessed(on_a_line([1.1, 1.1, 9.0], [30.0]), 1.1) == (0, 0)
    assert guessed(on_a_line([1.1, 1.2, 9.0], [30.0], people=[0, 0, 1]), 2.0) == (2, 0)


def test_the_short_cut_marks_as_comparing_all_with_all_does():
    rows, others, noise = torch.randn(3, 700, 4, generator=torch.Generator().manual_seed(0))
    guesses, people = rows + 0.1 * noise, torch.arange(700)
    count = Population(rows, people, people, {}, others, people).marked(guesses, None)
    apart = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1), torch.cdist(others, rows).amin(1)
    hits = [
        int((torch.cdist(x, guesses).amin(1) < far / 2).sum())
        for x, far in zip((rows, others), apart, strict=True)
    ]
    assert [count.rebuilt, count.by_chance] == hits and 0 < hits[1] < hits[0] < 700


def test_a_leak_is_over_one_row_in_a_hundred_that_luck_cannot_explain():
    def state(*counts):
        return (count := judged(*counts)).beats_chance, count.leaks

    assert state(60, 1000, 2, 200, 0) == (True, True)
    assert state(15, 1000, 0, 200, 0) == (False, False)  # luck does that one time in fifteen
    assert state(15, 1000, 0, 200, 15) == (True, True)
    assert state(3, 1000, 0, 200, 3) == (True, False)
    assert state(0, 1000, 0, 200, 0) == (False, False)


def test_the_membership_score_is_the_area_under_the_curve():
    losses = torch.randn(300, generator=torch.Generator().manual_seed(0)).round(decimals=1).double()
    losses[200:] += 1
    ours = _auc(_standing(losses, torch.zeros(300)), 200)
    assert abs(ours - roc_auc_score(torch.arange(300) < 200, -losses)) < 1e-9
