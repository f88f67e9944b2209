"""Trees on a real table."""

import os
import tomllib
from pathlib import Path

import pytest
from support.pages import ROOT

import unskew


@pytest.mark.slow
@pytest.mark.skipif("ADULT" not in os.environ, reason="set ADULT to the folder of adult.data and adult.test")
def test_adult_is_learnt_alike_under_any_split(tmp_path):
    folder = Path(os.environ["ADULT"])
    job = unskew.Job.from_table(tomllib.loads((ROOT / "examples" / "adult.toml").read_text()), folder)
    result = unskew.simulate(job, tmp_path / "even", report=False)
    assert result["auc"] >= 0.924 and result["exchanges"] <= 1500
    skewed = job.with_overrides(["simulation.sites=4", "simulation.split=dirichlet-unequal"])
    unskew.simulate(skewed, tmp_path / "skewed", report=False)
    assert len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("even", "skewed")}) == 1
