"""A real federation on one machine, for these scripts and for tests/deployment.

Every party is the real `unskew` command in a process of its own. They are forked from one parent that has
imported torch and has not started gRPC, which saves three seconds of CPU each.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import pkgutil
import random
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import safetensors.numpy
import tomli_w

from unskew import cli

PATIENCE = 300.0
_FORKS = multiprocessing.get_context("forkserver")
_PRELOAD = [
    *(f"unskew.cli.{module.name}" for module in pkgutil.iter_modules(cli.__path__)),
    *("unskew.client.join", "unskew.server.serve", "unskew.simulation.run", "unskew.kits.provision"),
    *("unskew.client.standing.stay", "unskew.server.standing.stay", "unskew.comparison.served"),
    *("unskew.client.operator.remote", "unskew.client.operator.submission"),
    *(
        "unskew.reports.page",
        "unskew.reports.run_page",
        "jinja2",
        "unskew.data.tables.review",
        "matplotlib.backends.backend_svg",
    ),
    *("tenseal", "dp_accounting", "rich.table", "safetensors.numpy", "numpy.random", "numpy.ma"),
]


def until(condition: Callable[[], Any], describe: Callable[[], str] = str) -> Any:
    end = time.monotonic() + PATIENCE
    while not (found := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"Gave up waiting.\n{describe()}")
        time.sleep(0.02)
    return found


def free_port() -> int:
    """Below the range of outgoing connections, so that it is still free when a server restarts."""
    while True:
        try:
            with socket.create_server(
                ("127.0.0.1", random.SystemRandom().randrange(10_000, 30_000))
            ) as probe:
                return probe.getsockname()[1]
        except OSError:
            continue


def unskew(*arguments: str) -> None:
    sys.argv = ["unskew", *arguments]
    cli.main()


def _child(
    folder: Path, log: Path, before: Callable[[], Any], target: Callable[..., Any], *args: Any
) -> None:
    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = str(folder / ".state")
    for name in ("https_proxy", "HTTPS_PROXY"):
        os.environ.pop(name, None)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    before()
    target(*args)


class Party:
    """One process, with all that it prints in `log`."""

    def __init__(self, rig: Rig, log: Path, before: Callable[[], Any], *call: Any) -> None:
        self._rig, self._log = rig, log
        log.touch()
        self._process = _FORKS.Process(target=_child, args=(rig.folder, log, before, *call), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def alive(self) -> bool:
        return self._process.is_alive()

    def wait(self) -> int:
        self._process.join(PATIENCE)
        if self._process.exitcode is None:
            raise TimeoutError(f"{self._log.stem} did not end.\n{self._rig.logs()}")
        return self._process.exitcode

    def says(self, text: str, times: int = 1) -> None:
        until(lambda: self.log.count(text) >= times or not self.alive, self._rig.logs)
        if self.log.count(text) < times:
            raise RuntimeError(f"{self._log.stem} ended without saying {text!r}.\n{self._rig.logs()}")

    def stop(self, number: int = signal.SIGKILL) -> int:
        if self.alive:
            os.kill(self.pid, number)
        return self.wait()

    def usage(self) -> dict[str, float]:
        """Memory in MB, threads and open files, as Linux reports them."""
        home = Path(f"/proc/{self.pid}")
        status = dict(line.split(":", 1) for line in (home / "status").read_text().splitlines())
        memory, peak = (int(status.get(key, "0").split()[0]) * 1024 / 1e6 for key in ("VmRSS", "VmHWM"))
        files = sum(1 for _ in (home / "fd").iterdir())
        return {"memory": memory, "peak": peak, "threads": int(status["Threads"]), "files": files}


class Rig:
    """Runs commands in `folder`, and on leaving kills what is left. `home` holds data/ and kits/."""

    def __init__(self, folder: Path, home: Path | None = None, host: str = "127.0.0.1") -> None:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        # A child imports the main script again, which for the tests is pytest's.
        _FORKS.set_forkserver_preload([*_PRELOAD, *(["pytest"] if "pytest" in sys.modules else [])])
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        self.folder, self.host, self.address = folder, host, f"{host}:{free_port()}"
        self.data, self.kits = (home or folder) / "data", (home or folder) / "kits"
        self._parties: list[Party] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for party in self._parties:
            party.stop()

    def start(self, name: str, *call: Any, before: Callable[[], Any] = int) -> Party:
        """Call a function in a new process; `before` runs there first."""
        log = self.folder / "logs" / f"{len(self._parties):03}-{name}.log"
        self._parties.append(Party(self, log, before, *call))
        return self._parties[-1]

    def command(self, *arguments: object, before: Callable[[], Any] = int) -> Party:
        return self.start(str(arguments[0]), unskew, *map(str, arguments), before=before)

    def run(self, *arguments: object) -> str:
        """A command that has to succeed. Returns what it printed."""
        self.succeed(party := self.command(*arguments))
        return party.log

    def succeed(self, *parties: Party) -> None:
        for party in parties:
            if (code := party.wait()) or "Traceback" in party.log:
                raise RuntimeError(f"A process ended with code {code}.\n{self.logs()}")

    def prepare(self, sites: int = 3, **job: Any) -> list[str]:
        """Split a job's data, by default digits, and provision the kits. Returns the sites' names."""
        job = {"data": {"source": "digits"}, "model": {"name": "linear"}, "train": {"lr": 0.05}} | job
        job.setdefault("privacy", {"guard": False})  # so that a run can be held to its simulation
        job["simulation"] = {"sites": sites, **job.get("simulation", {"split": "dirichlet", "alpha": 0.5})}
        (self.data.parent / "job.toml").write_text(tomli_w.dumps(job))
        names = [f"site-{number}" for number in range(sites)]
        self.run("split", self.data.parent / "job.toml", "--out", self.data)
        self.run("provision", "--host", self.host, "--sites", ",".join(names), "--out", self.kits)
        return names

    def simulate(self, *settings: str, out: str = "simulated") -> None:
        self.run("simulate", self.data.parent / "job.toml", "--out", out, "--device=cpu", *sets(settings))

    def serve(self, *settings: str, out: str = "run", before: Callable[[], Any] = int) -> Party:
        flags = ["--kit", self.kits / "server", "--listen", self.address, "--out", out, "--device=cpu"]
        return self.command("serve", self.data / "job.toml", *flags, *sets(settings), before=before)

    def join(self, site: str, *more: object, before: Callable[[], Any] = int, plain: bool = False) -> Party:
        """Flags in `more` take the place of the usual ones."""
        flags = ["--kit", self.kits / site, "--server", self.address, "--data", self.file_of(site)]
        flags += [] if plain else ["--unguarded"]
        return self.command(
            "join", *flags, "--out", site, "--device=cpu", "--no-alone", "--no-report", *more, before=before
        )

    def file_of(self, site: str) -> Path:
        return next(self.data.glob(f"{site}.*"), self.data / "site-0.npz")

    def metrics(self, out: str = "run") -> list[dict[str, Any]]:
        path = self.folder / out / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def result(self, out: str = "run") -> dict[str, Any]:
        return json.loads((self.folder / out / "result.json").read_text())

    def gap(self, one: str, other: str) -> float:
        """The largest difference between the weights in two folders."""
        a, b = (safetensors.numpy.load_file(self.folder / out / "model.safetensors") for out in (one, other))
        return max(float(abs(a[key] - b[key]).max()) for key in a.keys() | b.keys())

    def logs(self) -> str:
        logs = sorted((self.folder / "logs").iterdir())[-10:]
        return "\n".join(f"--- {log.stem}\n{log.read_text(errors='replace')[-2500:]}" for log in logs)


def sets(settings: Sequence[str]) -> list[str]:
    return [f"--set={setting}" for setting in settings]
