import json

import pytest
from typer.testing import CliRunner

from unskew import Job, simulate
from unskew.cli import build_app
from unskew.errors import InputError
from unskew.simulation.dry_run import dry_run, dry_run_for_sites, thinning

DIGITS = {"data": {"source": "digits"}, "model": {"name": "linear"}}
ONE_CLASS = {"simulation": {"sites": 5, "classes_per_site": 2}}
MLP = {"model": {"name": "mlp"}}
WIDE = """from torch import nn
def build(shape, n):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 600, bias=False), nn.BatchNorm1d(600), nn.Linear(600, n))
"""
CASES = {
    "the default": DIGITS | ONE_CLASS | MLP,
    "some sites a round": DIGITS
    | MLP
    | {"rounds": 40, "simulation": {"sites": 16, "alpha": 0.3}, "train": {"sites_per_round": 6}},
    "local epochs": DIGITS | ONE_CLASS | {"method": {"name": "scaffold"}},
    "masked epochs and a refit": DIGITS
    | ONE_CLASS
    | {"passes": 6, "method": {"name": "fedavg", "refit": True}, "privacy": {"secure_aggregation": True}},
    "small steps": DIGITS | ONE_CLASS | {"passes": 4, "method": {"name": "minibatch"}},
    "a robust rule": DIGITS | {"rounds": 30, "simulation": {"sites": 7}, "method": {"tolerate": 1}},
    "shared BatchNorm": DIGITS | ONE_CLASS | {"rounds": 4, "model": {"name": "cnn", "norm": "batch"}},
}


def assert_near(estimate, result):
    assert estimate["rounds"] == pytest.approx(result["rounds"], rel=0.1)
    assert estimate["exchanges"] == pytest.approx(result["exchanges"], rel=0.1)
    assert estimate["bytes"] == pytest.approx(result["bytes_up"] + result["bytes_down"], rel=0.1)
    assert estimate["privacy"] == result["privacy"]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_the_estimate_is_within_a_tenth_of_the_run(case, tmp_path):
    job = Job.from_table(CASES[case], tmp_path)
    assert_near(dry_run(job), simulate(job, tmp_path / "run", report=False))


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"name": "wide:build"}},
        *(
            pytest.param(MLP | {"method": {"name": name}, "passes": 2}, marks=pytest.mark.slow)
            for name in (
                "auto",
                "scaffold",
                "fedcda",
                "stratify",
                "wola",
                "strata",
                "fedgrab",
                "alone",
            )
        ),
    ],
)
def test_a_model_that_is_rehearsed_without_its_weights_costs_what_it_does_with_them(
    keys, tmp_path, monkeypatch
):
    (tmp_path / "wide.py").write_text(WIDE)
    job = Job.from_table(DIGITS | {"simulation": {"sites": 3, "split": "iid"}} | keys, tmp_path)
    whole = dry_run(job)
    monkeypatch.setattr(thinning, "LARGE", 0)
    thinned = dry_run(job)
    for key in "bytes_up", "bytes_down", "memory_server", "memory_site":
        assert thinned[key] == pytest.approx(whole[key], rel=0.02)
    assert (thinned["exchanges"], thinned["recipe"]) == (whole["exchanges"], whole["recipe"])


def test_a_sample_and_a_number_of_rows_stand_in_for_real_sites(tmp_path):
    table = {"rounds": 20, "federation": {"sites": 4}, "simulation": {"sites": 4}} | DIGITS
    job = Job.from_table(table, tmp_path)
    assert_near(
        dry_run_for_sites(job, None, None, "digits", "cpu"), simulate(job, tmp_path / "run", report=False)
    )
    large = dry_run_for_sites(job, None, 30_000, "digits", "cpu")
    assert (large["rows"], large["sites"]) == (30_000, 4)
    with pytest.raises(InputError, match=r"federation\.sites"):
        dry_run_for_sites(Job.from_table(DIGITS, tmp_path), None, None, None, "cpu")


def test_the_command_prints_json_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text('[data]\nsource = "digits"\n[simulation]\nsites = 3\n')
    printed = json.loads(CliRunner().invoke(build_app(), ["simulate", "job.toml", "--dry-run"]).stdout)
    assert printed["recipe"]["method"]["optimizer"]["name"] == "muon"
    sending = 8 * printed["bytes"] / 3 / 1e8
    assert printed["link_seconds"] == pytest.approx(0.04 * printed["exchanges"] + sending, abs=0.1)
    assert printed["memory"] > 4 * 55_000
    assert [path.name for path in tmp_path.iterdir()] == ["job.toml"]
