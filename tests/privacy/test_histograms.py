"""What a curious server can read from the sums that grow trees."""

import os
import tomllib
from pathlib import Path

import polars as pl
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes
from support.histogram_reader import opened_sums, rows_read
from support.pages import ROOT
from support.tree_jobs import job_for, simulated, thirds

import unskew
from unskew.trees import boosting, sums


def table(load):
    x, y = load(return_X_y=True)
    return pl.DataFrame(x).with_columns(label=y)


TABLES = {
    "classes": (table(load_breast_cancer), {}),  # 569 rows
    "amounts": (table(load_diabetes), {"task": "regression", "label": "label"}),  # 442 rows
}


def share_read(folder, name, **keys):
    frame, data = TABLES[name]
    with opened_sums() as seen:
        run = simulated(job_for(folder, thirds(frame, "label"), data={"holdout": 0.0, **data}, **keys))
    assert run.result["privacy"] == {"masked": True} and len(seen) > 30
    return {attack: len(rows) / len(frame) for attack, rows in rows_read(seen, run.folder, frame).items()}


@pytest.mark.parametrize("name", TABLES)
def test_under_one_row_in_a_hundred_is_read(tmp_path, name):
    assert sum(share_read(tmp_path, name).values()) < 0.01


def test_with_exact_gradients_and_small_nodes_every_attack_reads_rows(tmp_path, monkeypatch):
    for module, values in {
        sums: {"LEVELS": 2**12, "SAMPLED": 1},
        boosting: {"LEAST_IN_NODE": 1, "CROWD": 0},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    read = share_read(tmp_path, "amounts", rounds=30, method={"loop": {"name": "boosting", "patience": 0}})
    assert min(read.values()) > 0.01 and max(read.values()) > 0.1


@pytest.mark.slow
@pytest.mark.skipif("ADULT" not in os.environ, reason="set ADULT to the folder of adult.data and adult.test")
def test_adult_is_learnt_alike_under_any_split_and_hardly_read(tmp_path):
    folder = Path(os.environ["ADULT"])
    job = unskew.Job.from_table(tomllib.loads((ROOT / "examples" / "adult.toml").read_text()), folder)
    with opened_sums() as seen:
        result = unskew.simulate(job, tmp_path / "even", report=False)
    assert result["auc"] >= 0.924 and result["exchanges"] <= 1500
    assert (
        len(set().union(*rows_read(seen, tmp_path / "even", folder / "adult.data").values())) < 32_561 / 100
    )
    skewed = job.with_overrides(["simulation.sites=4", "simulation.split=dirichlet-unequal"])
    unskew.simulate(skewed, tmp_path / "skewed", report=False)
    assert len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("even", "skewed")}) == 1
