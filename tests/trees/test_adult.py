"""Trees on a real table."""

import os
import tomllib
from pathlib import Path

import pytest
from support.pages import ROOT

import unskew


@pytest.mark.slow
@pytest.mark.skipif("ADULT" not in os.environ, reason="set ADULT to the folder of adult.data and adult.test")
def test_adult_is_learnt_under_any_split_and_the_guard_costs_little(tmp_path):
    folder = Path(os.environ["ADULT"])
    job = unskew.Job.from_table(tomllib.loads((ROOT / "examples" / "adult.toml").read_text()), folder)
    skewed = ["simulation.sites=4", "simulation.split=dirichlet-unequal"]
    exact, *guarded = (
        unskew.simulate(job.with_overrides(keys), tmp_path / str(at), report=False)["auc"]
        for at, keys in enumerate([["privacy.guard=false"], [], skewed])
    )
    assert exact >= 0.924 and min(guarded) >= exact - 0.003
