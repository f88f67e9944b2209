"""Intervals, verdicts and the search for a rate, on made-up scores."""

import math

import pytest
from scipy.stats import ttest_rel

from unskew.comparison.summary import case_of, judge, paired, worst_rows
from unskew.comparison.tuning import search
from unskew.reports.standings import MethodRuns


def row(*scores, yardstick=False):
    figures = {"accuracy": list(scores), "balanced_accuracy": list(scores), "rows": [355]}
    return MethodRuns.model_construct(yardstick=yardstick, **figures)


def test_the_interval_is_scipys_over_the_seeds_that_both_finished():
    found = paired([0.81, 0.9, None, 0.7, 0.75], [0.8, 0.85, 0.5, 0.62, None])
    stock = ttest_rel([0.81, 0.9, 0.7], [0.8, 0.85, 0.62]).confidence_interval(0.95)
    assert found.interval == pytest.approx([stock.low, stock.high])
    assert found.mean == pytest.approx(0.14 / 3)


def test_pairing_finds_a_steady_lead_that_the_seeds_spread_would_hide():
    winner, verdict = judge({"a": [0.5, 0.7, 0.9], "b": [0.52, 0.721, 0.919]})
    assert winner == "b"
    assert "2.0 points ahead of a" in verdict


def test_a_winner_must_beat_every_rival_not_only_the_second():
    winner, verdict = judge({"a": [0.9, 0.9, 0.9], "b": [0.88, 0.881, 0.879], "c": [0.95, 0.6, 0.7]})
    assert winner is None
    assert "between a and c is within noise" in verdict
    assert "clearly ahead of b" in verdict


def test_a_lead_of_one_test_row_on_every_seed_is_no_win():
    rows = {"a": row(331 / 355, 336 / 355, 329 / 355), "b": row(330 / 355, 335 / 355, 328 / 355)}
    assert case_of(rows, "b").winner is None


def test_equal_scores_and_single_seeds_name_no_winner():
    assert judge({"a": [0.8, 0.9], "b": [0.8, 0.9]})[0] is None
    winner, verdict = judge({"a": [0.99], "b": [0.1]})
    assert winner is None
    assert "no verdict" in verdict


def test_neither_a_yardstick_nor_a_method_that_failed_a_seed_wins():
    rows = {
        "fedavg": row(0.5, 0.51, 0.5),
        "steady": row(0.7, 0.7, 0.71),
        "fragile": row(0.9, None, 0.9),
        "pooled": row(0.99, 0.99, 0.99, yardstick=True),
    }
    case = case_of(rows, "fedavg")
    assert case.winner == "steady"
    assert "every seed: fragile" in case.verdict


def test_each_method_has_its_own_worst_attack_and_a_broken_run_is_the_worst():
    worst = worst_rows(
        {
            "alie": {"a": row(0.6, 0.6), "b": row(0.8, 0.8), "c": row(0.1, 0.1)},
            "foe": {"a": row(0.7, 0.7), "b": row(0.5, 0.9), "c": row(0.9, None)},
        }
    )
    assert {label: own.worst_attack for label, own in worst.items()} == {
        "a": "alie",
        "b": "foe",
        "c": "foe",
    }


def peak_at(best):
    return lambda lr: 1 / (1 + abs(math.log(lr / best)))


@pytest.mark.parametrize(
    ("score", "tried", "chosen", "at_edge"),
    [
        (peak_at(0.9), [0.3, 0.9, 2.7], 0.9, False),
        (peak_at(2.7), [0.3, 0.9, 2.7, 8.1], 2.7, False),
        (peak_at(0.1), [0.0333, 0.1, 0.3, 0.9, 2.7], 0.1, False),
        (peak_at(1000), [0.3, 0.9, 2.7, 8.1, 24.3], 24.3, True),
        (lambda lr: 0.5, [0.3, 0.9, 2.7], 0.9, False),
        (lambda lr: lr if lr < 0.2 else None, [0.0333, 0.1, 0.3, 0.9, 2.7], 0.1, False),
        (lambda lr: None, [0.0333, 0.1, 0.3, 0.9, 2.7], None, True),
    ],
    ids=["default", "one up", "two down", "bounded", "tie", "high rates diverge", "all diverge"],
)
def test_the_search_steps_outward_while_the_best_is_at_an_edge(score, tried, chosen, at_edge):
    found = search(lambda rates: [(lr or 0.9, score(lr or 0.9)) for lr in rates])
    assert [step["lr"] for step in found.tried] == tried
    assert (found.chosen, found.at_edge) == (chosen, at_edge)
