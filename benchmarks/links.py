"""The time to 89% on Fashion-MNIST: real processes, and ten one-class sites on links of their own."""

from __future__ import annotations

import multiprocessing
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lines import Line, costlier, duration, faster
from slow_link import links_to
from turns import Entry, Laps, family_cpu, race

from unskew import Job, simulate
from unskew.client.join import join
from unskew.client.policy import Policy
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.server.serve import serve
from unskew.simulation.deal import deal

JOB = Path(__file__).with_name("gauntlet_jobs") / "one-class.toml"
GOAL, MEGABITS, ROUND_TRIP = 0.89, 100, 0.04
TIMED_STEPS, FEDAVG_ROUNDS = 60, 25
FEDAVG_RATE = 0.15  # as `unskew compare --tune` chose it on this split


class _Enough(Exception):
    """Ends a run once it has shown what is timed."""


def _start_sites(job: Job, site: Callable[[str, str], None], *, linked: bool) -> str:
    """Write the sites' files and kits, and fork them before gRPC starts. Returns the server's address."""
    sites = deal(job).sites
    provision(Path("kits"), "127.0.0.1", list(sites))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    dialled = links_to(port, len(sites), MEGABITS, ROUND_TRIP) if linked else [address] * len(sites)
    for (name, rows), own in zip(sites.items(), dialled, strict=True):
        rows.save(Path(), name)
        multiprocessing.get_context("fork").Process(target=site, args=(name, own), daemon=True).start()
    return address


def _site(name: str, address: str) -> None:
    kit = load_kit(Path("kits", name), "site")
    join(kit, address, f"{name}.npz", Path(name), Policy(device="cpu"), proxy="", alone=False, report=False)


def _serve(job: Job, watch: Callable[[dict[str, Any]], None], *, linked: bool) -> None:
    address = _start_sites(job, _site, linked=linked)
    with suppress(_Enough):
        serve(job, load_kit(Path("kits/server"), "server"), address, Path("run"), device="cpu", watch=watch)


def ours(laps: Laps, settings: list[str], most: int) -> list[dict[str, Any]]:
    """The rounds' metrics, until the goal or round `most`. Their seconds count from the census's end."""
    lines = []

    def watch(line: dict[str, Any]) -> None:
        lines.append(line)
        if line.get("accuracy", 0) >= GOAL or line["round"] == most:
            raise _Enough

    _serve(Job.load(JOB, settings), watch, linked=True)
    laps.skip()
    return lines


def _flower_site(name: str, address: str) -> None:
    from flwr.client import NumPyClient
    from flwr.client.mod import secaggplus_mod
    from flwr.clientapp import ClientApp
    from rivals import mlp

    from unskew.client.transport.connection import run_site

    with np.load(f"{name}.npz") as file:
        x, y = torch.from_numpy(file["x"]).flatten(1) / 255, torch.from_numpy(file["y"].astype(np.int64))

    class Client(NumPyClient):
        def fit(self, weights: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
            model = mlp()
            model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
            optimizer = torch.optim.SGD(model.parameters(), FEDAVG_RATE)
            for batch in torch.randperm(len(y)).split(50):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            return [weight.numpy() for weight in model.state_dict().values()], len(y), {}

    app = ClientApp(client_fn=lambda context: Client().to_client(), mods=[secaggplus_mod])
    run_site(app, load_kit(Path("kits", name), "site"), address, proxy="", on_job=lambda text: "")


def secagg_plus(laps: Laps) -> None:
    """Rounds of Flower's own FedAvg and SecAgg+. It gets our transport, which is the quicker."""
    from flwr.common import ndarrays_to_parameters
    from flwr.server import LegacyContext, ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from rivals import mlp

    from unskew.protos.messages import new_context
    from unskew.server.transport.grpc_grid import GrpcGrid

    laps.start()
    address, seen = _start_sites(Job.load(JOB), _flower_site, linked=True), []
    grid = GrpcGrid(load_kit(Path("kits/server"), "server"), address, job_text="", spool=Path("spool"))
    while len(grid.names()) < 10:
        grid.wait(1)

    def note(number: int, weights: list[np.ndarray], config: dict) -> None:
        seen.append(float(weights[-1][0]))
        if number:
            laps.lap()

    start = ndarrays_to_parameters([weight.numpy() for weight in mlp().state_dict().values()])
    strategy = FedAvg(fraction_evaluate=0, min_fit_clients=10, initial_parameters=start, evaluate_fn=note)
    context = LegacyContext(new_context("server"), ServerConfig(laps.rounds - 1), strategy)
    DefaultWorkflow(SecAggPlusWorkflow(10, 7, max_weight=6000))(grid, context)
    assert len(set(seen)) == len(seen), "a round of SecAgg+ changed nothing"


def _alone(function: str, **arguments: Any) -> Any:
    return race({"one": Entry(f"links:{function}", arguments)}, turns=1, length=1)["one"].found


def _steps_to_goal(settings: list[str]) -> int:
    lines = []

    def watch(line: dict[str, Any]) -> None:
        lines.append(line)
        if line.get("accuracy", 0) >= GOAL:
            raise _Enough

    with tempfile.TemporaryDirectory() as folder, suppress(_Enough):
        simulate(Job.load(JOB, settings), folder, watch=watch, report=False)
    return lines[-1]["round"]


def links() -> Iterator[Line]:
    last = _alone("ours", settings=[], most=100)[-1]
    work = f"Time to {last['accuracy']:.1%}, in round {last['round']}"
    first, *_, timed = _alone("ours", settings=["method.name=minibatch"], most=TIMED_STEPS)
    step = (timed["seconds"] - first["seconds"]) / (TIMED_STEPS - 1)
    steps = _steps_to_goal(["method.name=minibatch"])
    peer = f"`minibatch`, {steps:,} steps of {duration(step)}"
    yield faster(work, last["seconds"], peer, steps * step, 30)
    settings = ["method.name=fedavg", f"train.lr={FEDAVG_RATE}", f"passes={FEDAVG_ROUNDS}"]
    fedavg = _alone("ours", settings=settings, most=FEDAVG_ROUNDS)[-1]
    reached = f"FedAvg: {fedavg['accuracy']:.1%} after {duration(fedavg['seconds'])}"
    yield Line(work, duration(last["seconds"]), reached, f"{fedavg['round']} rounds")


def secagg() -> Iterator[Line]:
    guarded = Entry("links:in_rounds", {"masked": True, "linked": True}, length=6)
    own, flower = race({"ours": guarded, "Flower": Entry("links:secagg_plus")}, turns=3, length=1).values()
    yield faster("A guarded round, by the clock", own.wall, "SecAgg+", flower.wall, 6)


def in_rounds(laps: Laps, masked: bool, linked: bool = False) -> None:
    def watch(line: dict[str, Any]) -> None:
        laps.lap()
        if line["round"] == laps.rounds:
            raise _Enough

    laps.cpu_clock = family_cpu
    laps.start()
    settings = [f"privacy.secure_aggregation={str(masked).lower()}", "evaluate_every=100"]
    _serve(Job.load(JOB, settings), watch, linked=linked)


def masks() -> Iterator[Line]:
    entries = {str(masked): Entry("links:in_rounds", {"masked": masked}) for masked in (True, False)}
    masked, plain = race(entries, turns=3, length=8).values()
    yield costlier("A masked round, at the server and ten sites", masked.cpu, "unmasked", plain.cpu, 1.5)
