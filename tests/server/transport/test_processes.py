"""Sites in processes of their own: signals, large models, many sites and long runs."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support.federation import PATIENCE, Federation, RawSite, until

from unskew.errors import Stopped
from unskew.protos.messages import node_id, request
from unskew.protos.payload import Payload

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@contextlib.contextmanager
def echo_sites(federation, names):
    command = [sys.executable, "-m", "support.echo_sites", federation.kits, federation.address, *names]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            until(lambda: set(names) <= set(federation.names()), 120)
            yield process
        finally:
            process.kill()


def usage():
    """Megabytes that are this process's own (not mapped files), threads and open files."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    files = len(list(Path("/proc/self/fd").iterdir()))
    return int(status["RssAnon"].split()[0]) >> 10, int(status["Threads"]), files


def echo_round(federation, names, weights):
    """Returns the most megabytes seen in use during the round."""
    content = Payload(tensors={"w": weights}).to_records()
    peak = 0
    for id_ in federation.grid.push_messages(request(content, node_id(name), "train") for name in names):
        while not (replies := federation.grid.pull_messages([id_])):
            federation.grid.wait(0.05)
            peak = max(peak, usage()[0])
        assert torch.equal(Payload.from_records(replies[0].content).tensors["w"], weights)
    return peak


def test_a_signal_handler_interrupts_the_server_s_wait(federation):
    def stop(*_):
        raise Stopped("SIGTERM")

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        # Sent to another thread, which is the case that a plain wait sleeps through.
        threading.Timer(0.1, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
        with pytest.raises(Stopped):
            federation.grid.wait(None)
    finally:
        signal.signal(signal.SIGTERM, previous)


def test_sigterm_ends_an_idle_site_and_the_server_sees_it_leave(federation):
    with echo_sites(federation, ["a"]) as process:
        process.terminate()
        assert process.wait(PATIENCE) == 130
    until(lambda: not federation.names())


@linux
def test_reconnections_leave_no_threads_or_files(federation):
    def visit():
        with RawSite(federation, "a").join():
            until(federation.names)
        until(lambda: not federation.names())

    visit()
    threads, files = threading.active_count(), usage()[2]
    for _ in range(20):
        visit()
    until(lambda: threading.active_count() <= threads and usage()[2] <= files + 2)


@linux
@pytest.mark.slow
def test_a_600_mb_model_needs_no_tuning_and_no_copy_at_the_server(federation):
    weights = torch.arange(150_000_000, dtype=torch.int32)
    with echo_sites(federation, ["a", "b"]):
        before = usage()[0]
        growth = echo_round(federation, "ab", weights) - before
    print(f"the server grew by {growth} MB")
    assert growth < 200


@linux
@pytest.mark.slow
def test_twenty_large_replies_do_not_fill_the_server_s_memory(tmp_path):
    names, weights = [f"site-{n}" for n in range(20)], torch.randn(11_000_000)
    federation = Federation(tmp_path, names)
    with echo_sites(federation, names):
        before = usage()[0]
        growth = echo_round(federation, names, weights) - before
    federation.close()
    print(f"the server grew by {growth} MB for 880 MB of replies")
    assert growth < 200


@linux
@pytest.mark.slow
@pytest.mark.parametrize(("sites", "rounds", "floats"), [(200, 20, 2_500), (5, 500, 250_000)])
def test_memory_threads_and_files_stay_flat(tmp_path, sites, rounds, floats):
    names, weights = [f"site-{n}" for n in range(sites)], torch.randn(floats)
    federation = Federation(tmp_path, names)
    with echo_sites(federation, names) as process:
        seen = []
        for _ in range(rounds):
            echo_round(federation, names, weights)
            seen.append(usage())
        federation.close()
        assert process.wait(PATIENCE) == 0
    early, late = seen[rounds // 4], seen[-1]
    print(f"megabytes, threads, files: {early} after a quarter of the rounds, {late} at the end")
    assert late[0] < early[0] + 50
    assert late[1] <= early[1] + os.cpu_count() + 8  # gRPC's own pool grows and shrinks with load
    assert late[2] <= early[2]
