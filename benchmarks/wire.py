"""Rounds without training, over real sockets on loopback: what a round costs, and what the server holds."""

from __future__ import annotations

import multiprocessing
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import grpc as rpc
import numpy as np
from lines import Line, costlier, faster
from turns import Entry, Laps, family_cpu, megabytes, race

from unskew import Job
from unskew.client.join import join
from unskew.client.policy import Policy
from unskew.client.training.trainer import Trainer
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision
from unskew.server.serve import serve

SITES, WEIGHTS = 3, 199_210  # those of the mlp
KITS = Path("kits")


class _Enough(Exception):
    """Ends a run before its model is handed out, which is no part of a round."""


def _start_sites(laps: Laps, count: int, site: Callable[[str, str], None]) -> str:
    """Provision the kits, and fork a process for each site before gRPC starts. Returns the address."""
    names = [f"site-{number}" for number in range(count)]
    provision(KITS, "127.0.0.1", names)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    laps.cpu_clock = family_cpu
    laps.start()
    for name in names:
        multiprocessing.get_context("fork").Process(target=site, args=(name, address), daemon=True).start()
    return address


def _idle_site(name: str, address: str) -> None:
    """`unskew join` with everything but the gradient steps."""

    def descend(self: Trainer, *_: object) -> None:
        self.steps = self.seen = 1

    Trainer.descend = descend
    kit = load_kit(KITS / name, "site")
    join(kit, address, "rows.npz", Path(name), Policy(device="cpu"), proxy="", alone=False, report=False)


def ours(laps: Laps, sites: int, model: str) -> dict[str, float]:
    """`unskew serve`, with its checks, metrics and checkpoints."""
    np.savez("rows.npz", x=np.random.default_rng(0).integers(256, size=(10, 28, 28), dtype="u1"), y=range(10))
    table = {"data": {"holdout": 0.0}, "model": {"name": model}, "method": "fedavg"}
    job = Job.from_table(table | {"rounds": laps.rounds + 1, "evaluate_every": laps.rounds + 1})
    address, found = _start_sites(laps, sites, _idle_site), {}

    def watch(line: dict) -> None:
        assert len(line["sites"]) == sites, line
        laps.lap()
        if line["round"] == laps.rounds:
            found.update(peak=megabytes(), update=line["bytes_up"] / line["round"] / sites / 1e6)
            raise _Enough

    with suppress(_Enough):
        serve(job, load_kit(KITS / "server", "server"), address, Path("run"), device="cpu", watch=watch)
    return found


def _echoing_site(name: str, address: str) -> None:
    kit, outbox = load_kit(KITS / name, "site"), SimpleQueue()
    channel = rpc.secure_channel(address, rpc.ssl_channel_credentials(kit.ca_pem, kit.key_pem, kit.cert_pem))
    for message in channel.stream_stream("/bare/Echo")(iter(outbox.get, None), wait_for_ready=True):
        outbox.put(message)


def echo(laps: Laps) -> None:
    """The same bytes to each site and back, on a stream with mutual TLS, and nothing else."""
    address, message = _start_sites(laps, SITES, _echoing_site), np.random.default_rng(0).bytes(4 * WEIGHTS)
    kit, joined, replies = load_kit(KITS / "server", "server"), SimpleQueue(), SimpleQueue()

    def stream(incoming: Iterator[bytes], _: object) -> Iterator[bytes]:
        joined.put(outbox := SimpleQueue())
        for request in iter(outbox.get, None):
            yield request
            replies.put(next(incoming))

    methods = {"Echo": rpc.stream_stream_rpc_method_handler(stream)}
    server = rpc.server(ThreadPoolExecutor(SITES), [rpc.method_handlers_generic_handler("bare", methods)])
    server.add_secure_port(
        address, rpc.ssl_server_credentials([(kit.key_pem, kit.cert_pem)], kit.ca_pem, True)
    )
    server.start()
    outboxes = [joined.get() for _ in range(SITES)]
    for _ in range(laps.rounds):
        for outbox in outboxes:
            outbox.put(message)
        assert all(len(replies.get()) == len(message) for _ in outboxes)
        laps.lap()


# A turn has to be long enough to hold its share of the checkpoints, which come twice a second.
_OURS = Entry("wire:ours", {"sites": SITES, "model": "mlp"}, length=60)


def grpc() -> Iterator[Line]:
    own, bare = race({"ours": _OURS, "echo": Entry("wire:echo")}, turns=12, length=150).values()
    yield costlier("No-op round over gRPC", own.cpu, "bare echo", bare.cpu, 3)
    yield costlier("No-op round over gRPC, by the clock", own.wall, "bare echo", bare.wall, 3)


def superlink() -> Iterator[Line]:
    runtime = Entry("superlink:no_op", {"sites": SITES, "weights": WEIGHTS}, "flower")
    own, flower = race({"ours": _OURS, "Flower": runtime}, turns=2, length=1).values()
    yield faster("No-op round", own.cpu, "Flower's SuperLink", flower.cpu)
    yield faster("No-op round, by the clock", own.wall, "Flower's SuperLink", flower.wall)


def memory() -> Iterator[Line]:
    """Met if four times the sites take less than one more update; holding them all would take fifteen."""
    few, many = (
        race({"ours": Entry("wire:ours", {"sites": sites, "model": "resnet18"})}, turns=1, length=1)["ours"]
        for sites in (5, 20)
    )
    more = many.found["peak"] - few.found["peak"]
    yield Line(
        f"Server's peak memory, 20 sites × {many.found['update']:.0f} MB",
        f"{many.found['peak']:.0f} MB",
        f"5 sites: {few.found['peak']:.0f} MB",
        f"{more / 15:+.1f} MB a site",
        "no growth",
        more < many.found["update"],
    )
