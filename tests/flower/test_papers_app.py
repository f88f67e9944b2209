"""The example app: how little it differs from a plain one, and that it trains as a job does."""

import difflib
import runpy
import sys

import pytest
from flwr.app import ConfigRecord, Context, RecordDict
from support.flower_apps import PAPERS, RUN_CONFIG, example, first_weights, gap, simulated

from unskew import LocalGrid
from unskew.strategies import MethodStrategy, to_record, to_state_dict

slow = pytest.mark.slow


def test_it_differs_from_a_plain_app_in_at_most_twelve_lines():
    plain, ours = ((PAPERS / name).read_text("utf-8").splitlines() for name in ("quickstart.py", "app.py"))
    changes = [op for op in difflib.SequenceMatcher(None, plain, ours).get_opcodes() if op[0] != "equal"]
    assert 0 < sum(max(end - start, to - since) for _, start, end, since, to in changes) <= 12
    assert [line for line in plain if "unskew" in line] == ["from unskew import LocalGrid"]


@pytest.mark.parametrize(
    ("method", "guard"),
    [
        ("stratify", False),
        *(
            pytest.param(method, False, marks=slow)
            for method in ("wola", "fedcm", "fedwcm", "fedbss", "fedprox", "scaffold", "summed", "fedavgm")
        ),
        *(pytest.param(method, True, marks=slow) for method in ("summed", "fedwcm")),
    ],
)
def test_its_weights_are_those_of_a_simulated_job(tmp_path, method, guard):
    app, rounds = example(), 4
    start, grid = first_weights(app.Net), LocalGrid(dict.fromkeys("abc", app.client_app), RUN_CONFIG)
    strategy = MethodStrategy(method, guard=guard, seed=3, fraction_evaluate=0)
    result = strategy.start(grid, to_record(start), rounds, train_config=ConfigRecord({"lr": 0.01}))
    loaders = [app.load_data(partition, 3)[0] for partition in range(3)]
    table = {"method": method, "rounds": rounds, "seed": 3, "privacy": {"guard": guard}}
    expected = simulated(tmp_path, loaders, start, table)
    print(f"{method}, guard {guard}: {gap(to_state_dict(result.arrays), expected):g}")
    assert gap(to_state_dict(result.arrays), expected) < 1e-5 < 1e-3 < gap(start, expected)


def last_line(capsys, monkeypatch, script, *arguments):
    monkeypatch.setattr(sys, "argv", [str(PAPERS / script), *arguments])
    runpy.run_path(sys.argv[0], run_name="__main__")
    return float(capsys.readouterr().out.splitlines()[-1])


@slow
@pytest.mark.parametrize("method", ["stratify", "summed"])
def test_it_learns_from_one_class_at_each_node(capsys, monkeypatch, method):
    assert last_line(capsys, monkeypatch, "app.py", method) >= 0.93


@slow
def test_flowers_fedavg_does_not_in_as_many_passes_as_stratify_takes(capsys):
    config = RUN_CONFIG | {"fraction-evaluate": 0.0, "lr": 0.05, "num-server-rounds": 4}
    plain = runpy.run_path(str(PAPERS / "quickstart.py"))
    grid = LocalGrid(dict.fromkeys("abcdefghij", plain["client_app"]), config)
    plain["server_app"](grid, Context(1, 1, {}, RecordDict(), config))
    assert 0.1 < float(capsys.readouterr().out.splitlines()[-1]) < 0.7
