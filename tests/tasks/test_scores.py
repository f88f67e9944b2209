import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from unskew.tasks.classification import Classification, scores, tally_logits, wilson


def tally_length(n_classes):
    return Classification(names(n_classes)).routine_length


def guesses(rows, n_classes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(n_classes, (rows,), generator=generator)
    logits = torch.randn(rows, n_classes, generator=generator, dtype=torch.float64)
    logits[torch.arange(rows), labels] += 1.5
    return logits, labels


def names(n_classes):
    return [f"c{i}" for i in range(n_classes)]


@pytest.mark.parametrize("n_classes", [2, 7, 100, 101])
def test_scores_agree_with_scikit_learn(n_classes):
    logits, labels = guesses(2000, n_classes)
    result = scores(tally_logits(logits, labels), names(n_classes))
    predicted = logits.argmax(1)
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert result["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    assert list(result["recall"].values()) == pytest.approx(
        metrics.recall_score(labels, predicted, average=None)
    )
    assert result["loss"] == pytest.approx(metrics.log_loss(labels, logits.softmax(1)), abs=1e-6)
    matrix = metrics.confusion_matrix(labels, predicted).tolist()
    assert result["confusion"] == (matrix if n_classes <= 100 else None)


@pytest.mark.parametrize("rows", [200, 5000])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.005, 0), (15, 0), (0.2, -4)])
def test_auc_agrees_with_scikit_learn_for_timid_confident_and_lopsided_models(rows, scale, shift):
    logits, labels = guesses(rows, 2)
    logits = logits * scale + torch.tensor([0, shift])
    expected = metrics.roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    assert scores(tally_logits(logits, labels), "ab")["auc"] == pytest.approx(expected, abs=1e-3)


@given(st.sampled_from([2, 3, 150]), st.integers(0, 60), st.integers(0, 99))
def test_the_tallies_of_two_sites_add_up_to_that_of_their_pooled_rows(n_classes, cut, seed):
    logits, labels = guesses(60, n_classes, seed)
    summed = tally_logits(logits[:cut], labels[:cut]) + tally_logits(logits[cut:], labels[cut:])
    assert summed.dtype == np.int64
    assert len(summed) == tally_length(n_classes)
    assert np.array_equal(summed, tally_logits(logits, labels))


@pytest.mark.parametrize(("hits", "rows"), [(0, 1), (7, 10), (10, 10), (890, 1000)])
def test_the_interval_is_wilsons(hits, rows):
    assert wilson(hits, rows) == pytest.approx(binomtest(hits, rows).proportion_ci(method="wilson"))


def test_always_answering_no_shows_in_balanced_accuracy_and_an_absent_class_is_left_out():
    labels = torch.tensor([0] * 89 + [1] * 11)
    result = scores(tally_logits(torch.tensor([[1.0, 0, 0]] * 100), labels), ["no", "yes", "absent"])
    assert (result["accuracy"], result["balanced_accuracy"]) == (0.89, 0.5)
    assert result["recall"] == {"no": 1.0, "yes": 0.0}


def test_a_non_finite_output_counts_as_wrong():
    nan, inf = float("nan"), float("inf")
    logits = torch.tensor([[nan, 0], [inf, inf], [-inf, -inf], [0, -inf], [-1e38, 1e38]])
    result = scores(tally_logits(logits, torch.tensor([0, 0, 1, 0, 0])), "ab")
    assert (result["accuracy"], result["rows"], result["non_finite"]) == (0.2, 5, 3)
    json.dumps(result, allow_nan=False)


def test_no_rows_or_one_class_give_none_not_nan():
    assert scores(np.zeros(tally_length(2), dtype=np.int64), "ab")["accuracy"] is None
    assert scores(tally_logits(torch.zeros(3, 2), torch.tensor([1, 1, -1])), "ab")["auc"] is None


@given(st.sampled_from([2, 3]), st.integers(0, 99))
def test_a_total_spoilt_by_a_liar_still_gives_json(n_classes, seed):
    spoilt = np.random.default_rng(seed).integers(-(2**63), 2**63, tally_length(n_classes))
    result = json.loads(json.dumps(scores(spoilt, names(n_classes)), allow_nan=False))
    assert 0 <= (result["accuracy"] or 0) <= 1


def test_a_thousand_classes_need_a_small_vector():
    assert tally_length(1000) < 2100
