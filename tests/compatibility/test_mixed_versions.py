"""Real processes of 0.1.0 beside this version's, over gRPC and on Flower's runtime."""

import json
import logging
import pickle
from functools import partial

import numpy as np
import pytest
from support.flower_nodes import Nodes
from support.releases import SITES, Deployment, read_json, until, weights

from unskew import __version__
from unskew.client.runtime import app as client_app
from unskew.job.release import NEWEST
from unskew.server.app import app as server_app

UPGRADE = f"this run needs {__version__} for"


@pytest.fixture
def deployment(work, release):
    return Deployment(work, release)


def kinds_sent(site_folder):
    audit = site_folder / "audit.jsonl"
    return {json.loads(line)["kind"] for line in audit.read_text().splitlines()} if audit.exists() else set()


def rules_in(*folders):
    return {read_json(folder / "model.json").get("rules", 1) for folder in folders}


def test_an_old_site_takes_part_in_a_masked_run_and_all_read_by_its_rules(current, release, deployment, work):
    job = ("table.toml", "privacy.secure_aggregation=true")
    deployment.run(current, [release, current, current], *job)
    deployment.run(release, [release] * 3, *job, out="expected")
    folders = [work / "run", *(work / f"run-{site}" for site in SITES)]
    assert all(weights(folder) == weights(work / "expected") for folder in folders)
    assert read_json(work / "run" / "run.json")["edition"] == {"auto": NEWEST.auto, "reading": 1}
    assert rules_in(*folders) == {1}


def test_a_run_that_the_release_began_goes_on_with_old_and_upgraded_sites(current, release, deployment, work):
    job = ("table.toml", "method.name=auto", "rounds=120", "data.test=east.csv")
    server = deployment.serve(release, *job)
    server.says("Listening")
    sites = [deployment.join(release, site) for site in SITES]
    until(lambda: (metrics := work / "run" / "metrics.jsonl").exists() and metrics.stat().st_size)
    assert [sites[0].stop(), server.stop()] == [130, 130]
    server = deployment.serve(current, *job)
    for process in (deployment.join(current, SITES[0]), *sites[1:]):
        process.succeed()
    assert "Resuming after round" in server.succeed() and "keeps to unskew 0.1" in server.log
    deployment.run(release, [release] * 3, *job, out="expected")
    assert weights(work / "run") == weights(work / "run-east") == weights(work / "expected")
    assert rules_in(work / "run", work / "run-east") == {1}


def test_an_old_site_is_turned_away_from_auto_before_it_sends_anything(current, release, deployment, work):
    server = deployment.serve(current, "table.toml", "method.name=auto")
    server.says("Listening")
    for process in (deployment.check(release, "east"), deployment.join(release, "east")):
        assert process.wait() == 2
        assert f"{UPGRADE} the method auto; upgrade the site" in " ".join(process.log.split())
    assert f"Refused east: the site runs unskew 0.1, and {UPGRADE}" in server.log
    assert not kinds_sent(work / "run-east") and "east joined" not in server.log
    assert read_json(work / "run" / "run.json")["edition"] == vars(NEWEST)


def test_an_old_latecomer_is_turned_away_from_tables_read_by_new_rules(current, release, deployment, work):
    job = ("table.toml", "rounds=100000", "federation.sites=2", "data.test=east.csv")
    server = deployment.serve(current, *job)
    server.says("Listening")
    for site in SITES[1:]:
        deployment.join(current, site, "run", "--min-sites=2")
    for resumed in (False, True):
        server = deployment.serve(current, *job) if resumed else server
        server.says("Training linear")
        late = deployment.join(release, "east")
        assert late.wait() == 2 and f"{UPGRADE} its rules for reading files" in late.log
        assert not kinds_sent(work / "run-east") and server.stop() == 130


def test_an_old_latecomer_takes_part_in_a_run_on_arrays(current, release, work):
    for seed, site in enumerate(SITES):
        np.savez(work / f"{site}.npz", x=np.random.default_rng(seed).random((20, 4, 4)), y=np.arange(20) % 2)
    deployment, keys = Deployment(work, release, ".npz"), ["federation.sites=2", "data.test=east.npz"]
    server = deployment.serve(current, "images.toml", "rounds=100000", *keys)
    server.says("Listening")
    for site in SITES[1:]:
        deployment.join(current, site, "run", "--min-sites=2")
    server.says("Training linear")
    deployment.join(release, "east")
    server.says("east will take part from the next round")


def test_a_new_site_says_that_an_old_server_must_upgrade(current, release, deployment):
    deployment.serve(release, "table.toml").says("Listening")
    for process in (deployment.check(current, "east"), deployment.join(current, "east")):
        assert process.wait() == 2 and "upgrade the server" in " ".join(process.log.split())


class MixedNodes(Nodes):
    """The first site runs 0.1.0, in a process for each message as on a SuperNode."""

    def __init__(self, release, work, settings):
        own = [{"kit": f"kits/{site}", "data": f"{site}.csv", "out": f"run-{site}"} for site in SITES]
        run = {"job": "table.toml", "kit": "kits/server", "out": "run", "set": settings}
        super().__init__(partial(self._app, release, work / "message"), own, run)
        self.old, self.old_log = next(iter(self.configs)), ""

    def _app(self, release, file, message, context):
        if context.node_id != self.old:
            return client_app(message, context)
        message.metadata.message_type = str(message.metadata.message_type)  # not this version's enum
        file.write_bytes(pickle.dumps((message, context)))
        self.old_log += release.run(file.parent, "node.py", file)
        return pickle.loads(file.read_bytes())


def test_an_old_node_takes_part_and_can_upgrade_across_a_restart(release, deployment, work, monkeypatch):
    monkeypatch.chdir(work)
    nodes = MixedNodes(release, work, "rounds=2;data.test=east.csv")

    def power_cut(node, message):
        if (nodes.old, "train.epochs") in nodes.handled:
            raise KeyboardInterrupt

    nodes.before = power_cut
    with pytest.raises(KeyboardInterrupt):
        nodes.serve(server_app)
    Nodes(client_app, nodes.configs.values(), nodes.run_config).serve(server_app)
    sites = list(work.glob("run-*/*"))
    assert len(sites) == 3 and all(weights(site) == weights(work / "run") for site in sites)
    assert rules_in(work / "run", *sites) == {1}


def test_an_old_node_is_told_to_upgrade_and_can_then_join(release, deployment, work, monkeypatch, caplog):
    monkeypatch.chdir(work)
    nodes = MixedNodes(release, work, "method.name=auto;data.test=east.csv")
    pushing = nodes.push_messages

    def upgrade_once_told(messages):
        ids = pushing(messages)
        if (messages[0].metadata.dst_node_id, messages[0].metadata.message_type) == (
            nodes.old,
            "query.hello",
        ):
            assert nodes.pull_messages(ids)[0].has_error()
            assert kinds_sent(*work.glob("run-east/*")) == {"query.who", "error"}
            nodes.start(nodes.configs.pop(nodes.old))
        return ids

    nodes.push_messages = upgrade_once_told
    logger = logging.getLogger("unskew")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    nodes.serve(server_app)
    told = f"the site runs unskew 0.1, and {UPGRADE} the method auto; upgrade the site"
    assert told in nodes.old_log and f"east: {told}" in caplog.text
    assert rules_in(work / "run", *work.glob("run-*/*")) == {NEWEST.reading}
