"""A server and three sites in network namespaces of their own, with delay, and one link cut for a while.

    sudo .venv/bin/python scripts/bad_network.py --delay 50 --cut 45

Needs Linux, root and iproute2; for the delay also vde-switch and vde-wirefilter, which work where the kernel
has no netem. The namespaces have no route to anywhere else.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

from rig import Rig, until

SUBNET = "10.77.0"
CLONE_NEWNET = 0x40000000


def enter(namespace: str) -> None:
    with Path("/run/netns", namespace).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"Cannot enter {namespace}")


class Network:
    """Hosts around a bridge, which has a namespace too. All of it ends with `stack`."""

    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self._stack, self._folder = stack, folder
        self._bridges: dict[str, str] = {}
        self._create("switch")
        self._ip("switch", "link add lan up type bridge")

    def add(self, host: str, delay: int = 0) -> Callable[[], None]:
        """Returns what a process calls to move to the host. The first host is SUBNET.1."""
        self._create(host)
        self._ip("switch", f"link add {host} up type veth peer name eth0 netns {_namespace(host)}")
        self._ip(host, f"address add {SUBNET}.{len(self._bridges) + 1}/24 dev eth0", "link set eth0 up")
        self._bridges[host] = self._delayed(host, delay) if delay else "lan"
        self.plug(host, connected=True)
        return partial(enter, _namespace(host))

    def plug(self, host: str, *, connected: bool) -> None:
        """Packets vanish, and neither end is told."""
        self._ip(
            "switch", f"link set {host} " + (f"master {self._bridges[host]}" if connected else "nomaster")
        )

    def _delayed(self, host: str, milliseconds: int) -> str:
        """A bridge from which packets reach the main one late, each way."""
        bridge, near, far, hub = f"{host}-br", f"{host}-a", f"{host}-b", self._folder / f"{host}.hub"
        self._ip("switch", f"link add {bridge} up type bridge")
        for tap, master in ((near, bridge), (far, "lan")):
            self._ip("switch", f"tuntap add {tap} mode tap", f"link set {tap} up master {master}")
        self._daemon("vde_switch", "--hub", "--tap", near, "--sock", str(hub))
        until((hub / "ctl").exists)
        self._daemon("wirefilter", "-v", f"{hub}:tap://{far}", "-d", str(milliseconds))
        return bridge

    def _daemon(self, *command: str) -> None:
        inside = ["ip", "netns", "exec", _namespace("switch"), *command]
        process = subprocess.Popen(inside, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _create(self, host: str) -> None:
        subprocess.run(["ip", "netns", "add", _namespace(host)], check=True)
        self._stack.callback(subprocess.run, ["ip", "netns", "delete", _namespace(host)])

    def _ip(self, host: str, *commands: str) -> None:
        for command in commands:
            subprocess.run(["ip", "-n", _namespace(host), *command.split()], check=True)


def _namespace(host: str) -> str:
    return f"unskew-{os.getpid()}-{host}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=int, default=50, help="milliseconds on each site's link, each way")
    parser.add_argument("--cut", type=float, default=45, help="seconds without site-1's link")
    parser.add_argument("--method", default="stratify")
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    settings = [f"method.name={arguments.method}", f"rounds={arguments.rounds}"]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        network = Network(stack, Path(folder))
        rig = stack.enter_context(Rig(Path(folder), host=f"{SUBNET}.1"))
        names, server = rig.prepare(), rig.serve(*settings, before=network.add("server"))
        sites = [rig.join(name, before=network.add(name, arguments.delay)) for name in names]
        until(lambda: len(rig.metrics()) >= arguments.rounds // 3, rig.logs)
        network.plug("site-1", connected=False)
        time.sleep(arguments.cut)
        stalled = len(rig.metrics())
        network.plug("site-1", connected=True)
        rig.succeed(server, *sites)
        rig.simulate(*settings)
        gap, times = rig.gap("run", "simulated"), [line["seconds"] for line in rig.metrics()]
        steps = [later - earlier for earlier, later in pairwise(times)]
        print(*(line for line in server.log.splitlines() if "site-1" in line), sep="\n")
    print(
        f"{len(times)} rounds in {times[-1]:.0f} s: median {1000 * statistics.median(steps):.0f} ms, longest"
        f" {max(steps):.1f} s (cut in round {stalled + 1}). Largest gap to the simulation's weights: {gap:g}"
    )
    return 0 if gap < 1e-4 and max(steps) > 0.9 * arguments.cut else 1


if __name__ == "__main__":
    sys.exit(main())
