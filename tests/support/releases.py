"""Versions of unskew side by side: this one, and the releases taken from git's history."""

import csv
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

RELEASES = {"0.1": "db55095", "0.2": "67b17a1"}
ROOT = Path(__file__).parents[2]
PROGRAMS, STORED = (ROOT / "tests" / "compatibility" / name for name in ("programs", "stored"))
SITES = ("east", "north", "south")
PATIENCE = 300


def until(condition, describe=str):
    end = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < end, f"Gave up waiting.\n{describe()}"
        time.sleep(0.02)
    return found


def read_json(path):
    return json.loads(path.read_text())


def weights(folder):
    """For comparing bit for bit."""
    return {name: array.tobytes() for name, array in load_file(folder / "model.safetensors").items()}


def unpack_release(name, folder):
    """The release's `src`, or None where there is no history."""
    with suppress(FileNotFoundError, subprocess.CalledProcessError):
        archive = subprocess.run(
            ["git", "archive", RELEASES[name]], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
        return folder / "src"
    return None


class Process:
    def __init__(self, pid, log, exit_file):
        self.pid, self._log, self._exit = pid, log, exit_file

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def _code(self):
        return self._exit.read_text()

    def wait(self):
        return int(until(self._code, lambda: self.log))

    def succeed(self):
        assert self.wait() == 0 and "Traceback" not in self.log, self.log
        return self.log

    def says(self, text):
        until(lambda: text in self.log or self._code(), lambda: self.log)
        assert text in self.log, self.log

    def signal(self, number):
        if not self._code():
            os.kill(self.pid, number)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()


class Version:
    """Starts real processes of the unskew in `source`. They are forks, which saves seconds each."""

    def __init__(self, source, scratch):
        environment = {key: value for key, value in os.environ.items() if key.lower() != "https_proxy"}
        self._server = subprocess.Popen(
            [sys.executable, "-P", PROGRAMS / "fork_server.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"},
            text=True,
            process_group=0,
        )
        self._scratch, self._numbers, self._started = scratch, itertools.count(), []

    def start(self, folder, *arguments):
        """A command's arguments, or the name of one of the programs and its own."""
        first, *rest = map(str, arguments)
        argv = [str(PROGRAMS / first), *rest] if first.endswith(".py") else ["unskew", first, *rest]
        number = next(self._numbers)
        log, exit_file = (self._scratch / f"{number}.{kind}" for kind in ("log", "exit"))
        log.touch()
        exit_file.touch()
        order = {"cwd": str(folder), "argv": argv, "log": str(log), "exit": str(exit_file)}
        print(json.dumps(order), file=self._server.stdin, flush=True)
        self._started.append(Process(int(self._server.stdout.readline()), log, exit_file))
        return self._started[-1]

    def run(self, folder, *arguments):
        return self.start(folder, *arguments).succeed()

    def end_processes(self):
        while self._started:
            self._started.pop().signal(signal.SIGKILL)

    def close(self):
        self.end_processes()
        self._server.communicate()


class Deployment:
    """A folder with kits, and a data source for each site. Any version may play any part."""

    def __init__(self, folder, provisioner, suffix=".csv"):
        self.folder, self._suffix = folder, suffix
        provisioner.run(folder, "provision", "--host=127.0.0.1", f"--sites={','.join(SITES)}", "--out=kits")
        while True:  # below the ports of outgoing connections, so that it stays free for a restart
            with (
                suppress(OSError),
                socket.create_server(("127.0.0.1", random.randrange(10_000, 30_000))) as s,
            ):
                self.address = f"127.0.0.1:{s.getsockname()[1]}"
                return

    def serve(self, version, job, *settings, out="run"):
        flags = ["--kit=kits/server", f"--listen={self.address}", f"--out={out}", "--device=cpu"]
        return version.start(self.folder, "serve", job, *flags, *(f"--set={text}" for text in settings))

    def join(self, version, site, out="run", *more):
        flags = [f"--out={out}-{site}", "--device=cpu", "--no-alone", *more]
        return version.start(self.folder, "join", *self._flags(site), *flags)

    def check(self, version, site):
        return version.start(self.folder, "check", *self._flags(site))

    def _flags(self, site):
        return [f"--kit=kits/{site}", f"--server={self.address}", f"--data={site}{self._suffix}"]

    def run(self, server, sites, job, *settings, out="run"):
        """A whole run, with a version for the server and one for each site. Returns the server's log."""
        serving = self.serve(server, job, *settings, out=out)
        serving.says("Listening")
        for process in [self.join(version, site, out) for version, site in zip(sites, SITES, strict=True)]:
            process.succeed()
        return serving.succeed()


def write_data(folder):
    """A table and a folder of images for each site, and a job for each kind. Only `random` is stable."""
    for site in SITES:
        draw = random.Random(site).random
        with (folder / f"{site}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["age", "dose", "ward", "outcome"])
            for row in range(60):
                ill = row % 3 == 0
                dose = "" if row % 11 == 0 else f"{draw() + ill:.2f}"
                table.writerow(
                    [int(40 + 20 * draw() + 9 * ill), dose, "abc"[row % 7 % 3], ("no", "yes")[ill]]
                )
        for number in range(20):
            pixels = np.array([int(150 * draw()) + 100 * (number % 2) for _ in range(192)], np.uint8)
            (home := folder / site / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.reshape(8, 8, 3)).save(home / f"{number:02}.png")
    for name, keys in (("table", 'label = "outcome"'), ("images", "image_size = 8")):
        text = f'rounds = 4\nmethod = "fedavg"\n[model]\nname = "linear"\n[data]\n{keys}\n'
        (folder / f"{name}.toml").write_text(text)
