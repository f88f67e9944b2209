"""Each task's report, and a site's own, in a real browser."""

import json
import shutil

import numpy as np
import pytest
import torch
from support.headless_browser import CHROMIUM, browser
from support.task_tables import job_for, table_for

import unskew
from unskew import Job
from unskew.client.alone import Tallied, gain_intervals
from unskew.comparison import compare
from unskew.data.samples import Dense, Samples
from unskew.reports.findings import Findings
from unskew.reports.page import write_report
from unskew.tasks.classification import Classification

COLUMN = "<img src=x>`age`"
SHOWN = {
    "classification": ["ROC curve", "Precision and recall", "Calibration", "sensitivity", "(own)"],
    "regression": ["Residuals", "How large the errors are", "RMSE"],
    "survival": ["Survival by risk group", "high risk", "C-index"],
    "multi-label": ["Label by label", "dx_c", "Calibration", "Micro-F1"],
}


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    with browser(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module", params=SHOWN)
def run(request, tmp_path_factory):
    task, folder = request.param, tmp_path_factory.mktemp("findings")
    job = Job.from_table(job_for(task, folder, rounds=10))
    table_for(task, 1500).rename({"age": COLUMN}).write_csv(folder / "rows.csv")
    return task, folder / "run", unskew.simulate(job, folder / "run")


def test_each_task_has_its_page(chromium, run):
    task, folder, _ = run
    visit = chromium.open(folder / "report.html")
    assert (visit.requests, visit.complaints) == ([], [])
    text = chromium.value("document.body.innerText")
    for words in (*SHOWN[task], "trivial predictor", "Which columns matter", "Model card", "masked sums"):
        assert words in text
    assert "<code>" not in text and "nan" not in text.split()
    assert chromium.value("document.querySelector('.columns li span').innerText") == COLUMN
    assert chromium.value("document.documentElement.scrollWidth <= innerWidth")


def test_the_models_own_threshold_has_the_results_recall(tmp_path):
    """Without the guard, which blurs the two apart."""
    job = Job.from_table(job_for("classification", tmp_path, rounds=10, privacy={"guard": False}), tmp_path)
    table_for("classification", 1500).write_csv(tmp_path / "rows.csv")
    result = unskew.simulate(job, folder := tmp_path / "run", report=False)
    grid = next(section.table for section in Findings.read(folder).sections() if section.table)
    own = dict(zip(grid.headers, next(row for row in grid.rows if row[0] == grid.marked), strict=True))
    assert [own["specificity"], own["sensitivity"]] == [f"{share:.1%}" for share in result["recall"].values()]


@pytest.mark.parametrize("run", ["regression"], indirect=True)
def test_a_site_is_told_whether_its_gain_is_more_than_chance(run, tmp_path):
    _, folder, result = run
    for name in ("model.json", "study.json"):
        shutil.copy(folder / name, tmp_path)
    (tmp_path / "site.json").write_text("{}")
    own = result | {"site": "<b>north", "sites": 3, "here": result, "alone": result | {"rmse": 12.5}}
    for interval, verdict in (([1, 3], "gains by the federation"), ([-1, 5], "could be chance")):
        gain = {"rmse": {"mean": 2.0, "interval": interval}}
        (tmp_path / "result.json").write_text(json.dumps(own | {"gain": gain}))
        page = write_report(tmp_path).read_text()
        assert (
            verdict in page and "alone gets 12.5" in page and "Residuals" in page and "<b>north" not in page
        )


def test_the_interval_of_a_gain_is_that_of_paired_rows():
    rng = np.random.default_rng(0)
    y, task = torch.from_numpy(rng.integers(0, 3, 400)), Classification("abc")
    first = torch.from_numpy(rng.normal(size=(400, 3))) + 2 * torch.eye(3)[y]
    second = first + torch.from_numpy(rng.normal(size=(400, 3)))
    gaps = (first.argmax(1) == y).double() - (second.argmax(1) == y).double()
    pair = (Tallied.of(task, torch.nn.Identity(), Samples(Dense(outputs), y)) for outputs in (first, second))
    reach = gain_intervals(*pair)["accuracy"]
    assert reach == pytest.approx(1.96 * float(gaps.std()) / 20, rel=0.2)


@pytest.mark.slow
def test_a_comparison_of_regressions_ranks_the_lowest_error_first(tmp_path):
    job = Job.from_table(job_for("regression", tmp_path, passes=3))
    methods = ["fedavg:train.lr=0.0001", "fedavg"]
    summary = compare(job, methods, tmp_path / "out", seeds=2, yardsticks=["alone"], jobs=1)
    assert summary["verdict"].count("RMSE") == 1 and "ahead of fedavg:train.lr" in summary["verdict"]
    assert summary["methods"][methods[0]]["difference"]["rmse"]["mean"] > 5
    assert "Final RMSE" in (tmp_path / "out" / "report.html").read_text()
