"""A page, and a line of `status`, lead with what matters most."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from support.tree_jobs import job_for, simulated, thirds

import unskew
from unskew.base.wording import percent
from unskew.data.samples import Dense, Samples
from unskew.data.schema import Schema
from unskew.reports import run_page, site_page
from unskew.reports.findings import Findings
from unskew.tasks.measures import main_score
from unskew.tasks.task import ExtraColumns
from unskew.trained.level import off_level


def first_sentence(folder, frame):
    return run_page.content(simulated(job_for(folder, thirds(frame), model="linear", rounds=20)).folder)[
        "sentences"
    ][0]


def test_a_column_that_gives_the_label_away_comes_first(tmp_path):
    rng = np.random.default_rng(0)
    died = rng.integers(0, 2, 600)
    frame = pl.DataFrame(
        {"age": rng.normal(size=600), "left to": np.where(died, "morgue", "home"), "label": died}
    )
    assert "the one column “left to”" in first_sentence(tmp_path, frame)


def test_an_accuracy_below_the_trivial_one_is_not_the_headline(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    frame = pl.DataFrame({"x": x, "z": rng.normal(size=1500), "label": (x + rng.logistic(size=1500) > 3) * 1})
    assert "by its AUC of 0." in first_sentence(tmp_path, frame)

    found, result = Findings.read(tmp_path / "run"), json.loads((tmp_path / "run/result.json").read_text())
    table = [*found.sections()][1].table
    own = next(row for row in table.rows if row[0] == table.marked)
    assert own[2:4] == [percent(result["recall"][name]) for name in "10"]

    model = unskew.load(tmp_path / "run")
    columns = {c.name: c.values for c in model.task.columns(model.answers(frame), ExtraColumns())}
    assert list(columns) == ["prediction", "p_1", "threshold"]
    assert ((columns["p_1"] >= columns["threshold"]) == (columns["prediction"] == "1")).all()


@pytest.mark.parametrize(
    "data",
    [
        {"label": "died", "ignore": ["time"]},
        {"label": "died", "time": "time"},
        {"label": ["died", "coin"], "ignore": ["time"]},
    ],
)
@pytest.mark.slow
def test_the_coordinator_hears_first_of_a_hospital_whose_outcome_is_commoner(tmp_path, data):
    def hospital(seed, rows, hazard):
        rng = np.random.default_rng(seed)
        until = rng.exponential(np.exp(x := rng.normal(0, 0.5, rows)) / hazard)
        columns = {"x": x, "time": until.clip(max=1), "died": (until < 1) * 1}
        return pl.DataFrame(columns | {"coin": rng.integers(0, 2, rows)})

    sites = [*(hospital(seed, 2000, 0.2) for seed in range(3)), hospital(3, 600, 0.7)]
    run = simulated(job_for(tmp_path, sites, model="linear", data=data, rounds=20))
    assert run.result["off_level"] == {"site-3": "low"}
    assert "too low at site-3" in run_page.content(run.folder)["sentences"][0]


@pytest.mark.parametrize(("rate", "is_off"), [(0.18, False), (0.34, True)])
def test_a_site_whose_outcome_is_commoner_is_told_so(rate, is_off):
    schema = Schema(kind="array", classes=("no", "yes"), counts=(82, 18), input_shape=(2,))
    logits, y = torch.tensor([0.82, 0.18]).log().expand(200, 2), (torch.arange(200) < 200 * rate).long()
    level = off_level(schema, torch.nn.Identity(), Samples(Dense(logits), y))
    said = "".join(site_page._off_level({"off_level": level and level._asdict()}))
    assert ("“yes” is predicted as 18.0%, and was 34.0%" in said) == is_off == bool(said)


@pytest.mark.parametrize(
    ("scores", "said"),
    [
        ({"accuracy": 0.75, "balanced_accuracy": 0.74, "auc": 0.82}, "AUC 0.820"),
        ({"accuracy": 0.9, "balanced_accuracy": 0.4}, "balanced accuracy 40.0%"),
        ({"accuracy": 0.9, "balanced_accuracy": 0.89}, "accuracy 90.0%"),
        ({"micro_f1": 0.5, "auc": 0.8}, "micro-F1 0.500"),
    ],
)
def test_the_main_score_means_something_for_uneven_classes(scores, said):
    assert main_score(scores) == said
