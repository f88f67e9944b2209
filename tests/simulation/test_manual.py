"""The manual's Python examples run as printed."""

import re
from pathlib import Path

import pytest
from support.bench import scripted

from unskew.strategies.parts import optimizers


def example(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)[-1]


def test_simulating_from_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(example("reference/jobs.md"), {})
    assert capsys.readouterr().out.startswith("1\n2\n3\n4\n5\n0.")


def test_adding_a_server_optimiser(monkeypatch):
    exec(example("compare.md"), names := {})
    monkeypatch.setitem(optimizers.OPTIMIZERS.members, "adagrad", names["Adagrad"])
    deltas = iter([3, 4])
    bench = scripted(
        {"name": "fedavg", "optimizer": "adagrad"}, {"a": 1}, lambda *_: {"delta": [next(deltas)]}
    )
    bench.step(), bench.step()
    assert bench.state.params.item() == pytest.approx(-(3 / 3 + 4 / 5), abs=1e-3)
