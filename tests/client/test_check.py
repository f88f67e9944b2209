"""`unskew check` against a running server."""

import logging
from contextlib import closing

import numpy as np
import pytest
import typer
from support.federation import Federation, free_port
from typer.testing import CliRunner

from unskew.cli.check import command
from unskew.client.preflight import CHECKS, clock_finding
from unskew.job import Job
from unskew.kits.provision import provision
from unskew.protos.payload import Payload


@pytest.fixture
def serving(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("site.npz", x=np.random.default_rng(0).normal(size=(30, 4)), y=["cat"] * 30)
    started = []

    def serve(**table):
        started.append(Federation(tmp_path, job_text=Job.from_table(table).to_wire()))
        return started[-1]

    yield serve
    for federation in started:
        federation.close()


def check(federation, *extra):
    """The exit code, each check's last status, and the output."""
    app = typer.Typer()
    app.command()(command)
    flags = ["--kit", "kits/a", "--server", federation.address, "--data", "site.npz", "--proxy", "", *extra]
    result = CliRunner().invoke(app, flags, catch_exceptions=False)
    rows = [line.split() for line in result.output.splitlines()]
    return result.exit_code, {row[1]: row[0] for row in rows if row[1] in CHECKS}, result.output


def test_a_site_with_one_class_passes_without_joining_or_displacing_its_running_process(serving, caplog):
    caplog.set_level(logging.INFO, "unskew")
    federation = serving()
    site = federation.join("a")
    code, statuses, output = check(federation)
    assert (code, statuses) == (0, dict.fromkeys(CHECKS, "ok"))
    assert Job.from_table({}).hash in output
    assert "cat (30)" in output
    assert federation.ask("a", Payload({"n": 1})).values == {"n": 1}
    assert not site.done()
    assert caplog.text.count("a joined") == 1


def test_a_missing_file_fails_even_while_the_server_has_no_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Federation(tmp_path, job_text="")) as federation:
        code, statuses, output = check(federation)
    assert (code, statuses["data"]) == (2, "FAILED") and "site.npz does not exist" in output


@pytest.mark.parametrize(
    ("table", "flags", "failing", "cause"),
    [
        ({}, ["--server", "127.0.0.1:{closed}"], "connection", "nothing listens there"),
        ({}, ["--proxy", "127.0.0.1:{closed}"], "proxy", "Cannot reach the proxy"),
        ({}, ["--server", "localhost:{port}"], "certificate", "is for 127.0.0.1"),
        ({}, ["--data", "absent.npz"], "data", "absent.npz"),
        ({"data": {"classes": ["dog", "fox"]}}, [], "data", "cat"),
        ({"model": {"name": "net:make"}}, [], "model", "--allow net:make"),
    ],
)
def test_a_failure_names_its_check_and_exits_2(serving, table, flags, failing, cause):
    federation = serving(**table)
    code, statuses, output = check(
        federation, *(f.format(closed=free_port(), port=federation.port) for f in flags)
    )
    at = CHECKS.index(failing)
    assert [statuses[name] for name in CHECKS] == ["ok"] * at + ["FAILED"] + ["skipped"] * (
        len(CHECKS) - at - 1
    )
    assert code == 2
    assert cause in next(line for line in output.splitlines() if line.startswith("FAILED"))


def test_data_that_is_code_needs_no_allow_as_with_join(serving, tmp_path):
    (tmp_path / "checked_rows.py").write_text(
        "import torch\ndef make():\n    return [(torch.ones(4), n % 2) for n in range(6)]\n"
    )
    code, _, output = check(serving(), "--data", "checked_rows:make")
    assert code == 0 and "6 rows fit the job" in output


def test_a_revoked_site_is_told_so(serving):
    federation = serving()
    provision(federation.kits, revoke=["a"])
    code, statuses, output = check(federation)
    assert (code, statuses["certificate"]) == (2, "FAILED")
    assert "revoked" in output


def test_the_clock_warns_before_it_fails():
    assert clock_finding(-3).status == "ok"
    assert clock_finding(600).status == "warning"
    assert clock_finding(600).text.startswith("10 minutes ahead")
    assert clock_finding(-2 * 86_400).status == "FAILED"


@pytest.mark.parametrize(
    ("forward", "width", "code", "status", "said"),
    [
        ("self.fc(x)", "n", 0, "ok", "trains here"),
        ("self.fc(x).softmax(1)", "n", 0, "warning", "softmax"),
        ("(self.fc(x), x) if self.training else self.fc(x)", "n", 2, "FAILED", "tuple"),
        ("self.fc(x)", "7", 0, "warning", "other sites hold more classes"),
    ],
)
def test_a_users_model_is_tried(serving, tmp_path, forward, width, code, status, said):
    (tmp_path / "tried.py").write_text(
        "from torch import nn\nclass Net(nn.Module):\n    def __init__(self, shape, n):\n"
        f"        super().__init__()\n        self.fc = nn.Linear(shape[0], {width})\n"
        f"    def forward(self, x):\n        return {forward}\n"
    )
    found, statuses, output = check(serving(model={"name": "tried:Net"}), "--allow", "tried:Net")
    assert (found, statuses["model"]) == (code, status) and said in output
