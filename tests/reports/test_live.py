"""What is seen while a run goes on: the status line, and TensorBoard."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from support.small_jobs import small_job

import unskew
from unskew.cli.watching import progress_display
from unskew.errors import InputError
from unskew.job import Job
from unskew.kits.provision import provision

pty = pytest.importorskip("pty")

SHOW = """
from unskew.cli.options import say
from unskew.cli.watching import progress_display
import time

with progress_display() as watch:
    for number in (1, 2, 3):
        watch({"round": number, "progress": number / 4, "connected": 3, "late": ["[bold]b"]})
        say("a log line")
        time.sleep(0.15)
"""


def on_a_terminal(command):
    """All that the command shows, without the codes that colour it and move the cursor."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        try:
            with suppress(OSError):  # how Linux says that the other end has closed
                while chunk := os.read(ours, 1 << 16):
                    shown += chunk
            assert process.wait() == 0, shown
        finally:
            process.kill()
            os.close(ours)
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", shown.decode())


def test_a_terminal_gets_a_bar_with_log_lines_above_it():
    shown = on_a_terminal([sys.executable, "-c", SHOW])
    assert re.search(r"━.* 75% round 3, \d:\d\d:\d\d left, 3 sites connected, late: \[bold\]b", shown)
    assert len(re.findall(r"(?:^|[\r\n])a log line\r\n", shown)) == 3


def test_tensorboard_reads_back_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    job, out = Job.load(small_job(tmp_path), ["method.name=fedwcm"]), tmp_path / "run"
    with progress_display(tmp_path / "tb", out) as watch:
        unskew.simulate(job, out, watch=watch, report=False)
    board = events.EventAccumulator(str(tmp_path / "tb" / "run")).Reload()
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for tag in ("scores/accuracy", "method/alpha", "training/learning_rate", "training/update_norm"):
        key = tag.partition("/")[2]
        found = {event.step: event.value for event in board.Scalars(tag)}
        assert found == pytest.approx({line["round"]: line[key] for line in lines})


def test_without_tensorboard_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"unskew\[tensorboard\]"), progress_display(tmp_path, tmp_path):
        pass


@pytest.mark.slow
def test_serve_and_join_show_their_progress_and_the_report_has_totals_only(tmp_path):
    job, names = small_job(tmp_path), ["a", "b", "c"]
    provision(tmp_path / "kits", "127.0.0.1", names)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    unskew_ = [sys.executable, "-m", "unskew"]
    with ExitStack() as stack:
        sites = []
        for name in names:
            own = [f"--kit={tmp_path / 'kits' / name}", f"--out={tmp_path / name}", "--no-alone", "--proxy="]
            command = [*unskew_, "join", f"--server={address}", f"--data={tmp_path / 'rows.csv'}", *own]
            log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
            sites.append(stack.enter_context(subprocess.Popen(command, stderr=log)))
            stack.callback(sites[-1].kill)
        flags = [f"--kit={tmp_path / 'kits' / 'server'}", f"--listen={address}", f"--out={tmp_path / 'run'}"]
        shown = on_a_terminal([*unskew_, "serve", job, *flags, "--set=method.name=fedavg", "--set=rounds=60"])
        assert [site.wait() for site in sites] == [0, 0, 0]
    assert all(f"{name} joined" in shown for name in names)
    assert re.search(r"round \d+, \d:\d\d:\d\d left, 3 sites connected", shown)
    assert re.search(r"Connected to .* as a\n(.|\n)*% round \d+", (tmp_path / "a.log").read_text())
    page = (tmp_path / "run" / "report.html").read_text()
    assert "Training rows in all" in page
    assert "Who holds what" not in page
    assert "[simulation]" not in page
