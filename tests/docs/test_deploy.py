"""docs/deploy.md, followed step by step with a folder for each machine."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.federation import free_port, until
from support.pages import FENCE, ROOT, run, shell_blocks

PAGE, SECTION = ROOT / "docs" / "deploy.md", "From nothing to a second job"
SITES = ("north", "south")


@pytest.mark.slow
def test_three_machines_from_nothing_to_a_second_job(tmp_path):
    address = f"localhost:{free_port()}"
    run(shell_blocks(ROOT / "docs" / "first-run.md")[:1], tmp_path)
    steps = [
        re.sub(r"(fl.example.org|0.0.0.0):8443", address, line).replace("fl.example.org", "localhost")
        for block in shell_blocks(PAGE, SECTION)
        for line in block.splitlines()
    ]
    provision, serve, check, join, submit, status, listing, approve, fetch, predict, second = steps
    stack = contextlib.ExitStack()

    def start(machine, line, **words):
        for word, value in (words | {"north": machine}).items():
            line = line.replace(word, value) if word != "north" or machine in SITES else line
        program, *arguments = shlex.split(line)
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=tmp_path / machine,
            env={key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")},
            stdout=subprocess.PIPE,
            stderr=stack.enter_context((tmp_path / f"{machine}.log").open("a")),
            text=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def printed(process):
        said = process.communicate()[0]
        assert process.returncode == 0, [log.read_text() for log in tmp_path.glob("*.log")]
        return said

    def approve_everywhere():
        for site in SITES:
            found = until(lambda site=site: re.search(r"Job hash: (\w+)", printed(start(site, listing))), 300)
            printed(start(site, approve, HASH=found[1]))

    with stack:
        (tmp_path / "trusted").mkdir()
        printed(start("trusted", provision))
        for machine in ("server", "ann", *SITES):
            shutil.copytree(tmp_path / "trusted/kits" / machine, tmp_path / machine / "kits" / machine)
        start("server", serve)
        until(lambda: "Listening" in (tmp_path / "server.log").read_text(), 300)
        for site in SITES:
            shutil.copy(tmp_path / f"{site}.csv", tmp_path / site / "patients.csv")
            printed(start(site, check))
            start(site, join)
        job = next(code for language, code in FENCE.findall(PAGE.read_text("utf-8")) if language == "toml")
        (tmp_path / "ann/job.toml").write_text(job)
        shutil.copy(tmp_path / "new-patients.csv", tmp_path / "ann")
        id_ = printed(start("ann", submit)).strip()
        until(lambda: "waits for north, south: its operator" in printed(start("ann", status)), 300)
        approve_everywhere()
        until(lambda: re.search(f"{id_} +(done|failed)", printed(start("ann", status))), 300)
        printed(start("ann", fetch, ID=id_))
        assert printed(start("ann", predict)).count("\nmalignant,") == 4
        follower = start("ann", second)
        approve_everywhere()
        assert (tmp_path / "south/jobs" / printed(follower).strip() / "model.json").exists()


@pytest.mark.slow
def test_the_cost_beforehand(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    said = run(shell_blocks(PAGE, "Know the cost beforehand"), tmp_path)

    assert "exchanges" in said and "link_seconds" in said and not (tmp_path / "runs").exists()
