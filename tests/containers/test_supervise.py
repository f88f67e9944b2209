"""The containers' entry point, around a script that exits as it is told to."""

import os
import signal
import subprocess
import sys

import pytest
from support.dockerfile import REPO
from support.federation import until

SCRIPT = """#!/bin/sh
trap 'echo stopped >> starts; exit 130' TERM
echo "$*" >> starts
code=$(head -n 1 codes); sed -i 1d codes
case $code in
  kill) kill -KILL $$ ;;
  "") while :; do sleep 0.05; done ;;
esac
exit $code
"""


@pytest.fixture
def supervise(tmp_path):
    (tmp_path / "unskew").write_text(SCRIPT)
    (tmp_path / "unskew").chmod(0o755)
    (tmp_path / "starts").touch()
    env, started = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}, []

    def start(codes, *arguments):
        (tmp_path / "codes").write_text("".join(f"{code}\n" for code in codes))
        command = [sys.executable, REPO / "docker" / "supervise.py", *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=env))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def starts(folder):
    return (folder / "starts").read_text().splitlines()


@pytest.mark.parametrize("codes", [[0], [2], [1, "kill", 0], [1, 2]])
def test_a_failure_is_tried_again_and_bad_input_is_not(supervise, tmp_path, codes):
    assert supervise([*codes, 1], "join", "--data", "a b").wait(60) == codes[-1]
    assert starts(tmp_path) == ["join --data a b"] * len(codes)


def test_a_stop_reaches_the_command_and_is_final(supervise, tmp_path):
    process = supervise([], "serve")
    until(lambda: starts(tmp_path))
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 130
    assert starts(tmp_path) == ["serve", "stopped"]


def test_a_standing_party_waits_unhealthy_after_bad_input_until_it_is_restarted(supervise, tmp_path):
    process, held = supervise([2], "join", "--stay"), tmp_path / "unskew-held"
    until(held.exists)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 2
    supervise([], "join", "--stay")
    until(lambda: len(starts(tmp_path)) == 2)
    assert not held.exists()
