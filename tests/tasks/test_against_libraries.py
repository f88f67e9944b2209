"""Scores from tallies, beside scikit-learn's, SciPy's and the plain definitions."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from unskew.data.spec import DataSpec
from unskew.data.targets import TARGETS
from unskew.tasks.classification import Classification
from unskew.tasks.multi_label import MultiLabel
from unskew.tasks.regression import Regression
from unskew.tasks.survival import Survival, c_index


def tallied(kind, values, outputs):
    target = TARGETS[kind.name].concluded(
        TARGETS[kind.name].sums(values, DataSpec()), len(values), DataSpec()
    )
    task, outputs = kind(target), torch.from_numpy(outputs)
    return (
        task,
        task.tally_batch(outputs, torch.from_numpy(target.encode(values))),
        task.answers(outputs).numpy(),
    )


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e9, 1), (0, 1e-6)])
def test_regression(offset, unit):
    rng = np.random.default_rng(0)
    y = rng.lognormal(size=(500, 1))
    outputs = (y - y.mean()) / y.std() + rng.normal(0, 0.3, y.shape)
    task, tally, predicted = tallied(Regression, y := offset + unit * y, outputs)
    found, trivial = task.scores(tally), task.trivial(tally)
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(y, predicted), rel=1e-5)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(y, predicted), rel=1e-5)
    assert found["r2"] == pytest.approx(metrics.r2_score(y, predicted), rel=1e-5)
    assert trivial == pytest.approx({"rmse": y.std(), "mae": abs(y - y.mean()).mean(), "r2": 0}, 1e-5, 1e-8)
    residuals = task.tables(tally)["residuals"]
    mean = np.average(residuals["mean"], weights=residuals["rows"])
    assert mean == pytest.approx((y - predicted).mean(), rel=1e-3) and min(residuals["rows"]) >= 10


def test_multi_label_leaves_unknown_labels_out():
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(800, 3))
    y = (outputs + rng.logistic(size=outputs.shape) > [0, 1, 3]).astype(float)
    y[:100, 0] = np.nan
    task, tally, chances = tallied(MultiLabel, y, outputs)
    known, given, found = ~np.isnan(y), task.predictions(chances), task.scores(tally)
    columns = [(y[known[:, k], k], given[known[:, k], k], chances[known[:, k], k]) for k in range(3)]
    assert found["micro_f1"] == pytest.approx(metrics.f1_score(y[known], given[known]))
    assert found["macro_f1"] == pytest.approx(np.mean([metrics.f1_score(a, b) for a, b, _ in columns]))
    assert found["auc"] == pytest.approx(
        np.mean([metrics.roc_auc_score(a, p) for a, _, p in columns]), abs=1e-3
    )
    assert task.thresholds[0] == 0.35 > task.thresholds[2] > y[:, 2].mean()


@pytest.mark.parametrize("classes", [2, 4])
def test_brier_score_and_thresholds(classes):
    rng = np.random.default_rng(0)
    outputs, y = torch.from_numpy(rng.normal(size=(900, classes))), rng.integers(0, classes, 900)
    task = Classification(list("abcd")[:classes], np.bincount(y).tolist())
    tally, chances = task.tally_batch(outputs, torch.from_numpy(y)), task.answers(outputs).numpy()
    assert task.scores(tally)["brier"] == pytest.approx(metrics.brier_score_loss(y, chances))
    constant = np.tile(np.bincount(y) / len(y), (len(y), 1))
    assert task.trivial(tally)["brier"] == pytest.approx(metrics.brier_score_loss(y, constant))
    if classes == 2:
        table = task.tables(tally)["thresholds"]
        assert table["true"] == pytest.approx([(chances[y == 1, 1] >= at).sum() for at in table["at"]], abs=1)


def cohort(rows, seed, unit=1.0):
    rng = np.random.default_rng(seed)
    risks = rng.normal(size=rows)
    lasts, followed = rng.exponential(3000 * np.exp(-risks)), rng.exponential(1200, rows)
    return risks, unit * np.minimum(lasts, followed).round(), (lasts < followed).astype(float)


def test_the_c_index_counts_ties_as_harrell_does():
    risks, times, events = cohort(200, 0)
    risks, times = risks.round(), (times / 300).round()
    later = (times[:, None] < times) | ((times[:, None] == times) & (events == 0))
    pairs = later & (events == 1)[:, None]
    agreeing = (np.sign(risks[:, None] - risks) + 1) / 2
    assert c_index(risks, times, events) == pytest.approx(agreeing[pairs].mean())


@pytest.mark.parametrize(("seed", "unit"), [*enumerate([1.0, 1 / 365, 86400.0, 1.0, 1.0])])
def test_the_binned_c_index_is_near_the_exact_one_in_any_unit_of_time(seed, unit):
    risks, times, events = cohort(300, seed, unit)
    task, tally, _ = tallied(Survival, np.column_stack([times, events]), risks[:, None])
    assert task.scores(tally)["c_index"] == pytest.approx(c_index(risks, times, events), abs=0.005)


def test_the_census_and_the_report_follow_the_kaplan_meier_curve():
    _, times, events = cohort(3000, 0)
    task, tally, _ = tallied(Survival, np.column_stack([times, events]), np.zeros((3000, 1)))
    curve = stats.ecdf(stats.CensoredData.right_censored(times, events == 0)).sf
    (group,) = task.tables(tally).values()
    for name in ("observed", "model"):
        assert group[name][:-4] == pytest.approx(curve.evaluate(group["time"][:-4]), abs=0.015)
