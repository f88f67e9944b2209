"""The Dockerfile's steps, run in a clean folder for each stage in place of a container."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.borrowed_venv import borrow_dependencies, environment, site_packages
from support.dockerfile import copy, copy_build_context, image_defaults, stages, steps_of


@pytest.mark.parametrize(("variant", "cpu_index"), [("cpu", True), ("cuda", False)])
def test_the_variant_chooses_the_build_of_torch(variant, cpu_index):
    first = next(rest for word, rest in steps_of("dependencies", variant) if "pip install" in rest)
    assert "torch torchvision" in first
    assert first.endswith("/whl/cpu") == cpu_index


def build(stage, root, context, built):
    """Each stage is built at `root`, since a virtual environment holds its own path, then moved aside."""

    def inside(text):
        return re.sub(r"(?<![\w/])/(opt|build|wheels|node)\b", lambda match: f"{root}{match[0]}", text)

    parent, steps = stages()[stage]
    if parent in built:
        copy(built[parent], root)
    root.mkdir(exist_ok=True)
    folder, path = root, inside(image_defaults()["environment"]["PATH"])
    env = environment() | {"PATH": path.replace("$PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")}
    for word, rest in steps:
        if word == "WORKDIR":
            folder = Path(inside(rest))
            folder.mkdir(exist_ok=True)
        elif word == "COPY":
            *flags, source, target = shlex.split(rest)
            origin = built[flags[0].removeprefix("--from=")] if flags else context
            source = origin / source.lstrip("/")
            copy(
                source, folder / inside(target) / (source.name if target == "./" and source.is_file() else "")
            )
        elif word == "RUN" and not rest.startswith("useradd"):  # that one would change this machine
            done = subprocess.run(
                inside(rest), shell=True, cwd=folder, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{rest}\n{done.stdout}{done.stderr}"
            if "-m venv" in rest:
                borrow_dependencies(root / "opt" / "venv", root.with_name("shelf"))
    return root.rename(root.with_name(stage))


@pytest.mark.slow
def test_the_install_steps_give_a_working_command(tmp_path):
    root, built = tmp_path / "image", {}
    copy_build_context(tmp_path / "context")
    for stage in stages():
        built[stage] = build(stage, root, tmp_path / "context", built)
    built["runtime"].rename(root)

    venv = root / "opt" / "venv"
    assert (site_packages(venv) / "unskew" / "server" / "health.py").is_file()
    assert "flwr" in (built["dependencies"] / "build" / "requirements.txt").read_text()
    (tmp_path / "job.toml").write_text('[data]\nsource = "digits"\n[simulation]\nsites = 3\n')
    for party in ("prepare", "server", "site-0", "site-1", "site-2"):
        (tmp_path / "volumes" / party).mkdir(parents=True)
    for command in (
        [venv / "bin" / "python", root / "opt" / "prepare.py", "job.toml", "volumes", "run", ""],
        [venv / "bin" / "unskew", "explain", "volumes/server/job/job.toml"],
    ):
        subprocess.run(command, cwd=tmp_path, env=environment(), check=True)
