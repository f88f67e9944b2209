"""The oldest release of each dependency that pyproject.toml admits, all installed together."""

import json
import os
import shutil
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from support.dockerfile import REPO
from support.pages import ROOT, shell_blocks
from support.pages import run as run_page
from support.wheels import MAIN_JOB, copy_checkout, run

PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]


def lowest(text):
    requirement = Requirement(text)
    (bound,) = (each.version for each in requirement.specifier if each.operator in (">=", "~="))
    return f"{requirement.name}=={bound}"


def test_every_dependency_declares_a_lower_bound_and_protobuf_s_admits_the_generated_code():
    pins = dict(lowest(text).split("==") for text in PROJECT["dependencies"])
    generated = list((REPO / "protos").glob("*_pb2.py"))
    assert generated
    for file in generated:
        assert f"Protobuf Python Version: {pins['protobuf']}\n" in file.read_text(), "raise protobuf's bound"


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """The environment's bin/. It takes 5 GB, since the oldest torch on PyPI is a CUDA build."""
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the oldest releases have wheels only for the oldest Python")
    folder = tmp_path_factory.mktemp("oldest")
    uv = [sys.executable, "-m", "uv", "--cache-dir", os.environ.get("UV_CACHE_DIR", folder / "cache")]
    try:
        run(*uv, "venv", "--python", sys.executable, folder / "venv")
        pins, checkout = map(lowest, PROJECT["dependencies"]), copy_checkout(folder / "checkout")
        run(*uv, "pip", "install", "--python", folder / "venv" / "bin" / "python", *pins, checkout)
        yield folder / "venv" / "bin"
    finally:
        shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_main_job_runs_on_the_lower_bounds(oldest, tmp_path):
    assert "--grant" in run(oldest / "unskew", "enrol", "--help")
    for name, settings, least in [("main", [], 0.9), ("private", ["--set=privacy.epsilon=8"], 0.5)]:
        run(oldest / "unskew", "simulate", MAIN_JOB, *settings, "--out", name, cwd=tmp_path)
        assert json.loads((tmp_path / name / "result.json").read_text())["accuracy"] > least
        assert (tmp_path / name / "report.html").is_file()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_so_do_a_real_federation_on_tables_a_workbook_and_the_export(oldest, tmp_path):
    import polars as pl

    run_page(shell_blocks(ROOT / "docs" / "first-run.md"), tmp_path, 1800, programs=oldest)
    assert json.loads((tmp_path / "runs/server/result.json").read_text())["accuracy"] > 0.95
    assert (tmp_path / "model.onnx").is_file()
    pl.read_csv(tmp_path / "new-patients.csv").write_excel(tmp_path / "new.xlsx")
    from_csv, from_workbook = (
        run(oldest / "unskew", "predict", "runs/server", file, cwd=tmp_path)
        for file in ("new-patients.csv", "new.xlsx")
    )
    assert "malignant" in from_csv and from_workbook == from_csv
