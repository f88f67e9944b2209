import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from support import wheels
from support.borrowed_venv import borrow_dependencies, environment, site_packages
from support.compose_stack import can_isolate
from support.wheels import MAIN_JOB, PACKAGES

WHERE = f"""
import importlib.util, unskew
print(unskew.__file__, *(name for name in {PACKAGES} if importlib.util.find_spec(name)))
"""


def run(*command, cwd):
    return wheels.run(*command, cwd=cwd, env=environment())


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return wheels.copy_checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """Built from the source distribution, so that one wheel checks both."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, cwd=checkout)
    return next(dist.glob("*.whl"))


@pytest.fixture
def git_url(checkout):
    git = shutil.which("git") or pytest.skip("needs git")
    run(git, "init", cwd=checkout)
    run(git, "add", ".", cwd=checkout)
    run(git, "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "all", cwd=checkout)
    return f"git+{checkout.as_uri()}"


def test_the_wheel_holds_every_source_file_inside_one_package(checkout, wheel):
    roots = {Path("unskew"): checkout / "src" / "unskew"} | {
        Path("unskew", p): checkout / p for p in PACKAGES
    }
    sources = {
        (inside / file.relative_to(root)).as_posix()
        for inside, root in roots.items()
        for file in root.rglob("*")
        if file.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert sorted(name for name in archive.namelist() if ".dist-info/" not in name) == sorted(sources)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_it_simulates_when_installed_outside_the_checkout(origin, request, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    borrow_dependencies(venv, tmp_path / "shelf")
    run(venv / "bin" / "python", "-m", "pip", "install", request.getfixturevalue(origin), cwd=tmp_path)

    found = run(venv / "bin" / "python", "-c", WHERE, cwd=tmp_path)
    assert found.strip() == str(site_packages(venv) / "unskew" / "__init__.py")

    check_main_job(venv, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_it_installs_from_a_folder_of_wheels_and_simulates_with_no_network(tmp_path_factory, tmp_path):
    venv, folder = tmp_path / "venv", wheels.wheels(tmp_path_factory)
    offline = ["unshare", "--net"] if can_isolate() else []
    try:
        run(*offline, sys.executable, "-m", "venv", venv, cwd=tmp_path)
        options = ["--no-compile", "--no-index", "--find-links", folder]
        run(*offline, venv / "bin" / "pip", "install", *options, "unskew", cwd=tmp_path)
        check_main_job(venv, tmp_path, offline)
    finally:
        shutil.rmtree(venv)


def check_main_job(venv, folder, prefix=()):
    run(*prefix, venv / "bin" / "unskew", "simulate", MAIN_JOB, "--out", "run", cwd=folder)
    assert json.loads((folder / "run" / "result.json").read_text())["accuracy"] > 0.9
    assert (folder / "run" / "report.html").is_file()
