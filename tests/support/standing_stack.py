"""A standing federation whose parties are a Stack's services: enrolled sites, and jobs that they approve."""

import os

from support.compose_stack import can_isolate
from support.dockerfile import copy
from support.federation import until
from support.wheels import MAIN_JOB

from unskew.client.operator.remote import Remote
from unskew.client.operator.submission import training
from unskew.job import Job
from unskew.kits import enrol
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.simulation.write import write_split

PRIVATE = ["privacy.epsilon=3", "rounds=3", "model.name=linear"]


def enrol_three_sites(project, kit="kit"):
    """Gives each a folder with its kit and data/our data.npz, and returns the folders."""
    job = Job.load(MAIN_JOB, ["simulation.sites=3", "simulation.classes_per_site=4"])
    files = write_split(job, project / "job")
    requests = [enrol.request(name, project / name / kit).source for name in files]
    provision(project / "kits", "localhost", operators=["ann"], sign=requests)
    for name, file in files.items():
        enrol.install(name, project / "kits" / f"{name}.grant", project / name / kit)
        copy(file, project / name / "data" / "our data.npz")
    return {name: project / name for name in files}


def hand_over(project):
    """The operator's own files, as they are when the operator is user 1000."""
    for path in project.rglob("*") if can_isolate() else ():
        os.chown(path, 1000, 1000)


def run_job(stack, project, sites, out, settings=()):
    """Submit a job, approve it within each site's service, and return its id once it is done."""
    remote = Remote(load_kit(project / "kits" / "ann", "operator"), f"localhost:{stack.port}", "")
    id_ = remote.submit(*training(Job.load(project / "job" / "job.toml", settings), (), 1, ()))

    def status():
        for name, process in stack.processes.items():
            assert process.poll() is None and "Not starting it again" not in stack.log(name), stack.log(name)
        return remote.status(id_)["jobs"][0]

    for name, service in sites.items():
        until(lambda name=name: "approv" in status()["waits_for"].get(name, ""), 600, pause=1)
        assert stack.execute(service, "unskew", "approve", id_, "--out", out).returncode == 0
    until(lambda: status()["ended"], 600, pause=1)
    assert status()["state"] == "done", status()["reason"]
    return id_
