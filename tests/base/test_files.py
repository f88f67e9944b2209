"""Who can open what the product writes, and what a full disk leaves of it."""

import os
import resource
import signal
import stat

import pytest
from support.lab import Lab

import unskew
from unskew.base.files import append_line
from unskew.kits.provision import provision
from unskew.simulation.write import write_split


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_only_the_owner_can_open_what_the_library_writes(tmp_path, open_umask):
    job, made = Lab(tmp_path).job(rounds=1), tmp_path / "made"

    unskew.simulate(job, made / "deep" / "run")
    write_split(job, made / "split")
    provision(made / "kits", "localhost", ["a", "b"], operators=["ann"])
    append_line(made / "logs" / "audit.jsonl", b"{}")

    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in (made, *made.rglob("*"))}
    assert made / "deep/run/report.html" in modes
    assert modes == {path: 0o700 if path.is_dir() else 0o600 for path in modes}


def test_a_line_that_does_not_fit_leaves_no_trace(tmp_path):
    append_line(log := tmp_path / "audit.jsonl", b"first")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append_line(log, b"second")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    append_line(log, b"third")

    assert log.read_bytes() == b"first\nthird\n"
