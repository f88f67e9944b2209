"""The apps for Flower's runtime, on nodes that get a new Site for every message."""

import json
from pathlib import Path

import pytest
import torch
from flwr.app import Context, Error, RecordDict
from safetensors.torch import load_file
from support.federation import until
from support.flower_jobs import JOB, Deployment, distance_from_simulation
from support.flower_nodes import Nodes

from unskew import InputError, Job, RunError
from unskew.client.guards.exposure import write_consent
from unskew.client.runtime import app as client_app
from unskew.kits import proof
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.protos.messages import node_id, request
from unskew.protos.payload import Payload
from unskew.server.app import app as server_app
from unskew.server.strategy import job_strategy
from unskew.server.transport.runtime_grid import RuntimeGrid
from unskew.simulation import flower as on_ray

QUICK = ("model.name=linear", "train.epochs=1")
CRASHED = 8


def nodes_of(deployment):
    return Nodes(client_app, deployment.node_configs, deployment.run_config)


def test_a_job_matches_its_simulation_through_a_crash_and_a_restart(tmp_path):
    deployment = Deployment(tmp_path, *QUICK)
    nodes, crashes = nodes_of(deployment), [Error(CRASHED, "killed")]
    first, second, third = nodes.configs

    def faults(node, message):
        if message.metadata.message_type == "train.epochs" and node == second:
            nodes.start(nodes.configs.pop(second))
        if message.metadata.message_type == "query.sum" and node == third and crashes:
            return crashes.pop()

    nodes.before = faults
    nodes.serve(server_app)
    sites = list(tmp_path.glob("site-*/*"))
    assert len(sites) == 3 and second not in nodes.configs and not crashes
    assert distance_from_simulation(deployment.job, tmp_path, tmp_path / "run", *sites) < 1e-6
    assert json.loads((tmp_path / "run" / "result.json").read_text())["rejected"] == {}
    assert "Deployment" in (tmp_path / "run" / "report.html").read_text()
    (audit,) = tmp_path.glob("site-0/*/audit.jsonl")
    sent = [kind for node, kind in nodes.handled if node == first]
    assert [json.loads(line)["kind"] for line in audit.read_text().splitlines()] == sent
    assert len(sent) == 18 + 2 * 3  # as the docs say


@pytest.mark.slow
def test_a_run_resumes_on_new_nodes_and_they_serve_the_next_run_too(tmp_path):
    deployment = Deployment(tmp_path, *QUICK)
    nodes = nodes_of(deployment)

    def power_cut(node, message):
        if nodes.handled.count((node, "train.epochs")) == 2:
            raise KeyboardInterrupt

    nodes.before = power_cut
    with pytest.raises(KeyboardInterrupt):
        nodes.serve(server_app)
    nodes = nodes_of(deployment)
    nodes.serve(server_app)
    kinds = [kind for _, kind in nodes.handled]
    assert (
        kinds[: kinds.index("train.epochs")].count("query.sum") <= 3
    )  # the masks' keys, and no second census
    assert distance_from_simulation(deployment.job, tmp_path, tmp_path / "run") < 1e-6
    nodes.run_config |= {"out": str(tmp_path / "next"), "set": "rounds=1; method.name=fedavg"}
    nodes.serve(server_app)
    results = [json.loads(file.read_text()) for file in tmp_path.glob("site-0/*/result.json")]
    assert sorted((r["method"], r["rounds"]) for r in results) == [("fedavg", 1), ("fedwcm", 3)]


@pytest.mark.slow
def test_nodes_remember_their_rosters_and_go_on_without_a_site_only_by_its_consent(tmp_path):
    deployment = Deployment(tmp_path, *QUICK, "rounds=1", "simulation.sites=4")
    nodes_of(deployment).serve(server_app)

    def without_the_last(out, **config):
        run_config = deployment.run_config | {"out": str(tmp_path / out), "set": "federation.sites=3"}
        Nodes(client_app, [own | config for own in deployment.node_configs[:3]], run_config).serve(server_app)

    with pytest.raises(RunError, match="would expose site-3"):
        without_the_last("refused")
    signed = tmp_path / "site-3.consent"
    write_consent(load_kit(tmp_path / "kits/site-3", "site"), ["site-0", "site-1", "site-2"], signed)
    without_the_last("agreed", consent=str(signed))
    assert (tmp_path / "agreed/result.json").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        ("method.name=stratify",),
        ("method.name=summed",),
        ("method.name=fedavg", "privacy.secure_aggregation=true"),
    ],
)
def test_stock_start_drives_a_job_whose_rounds_ask_several_times(tmp_path, overrides):
    deployment, seen = Deployment(tmp_path, *QUICK, *overrides), []
    grid, config = nodes_of(deployment), deployment.run_config
    with job_strategy(grid, Job.load(config["job"]), config["kit"], config["out"]) as strategy:
        assert strategy.rounds_left == 3
        with pytest.raises(InputError, match=r"strategy\.arrays"):
            strategy.start(grid, type(strategy.arrays)(), 1)
        result = strategy.start(
            grid, strategy.arrays, 4, evaluate_fn=lambda number, arrays: seen.append(number)
        )
    assert seen == [0, 1, 2, 3, 4] and list(result.train_metrics_clientapp) == [1, 2, 3]
    assert 0 < result.train_metrics_clientapp[3]["accuracy"] <= 1
    saved = load_file(tmp_path / "run" / "model.safetensors")
    torch.testing.assert_close(dict(result.arrays.to_torch_state_dict()), saved)
    assert distance_from_simulation(deployment.job, tmp_path, tmp_path / "run") < 1e-6


@pytest.mark.parametrize("method", ["stratify", "fedtan"])
def test_batch_norm_across_sites_is_refused(tmp_path, method):
    deployment = Deployment(tmp_path, f"method.name={method}", "model.name=cnn", "model.norm=batch")
    with pytest.raises(InputError, match="BatchNorm across sites"):
        nodes_of(deployment).serve(server_app)


@pytest.mark.parametrize(
    ("change", "at_server", "at_site"),
    [
        ({"data": "jane-doe.csv"}, "its data was not found", "jane-doe.csv"),
        ({"accept": "0" * 32}, "has not accepted this job", "not the accepted"),
    ],
)
def test_what_goes_wrong_at_a_site_stays_there(tmp_path, caplog, change, at_server, at_site):
    deployment = Deployment(tmp_path, *QUICK)
    nodes = Nodes(client_app, [config | change for config in deployment.node_configs], deployment.run_config)
    with pytest.raises(RunError, match=at_server):
        nodes.serve(server_app)
    assert at_site in caplog.text
    assert not any(at_site in reply.error.reason for reply in nodes.replies if reply.has_error())
    (audit,) = tmp_path.glob("site-0/*/audit.jsonl")
    assert [json.loads(line)["kind"] for line in audit.read_text().splitlines()] == [proof.WHO, "error"]


def test_a_run_config_is_checked():
    with pytest.raises(InputError, match="run config: set `kit`"):
        Nodes(client_app, [], {"job": "job.toml", "out": "run", "kit": ""}).serve(server_app)


class Door:
    """A server's view of some nodes, and its reasons for refusing any."""

    def __init__(self, folder):
        self.folder, self.nodes, self.refusals = folder, Nodes(client_app, []), []
        provision(folder / "kits", "localhost", ["a", "b"])
        kit = load_kit(folder / "kits" / "server", "server")
        self.grid = RuntimeGrid(self.nodes, kit, "0" * 32, lambda node, reason: self.refusals.append(reason))

    def start(self, kit="kits/a", **config):
        paths = {"kit": self.folder / kit, "data": "rows.npz", "out": self.folder / "out" / Path(kit).name}
        return self.nodes.start({key: str(path) for key, path in paths.items()} | config)

    def refusal(self):
        assert self.grid.names() == {}
        (reason,) = self.refusals
        return reason


@pytest.fixture
def door(tmp_path):
    return Door(tmp_path)


def test_a_node_with_another_federations_kit_is_refused(door):
    provision(door.folder / "other", "localhost", ["a"])
    door.start("other/a")
    assert "another federation" in door.refusal()


def test_a_revoked_site_is_refused_and_one_revoked_later_leaves(door):
    provision(door.folder / "kits", revoke=["a"])
    door.start("kits/a"), door.start("kits/b")
    assert list(door.grid.names().values()) == ["b"]
    assert "revoked" in door.refusals[0]
    provision(door.folder / "kits", revoke=["b"])
    until(lambda: not door.grid.names())


@pytest.mark.parametrize("fault", ["another key", "another node", "an old challenge"])
def test_a_certificate_without_its_own_fresh_signature_is_refused(door, fault):
    a, b = (load_kit(door.folder / "kits" / name, "site") for name in "ab")

    def forged(node, message):
        context = Context(1, node, door.nodes.configs[node], RecordDict(), {})
        reply = Payload.from_records(client_app(message, context).content)
        challenge = Payload.from_records(message.content).blobs["challenge"]
        reply.blobs["signature"] = {
            "another key": proof.prove(b, challenge, node),
            "another node": proof.prove(a, challenge, node + 1),
            "an old challenge": proof.prove(a, bytes(32), node),
        }[fault]
        return reply.to_records()

    door.start()
    door.nodes.before = forged
    assert "does not hold the key" in door.refusal()


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Payload(), "did not say who it is"),
        (
            Payload({"protocol": 1, "version": "99.0"}, blobs={"certificate": b"", "signature": b""}),
            "runs 99.0",
        ),
    ],
)
def test_a_node_that_runs_something_else_is_refused(door, reply, reason):
    door.start()
    door.nodes.before = lambda node, message: reply.to_records()
    assert reason in door.refusal()


def test_a_misspelt_policy_is_not_ignored(door, caplog):
    door.start(acept="0" * 32, **{"partition-id": 3})
    assert "node config is wrong" in door.refusal()
    assert "did you mean 'accept'" in caplog.text


def ping(door):
    return door.grid.send_and_receive([request(RecordDict(), node_id("a"), "query.ping")], timeout=60)[0]


def test_the_newer_of_two_nodes_speaks_for_a_site(door):
    door.start()
    door.grid.names()
    newer = door.start()
    until(lambda: door.grid.names() and (newer, proof.WHO) in door.nodes.handled)
    assert ping(door).has_content()
    assert door.nodes.handled[-1] == (newer, "query.ping")


def test_a_node_that_always_crashes_ends_in_an_error(door):
    door.start()
    door.grid.names()
    door.nodes.before = lambda node, message: Error(CRASHED, "killed")
    assert ping(door).error.code == CRASHED


def simulated(tmp_path, count, *overrides):
    configs = [{"partition-id": i, "num-partitions": count} for i in range(count)]
    run_config = {"job": str(JOB), "out": str(tmp_path / "run"), "set": ";".join([*QUICK, *overrides])}
    Nodes(on_ray.client_app, configs, run_config).serve(on_ray.server_app)


@pytest.mark.slow
def test_simulated_nodes_take_their_rows_by_partition_and_leave_a_job_that_repeats_the_run(tmp_path):
    simulated(tmp_path, 3, "privacy.guard=false")
    for name, job in {"given": Job.load(JOB, QUICK), "left": Job.load(tmp_path / "run" / "job.toml")}.items():
        assert distance_from_simulation(job, tmp_path / name, tmp_path / "run") < 1e-6


def test_the_wrong_number_of_simulated_nodes_is_named(tmp_path):
    with pytest.raises(RunError, match="set num-supernodes=3"):
        simulated(tmp_path, 2)
