"""Timing several trainings by turns, each in a process of its own.

Only one runs at a time, for a few rounds, so all of them meet the same load on the machine. A contestant is
a function of `Laps`, which calls `laps.start()` after its imports and `laps.lap()` after every round.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import peers


class Laps:
    """Round 1 counts as set-up. So does the first round of each turn, which finds the caches cold."""

    def __init__(self, turns: int, length: int, hand_over: Callable[[], None]) -> None:
        self.rounds = 2 + turns * (1 + length)  # the last is left over for the final scoring
        self.cpu_clock: Callable[[], float] = time.process_time
        self.times: dict[str, Any] = {"cpu": [], "wall": []}
        self._length, self._hand_over, self._done = length, hand_over, 0

    def start(self) -> None:
        self._cpu, self._wall = self.cpu_clock(), time.perf_counter()

    def skip(self) -> None:
        """For a contestant that runs in one go, and times itself."""
        self.times = {"cpu": [0.0], "wall": [0.0], "set_up": 0.0}

    def lap(self) -> None:
        place, self._done = self._done % (1 + self._length), self._done + 1
        if place == 1:
            self.start()
        elif place == 0:
            wall, cpu = time.perf_counter() - self._wall, self.cpu_clock() - self._cpu
            if self._done == 1:
                self.times["set_up"] = cpu
            else:
                self.times["cpu"].append(cpu / self._length)
                self.times["wall"].append(wall / self._length)
            self._hand_over()


@dataclass(frozen=True)
class Entry:
    function: str  # module:name
    arguments: dict[str, Any] = field(default_factory=dict)
    peer: str | None = None  # whose environment it runs in
    length: int | None = None  # rounds in a turn, if not the race's


@dataclass(frozen=True)
class Timing:
    """Seconds a round in the best turn, CPU seconds of the set-up, and what the function returned."""

    cpu: float
    wall: float
    set_up: float
    found: Any


def race(entries: Mapping[str, Entry], turns: int, length: int) -> dict[str, Timing]:
    timings: dict[str, Timing] = {}
    with ExitStack() as stack:
        running = {name: _Runner(stack, entry, turns, length) for name, entry in entries.items()}
        while len(timings) < len(running):
            for name, runner in running.items():
                if name not in timings and (timing := runner.take_turn()):
                    timings[name] = timing
    return {name: timings[name] for name in entries}


class _Runner:
    def __init__(self, stack: ExitStack, entry: Entry, turns: int, length: int) -> None:
        self._name, self._log = entry.function, stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # Without this file Ray asks the clouds' metadata addresses where it is, even with its statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        settings = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        if entry.peer:
            settings |= dict.fromkeys(("HOME", "FLWR_HOME", "RAY_TMPDIR"), str(home))
        call = json.dumps([entry.function, entry.arguments, turns, entry.length or length])
        self._process = stack.enter_context(
            subprocess.Popen(
                [peers.python_of(entry.peer), __file__, call],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
                cwd=home,
                env=settings | peers.SETTINGS,
                start_new_session=True,
            )
        )
        stack.callback(self._end)

    def take_turn(self) -> Timing | None:
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        if not (line := self._process.stdout.readline()):
            code = self._process.wait()
            self._log.seek(0)
            raise peers.PeerFailed(f"{self._name} ended with {code}:\n{self._log.read()[-4000:]}")
        if not line.strip():
            return None
        times, found = json.loads(line)
        return Timing(min(times["cpu"]), min(times["wall"]), times["set_up"], found)

    def _end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def family_cpu() -> float:
    """CPU seconds of this process and all its descendants. Linux only."""
    reaped, children = {}, defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            pid, fields = int(stat.parent.name), stat.read_text().rpartition(")")[2].split()
            reaped[pid] = (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")
            children[int(fields[1])].append(pid)
    family, seconds = [os.getpid()], 0.0
    for pid in family:
        family += children[pid]
        with suppress(OSError):
            seconds += reaped[pid] + time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid gives
    return seconds


def megabytes(key: str = "VmHWM") -> float:
    """This process's peak memory, or with VmRSS its present. Linux only."""
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) * 1024 / 1e6


def _compete(referee: IO[str], function: str, arguments: dict[str, Any], turns: int, length: int) -> None:
    def await_turn() -> None:
        if not sys.stdin.readline():
            os.killpg(0, signal.SIGKILL)  # the referee was killed

    def hand_over() -> None:
        print(file=referee, flush=True)
        await_turn()

    await_turn()
    module, name = function.split(":")
    laps = Laps(turns, length, hand_over)
    found = getattr(import_module(module), name)(laps, **arguments)
    print(json.dumps([laps.times, found]), file=referee, flush=True)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # what libraries print goes to the log
        _compete(channel, *json.loads(sys.argv[1]))
