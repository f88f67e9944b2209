"""The guide's new method, from a file outside the package, among real processes."""

import re
import signal
from types import SimpleNamespace

import pytest
import torch
from rig import until
from support.pages import FENCE, ROOT, saved_as
from support.puppets import SITES

from unskew.server.run.checkpoint import PREVIOUS
from unskew.strategies.state import State

SETTINGS = ["method.name=fedavg", "method.optimizer=mine:Adagrad", "rounds=150"]
ALLOW = "--allow=mine:Adagrad"


@pytest.fixture
def mine():
    blocks = FENCE.findall((ROOT / "docs/compare.md").read_text("utf-8"))
    return next(code for _, code in blocks if saved_as(code) == "mine.py")


def test_it_is_adagrad(mine):
    exec(mine, names := {})
    state, optimizer = State(torch.zeros(1), torch.zeros(0)), names["Adagrad"](lr=1.0)
    for delta in 3.0, 4.0:
        optimizer.step(state, SimpleNamespace(delta=torch.tensor([delta])), 1.0)
    assert state.params.item() == pytest.approx(-(3 / 3 + 4 / 5), abs=1e-3)


@pytest.mark.slow
def test_it_runs_over_grpc_through_a_kill_at_sites_that_allow_it(own_rig, mine):
    rig = own_rig
    for folder in rig.folder, rig.data:
        (folder / "mine.py").write_text(mine)
    server, unwilling = rig.serve(*SETTINGS), rig.join("site-0")
    assert unwilling.wait() and "--allow mine:Adagrad" in unwilling.log
    sites = [rig.join(name, ALLOW) for name in SITES]
    until((rig.folder / "run/checkpoint" / PREVIOUS).exists, rig.logs)
    assert server.stop(signal.SIGKILL) == -signal.SIGKILL
    sites[0].stop()
    server, sites[0] = rig.serve(*SETTINGS), rig.join("site-0", ALLOW)
    rig.succeed(server, *sites)
    assert 0 < int(re.search(r"Resuming after round (\d+)", server.log)[1]) < 150
    rig.simulate(*SETTINGS)
    rig.simulate(*SETTINGS, "method.optimizer=sgd", out="plain")
    assert rig.gap("run", "simulated") == 0 < rig.gap("run", "plain")
