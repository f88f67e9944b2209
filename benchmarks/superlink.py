"""A no-op round on Flower's own runtime, at its quickest: no TLS, no database, and apps without torch."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import flwr
import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from turns import Laps, family_cpu

PATIENCE = 600  # seconds for a daemon to start, or for a round
PROJECT = """project = { name = "no-op", version = "0.1.0", dependencies = [] }
[tool.flwr.app]
publisher = "unskew"
components = { serverapp = "superlink:server", clientapp = "superlink:client" }
config = { sites = 0, weights = 0, rounds = 0, referee = 0 }
"""

server = ServerApp()
client = ClientApp()


@client.train()
def _train(message: Message, context: Context) -> Message:
    records = {"arrays": message.content["arrays"], "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(records), reply_to=message)


@server.main()
def _main(grid: Grid, context: Context) -> None:
    sites, weights, rounds, port = (
        context.run_config[key] for key in ("sites", "weights", "rounds", "referee")
    )
    with socket.create_connection(("127.0.0.1", port)) as referee:

        def lap(number: int, arrays: ArrayRecord) -> None:
            if number:
                referee.sendall(b".")
                referee.recv(1)

        arrays = ArrayRecord([np.random.default_rng(0).standard_normal(weights, dtype=np.float32)])
        FedAvg(1.0, 0.0, sites, min_available_nodes=sites).start(grid, arrays, rounds, evaluate_fn=lap)


def _daemon(name: str, *flags: str) -> str:
    """Start it on a free port of loopback. Returns its address, once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen([name, "--insecure", "--host=127.0.0.1", f"--port={port}", *flags])
    end = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < end:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
        time.sleep(0.5)
    raise RuntimeError(f"{name} did not start.")


def no_op(laps: Laps, sites: int, weights: int) -> None:
    # The peer's environment has commands of its own only if it needed another Flower than the project's.
    commands = (Path(sys.executable).parent, Path(flwr.__file__).parents[4] / "bin", os.environ["PATH"])
    os.environ["PATH"] = os.pathsep.join(map(str, commands))
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    laps.cpu_clock = family_cpu
    laps.start()
    link = _daemon("flower-superlink", "--disable-runtime-dependency-installation")
    for _ in range(sites):
        _daemon("flower-supernode", f"--superlink={link}")
    Path("config.toml").write_text(f'[superlink.here]\naddress = "{link}"\ninsecure = true\n')
    Path("app").mkdir()
    Path("app/pyproject.toml").write_text(PROJECT)
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        config = f"sites={sites} weights={weights} rounds={laps.rounds} referee={listener.getsockname()[1]}"
        subprocess.run(["flwr", "run", "app", "here", f"--run-config={config}"], check=True)
        listener.settimeout(PATIENCE)
        app = stack.enter_context(listener.accept()[0])
        app.settimeout(PATIENCE)
        for _ in range(laps.rounds):
            if not app.recv(1):
                raise RuntimeError("The ServerApp ended early.")
            laps.lap()
            app.sendall(b".")
