"""How a simulation grows with its sites, and how soon the command answers."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from lines import Line, costlier
from turns import Entry, Laps, megabytes, race

COUNTS = (20, 200, 2000)
ROWS = 30  # at each site, so that a round is the same work however many there are
FLAT = 1.1  # what still counts as the same time, between two processes on a shared machine


def federation(laps: Laps, sites: int, data: str) -> dict[str, float]:
    """FedAvg with the mlp after a full census. Returns the memory that it took in the end, and at most."""
    import tenseal  # noqa: F401

    from unskew import Job
    from unskew.simulation.run import simulate

    table = {"data": {"source": data, "holdout": 0.0}, "model": {"name": "mlp"}, "method": "fedavg"}
    table |= {"train": {"sites_per_round": 10}, "simulation": {"sites": sites, "split": "iid"}}
    job = Job.from_table(table | {"rounds": laps.rounds, "evaluate_every": laps.rounds})
    before, found = megabytes("VmRSS"), {}

    def watch(line: dict) -> None:
        laps.lap()
        if line["round"] == laps.rounds:
            found.update(held=megabytes("VmRSS") - before, peak=megabytes() - before)

    laps.start()
    simulate(job, "run", device="cpu", watch=watch, report=False)
    return found


def _entry(folder: str, sites: int, rows: int) -> Entry:
    """Random pixels: 784 bytes a row."""
    rng, path = np.random.default_rng(0), Path(folder, f"{sites}-{rows}.npz")
    np.savez(
        path, x=rng.integers(256, size=(sites * rows, 28, 28), dtype="u1"), y=np.arange(sites * rows) % 10
    )
    return Entry("growth:federation", {"sites": sites, "data": str(path)})


def sites() -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as folder:
        # A turn is long enough to hold its share of the checkpoints.
        timings = race({count: _entry(folder, count, ROWS) for count in COUNTS}, turns=12, length=50)
        small, large = race({rows: _entry(folder, 200, rows) for rows in (ROWS, 1000)}, 1, 1).values()
    first = timings[COUNTS[0]]
    for count in COUNTS[1:]:
        yield costlier(f"A round among {count:,} sites", timings[count].cpu, "20 sites", first.cpu, FLAT)
    for few, many in pairwise(COUNTS):
        work = f"Set-up and census of {many:,} sites"
        yield costlier(work, timings[many].set_up, f"{few} sites", timings[few].set_up, FLAT * many / few)
    data = 200 * (1000 - ROWS) * 784 / 1e6
    held, peak = ((large.found[key] - small.found[key]) / data for key in ("held", "peak"))
    yield Line(
        f"Memory with {data:.0f} MB more data",
        f"{large.found['held']:.0f} MB",
        f"without: {small.found['held']:.0f} MB",
        f"{held:.2f} copies; {peak:.2f} at the peak",
        "held once",
        held < 1.5,
    )
    most = timings[COUNTS[-1]].found["held"]
    each = (most - first.found["held"]) / (COUNTS[-1] - COUNTS[0])
    other = f"20 sites: {first.found['held']:.0f} MB"
    yield Line("Memory of 2,000 sites", f"{most:.0f} MB", other, f"{1e3 * each:.0f} kB a site, with its data")


def _seconds(command: list[str], code: int) -> float:
    """The CPU time of a command that has to end with `code`."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == code, command
    return usage.ru_utime + usage.ru_stime


def startup() -> Iterator[Line]:
    unskew = str(Path(sys.executable).with_name("unskew"))
    with tempfile.TemporaryDirectory() as folder:
        (job := Path(folder, "job.toml")).write_text(
            '[data]\nsource = "digits"\n[method]\nname = "fedavgg"\n'
        )
        commands = {
            "`import torch`": ([sys.executable, "-c", "import torch"], 0),
            "`unskew --help`": ([unskew, "--help"], 0),
            "A mistake in the job file": ([unskew, "simulate", str(job)], 2),
        }
        turns = [[_seconds(*call) for call in commands.values()] for _ in range(8)]
    (floor, theirs), *ours = zip(commands, np.min(turns, 0), strict=True)
    for work, seconds in ours:
        yield costlier(work, seconds, floor, theirs, 0.2)
