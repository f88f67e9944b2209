"""Trees and the model `auto` among real processes, and on nodes that keep nothing between messages."""

import json
import signal

import pytest
from rig import Rig
from support.flower_jobs import Deployment, distance_from_simulation
from support.flower_nodes import Nodes
from support.puppets import SITES, When, die, puppet
from support.tree_jobs import patients

from unskew.client.runtime import app as client_app
from unskew.queries import Histograms, Step
from unskew.server.app import app as server_app


def prepare(rig, sites, model):
    patients(2400).write_csv(rig.folder / "train.csv")
    patients(500, seed=1).write_csv(rig.folder / "test.csv")
    data = {"source": "train.csv", "test": "test.csv"}
    rig.prepare(sites, data=data, model={"name": model}, train={}, rounds=6)


@pytest.mark.slow
def test_kills_in_a_trial_and_in_a_tree_change_nothing(tmp_path):
    with Rig(tmp_path) as rig:
        prepare(rig, 3, "auto")
        server, others = rig.serve(), [rig.join(site) for site in SITES[:2]]
        assert puppet(rig, "site-2", When(die, 3, Step.kind)).wait() == -signal.SIGKILL
        assert puppet(rig, "site-2", When(die, 3, Histograms.kind)).wait() == -signal.SIGKILL
        server.stop()
        rig.succeed(rig.serve(), rig.join("site-2"), *others)
        rig.simulate()
        assert (rig.result()["model"], rig.result()["rejected"]) == ("trees", {})
        assert rig.gap("run", "simulated") == rig.gap("run", "site-2") == 0


@pytest.mark.slow
def test_trees_go_on_without_a_site_that_dies_in_the_middle_of_one(tmp_path):
    with Rig(tmp_path) as rig:
        prepare(rig, 4, "trees")
        server, others = rig.serve("federation.quorum=3", "federation.deadline=3"), list(map(rig.join, SITES))
        assert puppet(rig, "site-3", When(die, 2, Histograms.kind, step=2)).wait() == -signal.SIGKILL
        rig.succeed(server, *others)
        assert [len(line["sites"]) for line in rig.metrics()] == [4, 0, 3, 3, 3, 3]
        assert rig.result()["auc"] > 0.85 and rig.gap("run", "site-0") == 0


@pytest.mark.slow
def test_they_grow_in_flowers_runtime(tmp_path):
    method = "method.name=auto", "method.loop={name='boosting', depth=2}"
    deployment = Deployment(tmp_path, "model.name=trees", "rounds=2", "train.lr=0.5", *method)
    Nodes(client_app, deployment.node_configs, deployment.run_config).serve(server_app)
    assert (
        distance_from_simulation(deployment.job, tmp_path, tmp_path / "run", *tmp_path.glob("site-*/*")) == 0
    )
    assert json.loads((tmp_path / "run" / "result.json").read_text())["accuracy"] > 0.5
