"""Each service's own command, run as a process from an empty folder."""

import json
import os
import shutil

import numpy as np
import pytest
from support import hub_models
from support.compose_stack import Stack, can_isolate, config, user_variable
from support.dockerfile import REPO, copy
from support.standing_stack import hand_over

from unskew.job import Job
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.simulation.write import write_split

pytestmark = pytest.mark.slow

DIGITS = (
    'passes = 3\n[data]\nsource = "digits"\n[method]\nname = "fedavg"\n[simulation]\nclasses_per_site = 4\n'
)
OWN_MODEL = """
from torch import nn
def build(shape, classes):
    return nn.Linear(shape[0], classes)
"""


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path / "docker")
    yield stack
    stack.down()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    if can_isolate():
        os.chown(tmp_path / "project", 1000, 1000)
    return tmp_path / "project"


def services(project, file="docker-compose.yml", **variables):
    return config(project, file, **variables, **user_variable())["services"]


def result(folder):
    return json.loads((folder / "result.json").read_text())


def holders(stack, file):
    """The volumes that hold this content, under any name."""
    twins = (p for p in stack.volume("").rglob("*") if p.is_file() and p.read_bytes() == file.read_bytes())
    return {twin.relative_to(stack.volume("")).parts[0] for twin in twins}


def test_up_trains_the_job_and_method_that_the_variables_name(stack, project):
    (project / "my job.toml").write_text(DIGITS)
    chosen = {
        "UNSKEW_JOB": "my job.toml",
        "UNSKEW_METHOD": "stratify",
        "UNSKEW_SET": "simulation.sites=3 seed=1",
    }
    if can_isolate():
        os.chown(project, 1001, 1001)
    codes = stack.up(services(project, **chosen))

    assert set(codes.values()) == {0}, {name: stack.log(name) for name in codes if codes[name]}
    run = project / "results" / "stratify"
    assert result(run)["method"] == "stratify"
    assert result(run)["accuracy"] > 0.8
    assert {path.stat().st_uid for path in (run, *run.rglob("*"))} == {project.stat().st_uid}
    assert {path.stat().st_mode & 0o077 for path in (run, *run.rglob("*"))} == {0}
    assert "server" in load_kit(stack.volume("server") / "kit", "server").hosts
    for name in ("site-0", "site-1", "site-2"):
        own = stack.volume(name)
        assert load_kit(own / "kit", "site").name == name
        assert holders(stack, own / "data" / f"{name}.npz") == {name}
        assert (own / "runs" / "stratify" / "model.safetensors").is_file()
    assert not list(stack.volume("server").rglob("site-*"))
    assert not list(stack.volume("site-3").iterdir())


def test_up_with_no_variables_runs_the_example(stack, project):
    copy(REPO / "examples", project / "examples")
    assert set(stack.up(services(project)).values()) == {0}
    assert result(project / "results" / "run")["accuracy"] > 0.9


def test_up_twice_with_a_table_two_sites_and_the_users_own_model(stack, project):
    rows = [
        f"{town},{x:.3f},{'yes' if x > 0 else 'no'}"
        for town in ("Köln", "Bonn")
        for x in np.linspace(-1, 1, 80)
    ]
    (project / "towns.csv").write_text("\n".join(["town,x,label", *rows]), encoding="utf-8")
    (project / "net.py").write_text(OWN_MODEL)
    (project / "job.toml").write_text(
        'data.source = "towns.csv"\nmodel.name = "net:build"\nsimulation.by = "town"\n'
    )
    for method, more in (("fedavg", "rounds=3"), ("fedprox", "rounds=3 model.weights=results/fedavg")):
        codes = stack.up(services(project, UNSKEW_JOB="job.toml", UNSKEW_METHOD=method, UNSKEW_SET=more))
        assert set(codes.values()) == {0}
        last = json.loads((project / "results" / method / "metrics.jsonl").read_text().splitlines()[-1])
        assert last["sites"] == ["Bonn", "Koln"]


def test_up_with_a_pretrained_model_in_a_folder(stack, project):
    hub_models.tiny_bert(project / "our bert")
    hub_models.notes(project / "notes.csv", 240)
    (project / "job.toml").write_text(
        'rounds = 15\nsimulation.sites = 2\ndata = {source = "notes.csv", text = "text", label = "topic"}\n'
        'model = {name = "hf:our bert", freeze = "backbone"}\n'
    )
    hand_over(project)
    assert set(stack.up(services(project, UNSKEW_JOB="job.toml")).values()) == {0}
    assert result(project / "results" / "run")["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"UNSKEW_JOB": "lost.toml"}, "inside UNSKEW_FOLDER"),
        ({"UNSKEW_SET": "simulation.sites=11"}, "2 to 10"),
    ],
)
def test_a_job_that_cannot_run_stops_before_the_server_starts(stack, project, variables, remedy):
    (project / "job.toml").write_text(DIGITS)
    with pytest.raises(AssertionError, match=remedy):
        stack.up(services(project, **{"UNSKEW_JOB": "job.toml"} | variables))
    assert stack.processes["prepare"].returncode == 2
    assert "server" not in stack.processes


def test_other_data_is_refused_until_the_results_are_deleted(stack, project):
    (project / "job.toml").write_text(DIGITS.replace("passes = 3", "rounds = 1"))
    first, second = (
        services(
            project, UNSKEW_JOB="job.toml", UNSKEW_SET=f"simulation.sites=2 simulation.classes_per_site={n}"
        )
        for n in (5, 6)
    )
    stack.up(first)
    with pytest.raises(AssertionError, match="UNSKEW_RUN"):
        stack.up(second)
    shutil.rmtree(project / "results")
    assert set(stack.up(second).values()) == {0}
    assert result(project / "results" / "run")["rounds"] == 1


def test_a_server_machine_and_three_site_machines(stack, project):
    (project / "job.toml").write_text(DIGITS + "sites = 3\n")
    files = write_split(Job.load(project / "job.toml"), project / "job")
    provision(project / "kits", "localhost", list(files))
    (project / "results").mkdir()
    machines = services(project, "docker-compose.server.yml")
    for name, file in files.items():
        copy(project / "kits" / name, project / name / "kit")
        copy(file, project / name / "data" / "our data.npz")
        (project / name / "results").mkdir()
        own = {"UNSKEW_SERVER": "localhost:8443", "UNSKEW_DATA": "our data.npz"}
        machines[name] = services(project / name, "docker-compose.site.yml", **own)["site"]
    hand_over(project)

    assert set(stack.up(machines).values()) == {0}
    assert result(project / "results")["method"] == "fedavg"
    assert all((project / name / "results" / "model.safetensors").is_file() for name in files)
