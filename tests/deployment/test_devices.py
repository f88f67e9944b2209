"""A site of two processes under torchrun, among real processes."""

import json
import os
import sys

import pytest

NET = """
import os, pathlib, signal
from torch import nn

class Mortal(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        if self.calls == 3 and (doom := pathlib.Path(f"kill-{os.environ.get('LOCAL_RANK')}")).exists():
            doom.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)

def build(shape, n):
    return Mortal(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, n))
"""
JOB = [
    "method.name=summed",
    "method.optimizer=sgd",
    "train.compression=none",
    "model.name=mortal:build",
    "rounds=8",
]


def torchrun(*arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    os.execv(sys.executable, [sys.executable, *launcher, "-m", "unskew", "join", *map(str, arguments)])


@pytest.mark.slow
def test_two_processes_give_the_model_of_one_and_either_may_be_killed(own_rig):
    rig = own_rig
    for folder in (rig.folder, rig.data):
        (folder / "mortal.py").write_text(NET)
    flags = ["--kit", rig.kits / "site-0", "--server", rig.address, "--data", rig.file_of("site-0")]
    flags += ["--out", "site-0", "--device=cpu", "--no-alone", "--no-report", allow := "--allow=mortal:build"]
    flags.append("--unguarded")  # as the rig's job is, so that it can be held to its simulation
    others = [rig.serve(*JOB), rig.join("site-1", allow), rig.join("site-2", allow)]

    for rank in (1, 0):
        (doom := rig.folder / f"kill-{rank}").touch()
        assert rig.start("torchrun", torchrun, *flags).wait() != 0
        assert not doom.exists(), rig.logs()
    rig.succeed(rig.start("torchrun", torchrun, *flags), *others)

    rig.simulate(*JOB)
    assert rig.gap("run", "simulated") < 1e-4 and rig.gap("run", "site-0") == 0
    assert rig.result()["rejected"] == {}
    shared, single = (
        [
            json.loads(line)["train_loss"]
            for line in (rig.folder / run / "metrics.jsonl").read_text().splitlines()
        ]
        for run in ("run", "simulated")
    )
    assert shared == pytest.approx(single, rel=1e-3)
