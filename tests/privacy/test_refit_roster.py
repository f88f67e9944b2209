"""A refit's sums hold class counts. Taken from the census's, they must not leave one site's."""

import json
import time

import pytest
from flwr.app import Error
from support.flower_jobs import Deployment
from support.flower_nodes import Nodes

from unskew.client.runtime import app as client_app
from unskew.errors import RunError
from unskew.protos.messages import APP_RAISED
from unskew.protos.payload import Payload
from unskew.protos.requests import Kind
from unskew.queries import RefitMoments, RefitTrials
from unskew.reports.outcome import sentences
from unskew.reports.record import RunRecord
from unskew.secagg.handshake import RELEASE
from unskew.server.app import app as server_app
from unskew.server.transport.runtime_grid import SLOWEST_POLL

REFIT = ("method.name=fedavg", "method.refit=true", "model.name=linear", "rounds=1", "train.epochs=1")


class Refit:
    """A federation that notes which sites are in each of the refit's totals."""

    def __init__(self, folder, sites, *overrides):
        deployment = Deployment(folder, *REFIT, f"simulation.sites={sites}", *overrides)
        self.out, self.configs = folder / "run", deployment.node_configs
        self.nodes = Nodes(client_app, self.configs, deployment.run_config)
        self.released = []

    def run(self, fails=lambda node, step: False):
        """`fails` is asked at each step of the refit. Returns the result's note on it."""
        asked = {}  # what each site's last sum was of

        def before(node, message):
            kind = message.metadata.message_type
            asked[node] = asked.get(node) if kind == Kind.SUM else kind
            if asked[node] in (RefitMoments.kind, RefitTrials.kind):
                step = Payload.from_records(message.content).values.get("step", kind)
                self.released += [node] * (step == RELEASE)
                return Error(APP_RAISED, "it failed") if fails(node, step) else None

        self.nodes.before = before
        self.nodes.serve(server_app)
        return json.loads((self.out / "result.json").read_text())["refit"]


def test_without_one_site_of_the_census_no_total_is_opened(tmp_path):
    refit = Refit(tmp_path, 4)
    last = max(refit.nodes.configs)
    assert refit.run(lambda node, step: (node, step) == (last, RefitMoments.kind)) == {"kept": False}
    assert not refit.released
    assert any("could not be made" in line for line in sentences(RunRecord.read(refit.out)))


@pytest.mark.slow
def test_a_job_that_is_only_a_refit_fails_without_it_and_can_be_run_again(tmp_path):
    refit = Refit(tmp_path, 4, "rounds=0")
    last = max(refit.nodes.configs)
    with pytest.raises(RunError, match="the refit is all the training"):
        refit.run(lambda node, step: node == last)
    assert not (refit.out / "result.json").exists()
    assert refit.run()["kept"]


@pytest.mark.slow
def test_three_missing_sites_hide_each_other(tmp_path):
    refit = Refit(tmp_path, 6)
    staying = list(refit.nodes.configs)[:3]
    assert "after" in refit.run(lambda node, step: node not in staying)
    assert sorted(refit.released) == sorted(2 * staying)


@pytest.mark.slow
def test_a_latecomer_trains_and_is_not_in_the_sums(tmp_path):
    refit = Refit(tmp_path, 4, "rounds=2")
    nodes, *founders = refit.nodes, *refit.nodes.configs
    late, answer = [nodes.configs.pop(founders.pop())], nodes.app
    nodes.run_config |= {"set": "federation.sites=3"}

    def joining(message, context):
        if message.metadata.message_type == Kind.EPOCHS and late:
            nodes.start(late.pop())
            time.sleep(SLOWEST_POLL)  # so that the server looks for nodes before the next round
        return answer(message, context)

    nodes.app = joining
    assert "after" in refit.run()
    assert (max(nodes.configs), Kind.EPOCHS) in nodes.handled
    assert sorted(refit.released) == sorted(2 * founders)
