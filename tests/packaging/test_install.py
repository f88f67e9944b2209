import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.borrowed_venv import borrow_dependencies, environment, site_packages
from support.dockerfile import REPO, copy

PACKAGES = ("server", "client", "strategies", "protos")
JOB = 'passes = 5\n[data]\nsource = "digits"\n[method]\nname = "stratify"\n[simulation]\nsites = 3\n'
WHERE = f"""
import importlib.util, unskew
print(unskew.__file__, *(name for name in {PACKAGES} if importlib.util.find_spec(name)))
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "src", *PACKAGES):
        copy(REPO / name, folder / name)
    return folder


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

    (tmp_path / "job.toml").write_text(JOB)
    run(venv / "bin" / "unskew", "simulate", "job.toml", "--out", "run", cwd=tmp_path)
    assert json.loads((tmp_path / "run" / "result.json").read_text())["accuracy"] > 0.8
