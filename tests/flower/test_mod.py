"""Nodes with kits of their own: what leaves them, what they refuse, and what they keep."""

import json
import pickle
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from flwr.app import ConfigRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file
from support.flower_apps import SmallApp, blobs, first_weights, gap
from support.flower_nodes import Nodes
from torch.utils.data import DataLoader, TensorDataset

from unskew import InputError, RunError
from unskew.flower import MethodStrategy
from unskew.kits.provision import provision
from unskew.protos.messages import request
from unskew.strategies import to_record, to_state_dict

slow = pytest.mark.slow


class Federation:
    def __init__(self, folder):
        self.folder, self.kit = folder, folder / "kits" / "server"
        self.app = SmallApp(loader=lambda partition: DataLoader(TensorDataset(*blobs(partition, 200)), 50))
        provision(folder / "kits", "localhost", [f"site-{number}" for number in range(3)])

    def nodes(self, **config):
        paths = ({"kit": f"kits/site-{number}", "out": f"site-{number}"} for number in range(3))
        configs = [{key: str(self.folder / path) for key, path in own.items()} for own in paths]
        return Nodes(self.app.app, [own | {"partition-id": n} | config for n, own in enumerate(configs)])


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path)


def test_with_a_kit_the_run_is_guarded_and_all_that_leaves_is_on_record(federation, tmp_path):
    nodes, strategy = federation.nodes(), MethodStrategy("fedprox", kit=federation.kit, out=tmp_path / "run")
    result = federation.app.result(strategy, 1, nodes)
    assert json.loads((tmp_path / "run/result.json").read_text())["privacy"]["guarded"]
    assert not result.train_metrics_clientapp and b"secret" not in pickle.dumps(nodes.replies)
    assert not any(reply.content.array_records for reply in nodes.replies)  # only masked words
    (folder,) = (tmp_path / "site-0").iterdir()
    sent = [node for node, _ in nodes.handled if node == min(nodes.configs)]
    assert len((folder / "audit.jsonl").read_text().splitlines()) == len(sent)
    assert gap(load_file(folder / "model.safetensors"), to_state_dict(result.arrays)) == 0
    assert list((tmp_path.parent / "state").rglob("site-0/rosters.json"))


@pytest.mark.parametrize("has_kit", [True, False])
def test_a_real_node_gives_its_own_weights_to_nobody_unasked(federation, has_kit):
    app = federation.app
    nodes = federation.nodes() if has_kit else Nodes(app.app, [{"partition-id": n} for n in range(3)])
    plain = RecordDict({"arrays": to_record(first_weights(app.net)), "config": ConfigRecord()})
    (reply,) = nodes.send_and_receive([request(plain, min(nodes.configs), "train")])
    assert "only under the guard" in reply.error.reason
    with pytest.raises(RunError, match="kit="):  # nor takes a kit of the server's making
        app.weights(MethodStrategy("fedprox", guard=True), 1, nodes)


@slow
def test_a_job_without_the_guard_needs_the_nodes_consent(federation):
    strategy = MethodStrategy("fedprox", kit=federation.kit, guard=False, fraction_evaluate=0)
    with pytest.raises(RunError, match="takes only guarded jobs"):
        federation.app.weights(strategy, 1, federation.nodes())
    for each in strategy, FedAvg(fraction_evaluate=0):
        result = federation.app.result(each, 1, federation.nodes(unguarded=True))
        assert result.train_metrics_clientapp[1]["secret"] == pytest.approx(0.123)


@slow
def test_held_back_rows_are_scored_in_one_sum(federation):
    result = federation.app.result(
        MethodStrategy("summed", kit=federation.kit, holdout=0.3), 10, federation.nodes()
    )
    assert result.evaluate_metrics_clientapp[10]["accuracy"] > 0.85


@slow
@pytest.mark.parametrize("has_kit", [True, False])
def test_a_run_resumes_to_the_same_weights(federation, tmp_path, monkeypatch, has_kit):
    monkeypatch.setattr("unskew.server.run.folder.RunFolder.save_is_due", True)

    def run(out, **more):
        keys = {"kit": federation.kit if has_kit else None, "guard": False, "fraction_evaluate": 0}
        nodes = federation.nodes(unguarded=True) if has_kit else None
        return federation.app.result(MethodStrategy("scaffold", out=tmp_path / out, **keys), 4, nodes, **more)

    def power_cut(number, arrays):
        if number == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("cut", evaluate_fn=power_cut)
    resumed = run("cut")
    assert list(resumed.train_metrics_clientapp) == [3, 4]
    assert gap(to_state_dict(resumed.arrays), to_state_dict(run("whole").arrays)) == 0
    with pytest.raises(InputError, match="finished"):
        run("cut")


@slow
def test_an_unguarded_node_still_keeps_its_own_rules_and_its_exceptions(federation, tmp_path, monkeypatch):
    app = federation.app
    with pytest.raises(RunError, match="a kit or rules of its own"):
        app.weights(MethodStrategy("fedprox"), 1, federation.nodes(unguarded=True))
    shutil.copy(Path(__file__).parents[1] / "support" / "own_parts.py", tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    strategy = MethodStrategy("fedavg", corrections="mine:Pull", fraction_evaluate=0)
    configs = [{"partition-id": n, "unguarded": True} for n in range(3)]
    states = defaultdict(RecordDict)

    def with_state(message, context):
        context.state = states[context.node_id]
        return app.app(message, context)

    with pytest.raises(RunError, match="does not allow the method's code"):
        app.weights(strategy, 1, Nodes(with_state, configs))
    app.weights(strategy, 1, Nodes(with_state, [own | {"allow": "mine:Pull"} for own in configs]))
    del sys.modules["mine"]
    app.loop = lambda *_: {}["Jane Doe"]
    with pytest.raises(RunError, match=r"KeyError \(the site's log has"):
        app.weights(strategy, 1, Nodes(with_state, configs))


@slow
def test_a_run_with_a_quorum_resumes_without_a_node(federation, tmp_path, monkeypatch):
    monkeypatch.setattr("unskew.server.run.exchange.RETURN_SECONDS", 0.1)
    keys = {
        "kit": federation.kit,
        "out": tmp_path / "run",
        "quorum": 2,
        "guard": False,
        "fraction_evaluate": 0,
    }
    strategy, nodes = MethodStrategy("fedprox", **keys), federation.nodes(unguarded=True)
    with pytest.raises(ZeroDivisionError):
        federation.app.result(strategy, 2, nodes, evaluate_fn=lambda number, arrays: 1 / 0)
    nodes.configs.popitem()
    assert list(federation.app.result(strategy, 2, nodes).train_metrics_clientapp) == [1, 2]


def test_a_node_without_the_mod_is_named(federation):
    nodes = federation.nodes()
    nodes.before = lambda node, message: RecordDict() if node == 101 else None
    with pytest.raises(InputError, match="node 101 lacks unskew's mod"):
        federation.app.weights(MethodStrategy("wola", kit=federation.kit), 1, nodes)
