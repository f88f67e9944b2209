"""Runs a compose file's services as processes, where there is no Docker engine.

As root, each service gets a private mount namespace whose root holds the system, this Python and the
service's own mounts at their real paths, and runs there under its user id and capabilities. Otherwise it
runs as the current user, with the paths in its command rewritten to the folders behind them.
Either way the services share loopback, so their addresses are rewritten to one free port.
"""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.dockerfile import REPO, copy, image_defaults

SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/dev", "/proc", "/sys")
SOURCE = [REPO / name for name in ("src", "server", "client", "strategies", "protos")]
PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin:/usr/sbin:/sbin"


def program(name):
    found = shutil.which(name) or shutil.which(name, path=REPO / ".tools" / "bin")
    return found or pytest.skip(f"needs {name}")


def config(folder, *files, **variables):
    """The project as docker-compose understands it, with `folder` for the checkout."""
    if folder != REPO:
        for path in (*REPO.glob("docker-compose*.yml"), *REPO.glob("docker/*.yml")):
            copy(path, folder / path.relative_to(REPO))
    command = [program("docker-compose"), *(word for file in files for word in ("-f", folder / file))]
    done = subprocess.run(
        [*command, "config", "--format", "json"],
        env={"PATH": PATH, **variables},
        capture_output=True,
        text=True,
    )
    if done.returncode or done.stderr:
        raise ValueError(done.stderr)
    return json.loads(done.stdout.replace("$$", "$"))


@functools.cache
def can_isolate():
    if os.geteuid() or not (shutil.which("unshare") and shutil.which("setpriv")):
        return False
    probe = ["unshare", "--mount", "chroot", "/", "setpriv", "--reuid=1000", "--bounding-set=-all", "true"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def user_variable():
    return {} if can_isolate() else {"UNSKEW_USER": f"{os.getuid()}:{os.getgid()}"}


class Stack:
    """One host's Docker: `folder` holds its volumes and logs."""

    def __init__(self, folder):
        self.folder, self.image, self.processes = folder, image_defaults(), {}
        (folder / "root").mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def up(self, services):
        """Start each service once its dependencies allow, and return the exit codes when all have ended."""
        self.processes, healthy = {}, set()

        def start(name):
            for other, link in services[name].get("depends_on", {}).items():
                if other not in self.processes:
                    start(other)
                if link["condition"] == "service_completed_successfully":
                    assert self.processes[other].wait(300) == 0, self.log(other)
                elif link["condition"] == "service_healthy" and other not in healthy:
                    self.wait_until_healthy(other, services[other])
                    healthy.add(other)
            if name not in self.processes:
                self.start(name, services[name])

        for name in sorted(services, key=lambda name: name == "results"):  # it waits for the whole run
            start(name)
        while any(process.poll() is None for process in self.processes.values()):
            for name, process in self.processes.items():
                assert not process.poll(), self.log(name)
            time.sleep(0.2)
        return {name: process.returncode for name, process in self.processes.items()}

    def start(self, name, service):
        words = [*(service.get("entrypoint") or self.image["entrypoint"]), *service["command"]]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(**self._launch(service, words), stdout=log, stderr=log)
        return self.processes[name]

    def execute(self, service, *words):
        """As `docker compose exec` does."""
        return subprocess.run(**self._launch(service, words), capture_output=True, text=True)

    def wait_until_healthy(self, name, service):
        while self.execute(service, *self.image["healthcheck"]).returncode:
            assert self.processes[name].poll() is None, self.log(name)
            time.sleep(2)

    def log(self, name):
        return f"{name}: {(self.folder / f'{name}.log').read_text()}"

    def volume(self, name):
        return self.folder / "volumes" / name

    def down(self):
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()

    def _mounts(self, service):
        mounts = {}
        for mount in service.get("volumes", []):
            source = self.volume(mount["source"]) if mount["type"] == "volume" else Path(mount["source"])
            if mount.get("bind", {}).get("create_host_path", True):
                source.mkdir(parents=True, exist_ok=True)  # as Docker does, and as root when the test is
            mounts[mount["target"]] = (source, mount.get("read_only", False))
        return mounts

    def _environment(self, service):
        given = {key: value for key, value in service.get("environment", {}).items() if value is not None}
        return {"OMP_NUM_THREADS": "1", **given}

    def _launch(self, service, words):
        mounts = {target: (REPO / source, True) for target, source in self.image["files"].items()}
        mounts |= self._mounts(service)
        env = self.image["environment"] | self._environment(service)
        env |= {"PATH": PATH, "PYTHONPATH": str(REPO / "src")}
        words = [self._on_loopback(word) for word in words]
        home = service.get("working_dir", self.image["working_dir"])
        if can_isolate():
            return {"args": self._isolated(service, words, mounts, home), "env": env}
        mounts |= {"/tmp": (self.folder / "root", False), "/volumes": (self.volume(""), False)}
        targets = re.compile(rf"(?<![\w/.-])({'|'.join(sorted(mounts, key=len, reverse=True))})(?![\w.-])")
        mapped = functools.partial(targets.sub, lambda match: str(mounts[match[0]][0]))
        return {
            "args": [mapped(word) for word in words],
            "env": {key: value if key.endswith("PATH") else mapped(value) for key, value in env.items()},
            "cwd": mounts.get(home, mounts["/tmp"])[0],
        }

    def _on_loopback(self, word):
        word = word.replace("0.0.0.0:8443", "127.0.0.1:8443").replace("server:8443", "localhost:8443")
        return re.sub(r"\b8443\b", str(self.port), word)

    def _isolated(self, service, words, mounts, home):
        root = self.folder / "root"
        system = [
            Path(path) for path in (*SYSTEM, sys.base_prefix, sys.prefix, *SOURCE) if Path(path).exists()
        ]
        steps = [
            ["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", root],
            ["mkdir", "-m", "1777", root / "tmp"],
        ]
        for target, (source, read_only) in ({str(path): (path, False) for path in system} | mounts).items():
            inside = Path(f"{root}{target}")
            steps += [["mkdir", "-p", inside if source.is_dir() else inside.parent]]
            steps += [] if source.is_dir() else [["touch", inside]]
            steps += [["mount", "--rbind", *(["-o", "ro"] * read_only), source, inside]]
        uid, gid = service.get("user", self.image["user"]).split(":")
        kept = "".join(f",+{name.lower()}" for name in service.get("cap_add", []))
        become = [
            "setpriv",
            f"--reuid={uid}",
            f"--regid={gid}",
            "--clear-groups",
            f"--bounding-set=-all{kept}",
        ]
        steps += [
            ["mkdir", "-p", f"{root}{home}"],
            ["exec", "chroot", root, "env", "-C", home, *become, *words],
        ]
        return ["unshare", "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]
