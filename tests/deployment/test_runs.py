"""A deployed run is its simulation: `split`, `provision`, one `serve` and three `join`."""

import csv
import hashlib
import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from rig import Rig, until
from support.puppets import SITES, When, hold, puppet, release

slow = pytest.mark.slow
BATCH_NORM = ["model.name=cnn", "model.norm=batch"]


@pytest.mark.parametrize(
    "settings",
    [
        ["method.name=stratify", "passes=1", "train.batch_size=50"],
        ["method.name=fedavg", "rounds=5"],
        ["method.name=stratify", "rounds=4", *BATCH_NORM],
        ["method.name=fedavg", "rounds=2", "method.refit=true"],
        ["method.name=strata", "rounds=8", "method.tolerate=1"],
        ["method.name=auto", "passes=1"],
        pytest.param(["method.name=fedavgm", "rounds=3", *BATCH_NORM], marks=slow),
        pytest.param(["method.name=fedwcm", "rounds=4", "train.sites_per_round=2"], marks=slow),
        pytest.param(["method.name=scaffold", "rounds=4", "train.compression=int8"], marks=slow),
        pytest.param(["method.name=sfl", "rounds=7"], marks=slow),
        pytest.param(["method.name=stratify-relay", "rounds=20"], marks=slow),
        pytest.param(["method.name=fedbss", "rounds=4"], marks=slow),
        pytest.param(["method.name=fedgrab", "rounds=4", "method.corrections=dynamic"], marks=slow),
        pytest.param(["method.name=balancefl", "rounds=4", "method.corrections=cross-round"], marks=slow),
        pytest.param(["method.name=fedtan", "rounds=3", *BATCH_NORM], marks=slow),
        pytest.param(["method.name=inco", "rounds=1", "model.name=resnet18"], marks=slow),
    ],
    ids=lambda settings: "-".join(setting.split("=")[1] for setting in settings),
)
def test_a_deployed_run_has_the_weights_of_its_simulation(rig, settings):
    parties = [rig.serve(*settings), *map(rig.join, SITES)]
    rig.simulate(*settings)
    rig.succeed(*parties)
    assert rig.gap("run", "simulated") < 1e-4
    assert [rig.gap("run", site) for site in SITES] == [0, 0, 0]
    assert rig.result()["rejected"] == {}
    assert [line["sites"] for line in rig.metrics()] == [line["sites"] for line in rig.metrics("simulated")]


def test_every_site_can_predict_and_has_an_audit_and_a_finished_run_is_left_alone(rig):
    settings = ["method.name=fedavg", "rounds=3"]
    rig.succeed(rig.serve(*settings), *map(rig.join, SITES))
    sheets = [rig.run("predict", folder, rig.data / "test.npz") for folder in ["run", *SITES]]
    assert len(set(sheets)) == 1
    scored = json.loads(rig.run("evaluate", "site-0", rig.data / "test.npz"))
    assert scored["accuracy"] == pytest.approx(rig.result()["accuracy"])
    assert len(list(csv.DictReader(sheets[0].splitlines()))) == rig.result()["rows"]

    audit = [json.loads(line) for line in (rig.folder / "site-1/audit.jsonl").read_text().splitlines()]
    updates = [entry for entry in audit if entry["kind"] == "train.epochs"]
    assert len({entry["sha256"] for entry in updates}) == 3
    assert all(entry["bytes"] > 4 * (64 * 10 + 10) for entry in updates)
    assert {entry["job"] for entry in audit[1:]} == {
        json.loads((rig.folder / "run/run.json").read_text())["job_hash"]
    }

    before = digests(rig.folder / "run")
    again = [rig.serve(*settings), rig.join("site-0")]
    rig.succeed(*again)
    assert all("already holds" in party.log for party in again)
    for party, cause in [
        (rig.serve("method.name=fedavg", "rounds=4"), "holds another job"),
        (rig.serve(*settings, out="logs"), "holds other files"),
        (rig.join("site-0", "--out=site-1"), "the folder of the site site-1"),
        (rig.join("site-0", "--out=run"), "holds other files"),
    ]:
        assert party.wait() == 2 and cause in party.log
    assert digests(rig.folder / "run") == before


def digests(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_in_use_and_a_wrong_kit_are_refused(rig):
    rig.serve().says("Waiting: 0 of the 3 sites needed are here; missing: site-0, site-1, site-2")
    for party, cause in [
        (rig.serve(), "Another unskew process is using"),
        (rig.serve(out="other"), "the port is in use"),
        (rig.join("site-0", "--kit", rig.kits / "server"), "needs a site kit"),
        (rig.join("site-0", "--data=nowhere.npz"), "does not exist"),
        (rig.command("serve", rig.data / "job.toml", "--kit", rig.kits / "site-0"), "needs a server kit"),
    ]:
        assert party.wait() == 2 and cause in party.log and "Traceback" not in party.log


@slow
def test_the_server_listens_under_another_name_than_its_certificates(tmp_path, homes):
    with Rig(tmp_path, homes(3)) as rig:
        port = rig.address.rpartition(":")[2]
        rig.address = f"localhost:{port}"
        server = rig.serve()
        server.says("Listening")
        wrong = rig.join("site-0")
        assert wrong.wait() == 2 and "localhost" in wrong.log and "127.0.0.1" in wrong.log
        rig.join("site-0", f"--server=127.0.0.1:{port}")
        server.says("site-0 joined")


@slow
def test_the_order_of_arrival_changes_nothing(rig):
    settings = ["method.name=fedavg", "rounds=2"]
    server, first = rig.serve(*settings), puppet(rig, "site-0", When(hold, 1))
    others = [rig.join(site) for site in SITES[1:]]
    first.says("holding")
    audits = [rig.folder / site / "audit.jsonl" for site in SITES[1:]]
    until(lambda: all("train.epochs" in audit.read_text() for audit in audits))
    release(rig, first)
    rig.simulate(*settings)
    rig.succeed(server, *others)
    assert rig.gap("run", "simulated") == 0


@pytest.mark.slow
def test_simulate_processes_equals_the_simulation_in_one(rig):
    settings = ["method.name=fedavg", "rounds=3", "simulation.sites=2"]
    job = rig.data.parent / "job.toml"
    rig.run("simulate", job, "--processes", "--device=cpu", "--out=run", *(f"--set={s}" for s in settings))
    rig.simulate(*settings)
    assert rig.gap("run", "simulated") < 1e-4
    assert rig.gap("run", "run/sites/site-1") == 0
    assert tomllib.loads((rig.folder / "run/job.toml").read_text())["data"]["source"] == "digits"
    assert not list((rig.folder / "run").rglob("*.pem"))


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_simulate_processes_leaves_no_process_behind_and_resumes(rig, number):
    settings = ["method.name=wola", "rounds=1500", "simulation.sites=2"]
    command = [sys.executable, "-m", "unskew", "simulate", rig.data.parent / "job.toml", "--processes"]
    command += ["--device=cpu", "--out=run", *(f"--set={s}" for s in settings)]
    with subprocess.Popen(command, cwd=rig.folder, stderr=subprocess.PIPE, start_new_session=True) as process:
        until(lambda: rig.metrics() or process.poll() is not None)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.killpg(process.pid, number)  # as a terminal does
        said = process.communicate()[1].decode()
    assert len(children) == 2
    until(lambda: not any(Path(f"/proc/{child}/cwd").exists() for child in children))
    assert "Traceback" not in said and process.returncode == (130 if number == signal.SIGINT else -number)
    assert "Resuming" in rig.run(*command[3:])
    rig.simulate(*settings)
    assert rig.gap("run", "simulated") < 1e-4
