"""The audit of an analysis: each attack fails under the guard, and succeeds without."""

import json

import numpy as np
import pytest
from support.studies import patients, split
from typer.testing import CliRunner

from unskew import Job
from unskew.analyses.describe import counts
from unskew.audit.attacks.isolation import AddedRow, TwoCohorts
from unskew.audit.attacks.small_cells import FitMatrix, Margins
from unskew.audit.follow_ups import FollowUps, Victims
from unskew.cli import build_app
from unskew.simulation.deal import deal

ATTACKS = {"two_cohorts", "derived_column", "added_row", "margins", "fit_matrix"}


def job_in(folder, **analysis):
    frame = patients(900, sites=[1 / 3] * 3)
    frame.loc[[*frame.index[frame.sex == "F"][:30], frame.index[frame.sex == "M"][0]], "stage"] = (
        "quillfeather"
    )
    for name, rows in split(frame).items():
        rows.to_csv(folder / f"{name}.csv", index=False)
    data = {"source": [f"{number}.csv" for number in range(3)], "use": ["age", "stage"]}
    job = Job.from_table({"data": data, "analysis": {"name": "describe", "by": "sex", **analysis}}, folder)
    return job, Victims.of(deal(job))


@pytest.mark.slow
def test_each_attack_fails_under_the_guard_and_succeeds_without(tmp_path):
    (tmp_path / "job.toml").write_text(job_in(tmp_path)[0].to_toml())
    words = ["audit", tmp_path / "job.toml", "--out", tmp_path / "out", "--effort", 0.3]
    done = CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False)
    found, page = (
        json.loads((tmp_path / "out/audit.json").read_text()),
        (tmp_path / "out/report.html").read_text(),
    )

    assert done.exit_code == 0 and found["verdict"] == "none" and found["attacks"].keys() == ATTACKS
    for name, own in found["attacks"].items():
        assert own["rebuilt"] == 0 and own["unguarded"]["rebuilt"] == own["unguarded"]["rows"] > 0, name
    assert found["attacks"]["margins"]["rows"] == 2  # one is in the job's own table
    assert "Without the guard" in page and "quillfeather" not in page + json.dumps(found)


@pytest.mark.slow
def test_a_job_that_allows_overlap_is_found_out(tmp_path):
    job, victims = job_in(tmp_path, overlap=True)
    assert TwoCohorts()(job, victims, 1).leaks and AddedRow()(job, victims, 1).leaks


@pytest.mark.slow
def test_margins_give_back_a_cell_that_is_withheld_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "withheld", lambda few, many, small: few)
    assert Margins()(*job_in(tmp_path), 1).rebuilt == 2


def test_a_fit_with_a_lone_person_runs_and_its_sums_do_not_show_them(tmp_path):
    job, victims = job_in(tmp_path)
    for guard, is_shown in (("true", False), ("false", True)):
        sites = FollowUps(job.with_overrides([f"privacy.guard={guard}"]), victims)
        row, guess = FitMatrix().attempt(sites, np.random.default_rng(0))
        assert (abs(guess - victims.secrets[row]) < 1e-3 * victims.secrets.std()) == is_shown
