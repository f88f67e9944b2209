"""The systemd units: what systemd makes of them, and their commands run as processes."""

import configparser
import re
import shlex
import subprocess
import sys

import pytest
from support.compose_stack import Stack, program
from support.dockerfile import REPO, copy
from support.federation import until
from support.standing_stack import PRIVATE, enrol_three_sites, hand_over, run_job

UNITS, COMMAND = REPO / "systemd", "/opt/unskew/bin/unskew"


def settings(party):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string((UNITS / f"unskew-{party}.service").read_text().replace("\\\n", " "))
    return unit["Service"]


def service(party, home, **variables):
    """As a Stack takes it. Of its folders only the state's can be written, as under ProtectSystem=strict."""
    unit, state = settings(party), f"/var/lib/{settings(party)['StateDirectory']}"
    variables = dict(pair.split("=") for pair in unit["Environment"].split()) | variables
    words = [word for word in shlex.split(unit["ExecStart"]) if word != "$OPTIONS"]
    assert words[0] == COMMAND
    folders = {"etc": "/etc/unskew", "data": "/srv/data", "state": state}
    return {
        "command": [re.sub(r"\$\{(\w+)\}", lambda match: variables[match[1]], word) for word in words[1:]],
        "environment": variables | {"HOME": state},
        "working_dir": unit["WorkingDirectory"],
        "volumes": [
            {"type": "bind", "source": home / name, "target": target, "read_only": target != state}
            for name, target in folders.items()
        ],
    }


@pytest.mark.parametrize("party", ["server", "site"])
def test_systemd_finds_no_fault(party, tmp_path):
    unit = tmp_path / f"unskew-{party}.service"
    unit.write_text((UNITS / unit.name).read_text().replace(COMMAND, sys.executable))
    done = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and "unskew" not in done.stderr, done.stderr


@pytest.mark.slow
def test_the_units_commands_run_a_job_and_exit_as_the_units_expect(tmp_path):
    project, stack = tmp_path / "project", Stack(tmp_path / "host")
    homes = enrol_three_sites(project, kit="etc/kit")
    copy(project / "kits" / "server", project / "etc" / "server")
    for home in (project, *homes.values()):
        copy(UNITS / "policy.toml", home / "etc" / "policy.toml")
        for name in ("data", "state"):
            (home / name).mkdir(exist_ok=True)
    own = {"SERVER": "localhost:8443", "DATA": "/srv/data/our data.npz"}
    server, sites = service("server", project), {name: service("site", homes[name], **own) for name in homes}
    hand_over(project)
    try:
        for name, party in {"server": server, **sites}.items():
            stack.start(name, party)
        until(lambda: "Listening" in stack.log("server"), 300, pause=0.5)
        run_job(stack, project, sites, "/var/lib/unskew/site", PRIVATE)
        assert all((home / "state" / "spent.json").is_file() for home in homes.values())
        for name, process in stack.processes.items():
            process.terminate()
            assert process.wait(120) == settings(name.partition("-")[0]).getint("SuccessExitStatus")
        wrong = stack.start("wrong", service("site", homes["site-0"], **own | {"DATA": "/srv/data/lost.csv"}))
        assert wrong.wait(120) == settings("site").getint("RestartPreventExitStatus")
    finally:
        stack.down()


@pytest.mark.parametrize("party", ["server", "site"])
def test_the_gpus_driver_is_loaded_with_the_privileges_that_the_party_itself_lacks(party):
    prefix, _, command = settings(party)["ExecStartPre"].partition("/")
    assert set(prefix) == {"-", "+"} and "nvidia-modprobe" in command
