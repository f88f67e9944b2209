"""The example apps under `flwr run`: on a real SuperLink with SuperNodes, and on Ray. All on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support.federation import free_port, in_thread
from support.flower_apps import example, first_weights, gap, simulated
from support.flower_jobs import EXAMPLES, JOB, Deployment, distance_from_simulation

from unskew import Job
from unskew.base.store import FolderStore
from unskew.kits.provision import provision

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


class Runtime:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.port = folder, stack, free_port()
        home = folder / "home"
        home.mkdir()
        link = f'here = {{ address = "127.0.0.1:{self.port}", insecure = true }}'
        (home / "config.toml").write_text(f'[superlink]\ndefault = "here"\n{link}\n')
        # Without this file Ray asks the clouds' metadata addresses where it is, even with its statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(home),
            "FLWR_HOME": str(home),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
            "RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)),
        }

    def daemon(self, name, port, *flags):
        log = self.stack.enter_context((self.folder / f"{name}-{port}.log").open("wb"))
        command = [name, "--insecure", "--host=127.0.0.1", f"--port={port}", *flags]
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=self.environment, cwd=self.folder, start_new_session=True
        )
        self.stack.callback(end, process)
        while True:
            assert process.poll() is None, Path(log.name).read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return process
            time.sleep(0.5)

    def superlink(self, *flags):
        self.daemon("flower-superlink", self.port, "--disable-runtime-dependency-installation", *flags)

    def supernode(self, config):
        flags = f"--superlink=127.0.0.1:{self.port}", f"--node-config={pairs(config)}"
        return self.daemon("flower-supernode", free_port(), *flags)

    def run(self, app, config, *flags):
        command = ["flwr", "run", EXAMPLES / app, "here", "--stream", f"--run-config={pairs(config)}", *flags]
        with (self.folder / f"{app}.log").open("w+") as log:
            subprocess.run(command, stdout=log, stderr=log, env=self.environment, check=False)
        return Path(log.name).read_text()


def pairs(config):
    return " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())


def end(process):
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(30)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def runtime(tmp_path):
    with ExitStack() as stack:
        yield Runtime(tmp_path, stack)


def test_fedwcm_on_three_supernodes_matches_its_simulation_though_one_is_killed(runtime, tmp_path):
    deployment = Deployment(tmp_path)
    runtime.superlink()
    nodes = [runtime.supernode(config) for config in deployment.node_configs]
    running, metrics = (
        in_thread(runtime.run, "superlink", deployment.run_config),
        tmp_path / "run/metrics.jsonl",
    )
    while not (running.done() or (metrics.exists() and metrics.read_text())):
        time.sleep(0.5)
    os.killpg(nodes[0].pid, signal.SIGKILL)
    runtime.supernode(deployment.node_configs[0])
    log = running.result()
    assert log.count("site-0 joined") == 2, log
    assert (tmp_path / "run" / "result.json").exists(), log
    sites = list(tmp_path.glob("site-*/*"))
    assert len(sites) == 3
    distance = distance_from_simulation(deployment.job, tmp_path, tmp_path / "run", *sites)
    print(log, f"Largest difference from the simulation: {distance:g}")
    assert distance < 1e-4


@pytest.mark.skipif(find_spec("ray") is None, reason="needs the `ray` extra")
def test_on_ray_a_job_matches_its_simulation_and_the_stock_example_learns(runtime, tmp_path):
    runtime.superlink("--simulation")
    size = "--federation-config=num-supernodes={} client-resources-num-cpus=1 init-args-num-cpus=1"
    config = {"job": str(JOB), "out": str(tmp_path / "run"), "set": "privacy.guard=false"}
    log = runtime.run("ray", config, size.format(3))
    assert (tmp_path / "run" / "result.json").exists(), log
    distance = distance_from_simulation(Job.load(JOB), tmp_path, tmp_path / "run")
    print(log, f"Largest difference from the simulation: {distance:g}")
    assert distance < 1e-4
    log = runtime.run("stock", {"rounds": 10}, size.format(5))
    assert (found := re.search(r"accuracy ([0-9.]+)%", log)) and float(found[1]) > 85, log


@pytest.mark.skipif(find_spec("ray") is None, reason="needs the `ray` extra")
def test_on_ray_an_app_with_the_mod_needs_no_kits(runtime):
    runtime.superlink("--simulation")
    size = "--federation-config=num-supernodes=3 client-resources-num-cpus=1 init-args-num-cpus=1"
    log = runtime.run("papers", {"method": "fedwcm", "num-server-rounds": 2, "fraction-evaluate": 1.0}, size)
    assert "eval_acc" in log and re.search(r"^0\.\d{4}$", log, re.MULTILINE), log


def test_an_app_with_the_mod_trains_guarded_on_three_supernodes(runtime, tmp_path):
    names = [f"site-{number}" for number in range(3)]
    provision(tmp_path / "kits", "localhost", names)
    runtime.superlink()
    for number, name in enumerate(names):
        paths = {"kit": str(tmp_path / "kits" / name), "out": str(tmp_path / name)}
        runtime.supernode({"partition-id": number, "num-partitions": 3, **paths})
    config = {"method": "fedprox", "kit": str(tmp_path / "kits/server"), "num-server-rounds": 2}
    log = runtime.run("papers", config)
    models = [load_file(path) for path in tmp_path.glob("site-*/*/model.safetensors")]
    assert len(models) == 3 and "The run is guarded" in log, log
    secrets = {state.parts[-3]: FolderStore(state)["secret"] for state in tmp_path.glob("site-*/*/state")}
    app, table = example(), {"method": "fedprox", "rounds": 2, "privacy": {"guard": True}}
    loaders = [app.load_data(number, 3)[0] for number in range(3)]
    expected = simulated(tmp_path, loaders, first_weights(app.Net), table, secrets)
    print(log, f"Largest difference from the simulation: {max(gap(model, expected) for model in models):g}")
    assert max(gap(model, expected) for model in models) < 1e-5
