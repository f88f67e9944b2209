"""A standing federation on one machine, for endurance.py and tests/deployment/standing."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

import tomli_w
from rig import Party, Rig, sets, until

from unskew.client.operator.remote import Remote
from unskew.errors import RunError
from unskew.job.reading.overrides import overridden, read_table
from unskew.kits.kit import load_kit
from unskew.kits.provision import provision

OPERATOR = "ann"


class StandingRig(Rig):
    """The server's folder is jobs/, and a site's is named after it."""

    def prepare(self, sites: int = 3, **job: Any) -> list[str]:
        names = super().prepare(sites, **job)
        provision(self.kits, operators=[OPERATOR])
        return names

    def stand(self, *more: object) -> Party:
        flags = ["--kit", self.kits / "server", "--listen", self.address, "--out", "jobs", "--device=cpu"]
        server = self.command("serve", "--stay", *flags, *more)
        server.says("Listening on")
        return server

    def site(self, name: str, *more: object, **rules: Any) -> Party:
        """Unless the rules say otherwise, it waits for no approval."""
        return self.join(name, "--stay", "--policy", self.policy(name, **rules), *more)

    def policy(self, name: str, **rules: Any) -> Path:
        (path := self.folder / "policies" / name / "policy.toml").parent.mkdir(parents=True, exist_ok=True)
        (scratch := path.with_suffix(".new")).write_text(tomli_w.dumps({"approve": False} | rules))
        return scratch.replace(path)

    def operate(self, *arguments: object, kit: object = OPERATOR) -> Party:
        return self.command(*arguments, "--kit", self.kits / str(kit), "--server", self.address)

    def submit(self, *settings: str, more: tuple[object, ...] = (), job: Path | None = None) -> str:
        self.succeed(party := self.operate("submit", job or self.data / "job.toml", *sets(settings), *more))
        return next(line for line in party.log.splitlines() if " " not in line)

    def enqueue(self, *settings: str) -> str:
        """The same without a process, for a job that carries no files."""
        from unskew.client.operator.submission import training
        from unskew.job import Job

        table = overridden(read_table(self.data / "job.toml"), settings)
        return self.remote.submit(*training(Job.from_table(table, self.data), (), 1, ()))

    @property
    def remote(self) -> Remote:
        return Remote(load_kit(self.kits / OPERATOR, "operator"), self.address, "")

    def status(self, id_: str) -> dict[str, Any]:
        """Empty while the server is down."""
        try:
            return self.remote.status(id_)["jobs"][0]
        except RunError:
            return {}

    def when(self, id_: str, condition: Any) -> dict[str, Any]:
        """The job's status once it meets the condition, or has ended."""

        def look() -> dict[str, Any] | None:
            time.sleep(0.1)
            return job if (job := self.status(id_)) and (job["ended"] or condition(job)) else None

        return until(look, lambda: f"{json.dumps(self.status(id_))}\n{self.logs()}")

    def ended(self, id_: str, state: str = "done") -> dict[str, Any]:
        if (job := self.when(id_, lambda job: False))["state"] != state:
            raise RuntimeError(f"Job {id_} is {job['state']}, not {state}: {job['reason']}\n{self.logs()}")
        return job
