"""Runs a script of tests/fuzz."""

import subprocess
import sys

import pytest

# libFuzzer limits peak memory, and a process inherits its parent's peak. A shell has less than pytest.
UNDER_A_SHELL = ["sh", "-c", '"$@"; exit $?', "sh"]


def finds_nothing(script, folder, runs, *options):
    pytest.importorskip("atheris")
    command = [*UNDER_A_SHELL, sys.executable, script, *options, f"-runs={runs}", "-seed=1"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert f"Done {runs} runs" in done.stderr
