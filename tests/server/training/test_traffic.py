"""What a run announces that it will send, beside what it then sends."""

import re

import pytest
from support.lab import Lab

WIDE = """from torch import nn
def build(shape, n):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8000), nn.ReLU(), nn.Linear(8000, n))
"""


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"name": "wide:build", "freeze": "backbone"}},
        {"model": {"name": "mlp"}, "data": {"test": None, "holdout": 0.2}, "evaluate_every": 1},
    ],
)
def test_the_figure_counts_a_frozen_base_and_the_scoring(tmp_path, keys):
    (tmp_path / "wide.py").write_text(WIDE)
    ran = Lab(tmp_path).run(method="auto", train=None, rounds=20, **keys)

    number, unit = re.search(r"sends about ([\d.]+) (\w+) in 20 rounds", ran.notes["reasons"][-1]).groups()
    sent = ran.result["bytes_up"] + ran.result["bytes_down"]
    assert float(number) * {"kB": 1e3, "MB": 1e6}[unit] == pytest.approx(sent, rel=0.15)
