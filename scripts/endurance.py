"""A standing server and three standing sites, through random kills or over many jobs.

python scripts/endurance.py kills --seed 0
python scripts/endurance.py jobs --size 50
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rig import Party, until
from standing_rig import StandingRig

SITES = ("site-0", "site-1", "site-2")
CLASSES = '["no", "yes"]'


class Case(NamedTuple):
    state: str
    settings: tuple[str, ...]
    exact: bool = False  # whether it must end with its simulation's weights


CASES = {
    "auto": Case("done", ("rounds=40", "model.name=mlp"), True),
    "fedavg": Case("done", ("rounds=30", "method.name=fedavg"), True),
    "trees": Case("done", ("rounds=8", "model.name=trees"), True),
    "refused by a site": Case("failed", ("rounds=5", "method.name=fedavg", "data.ignore=[]")),
    "private": Case("done", ("privacy.epsilon=3", f"data.classes={CLASSES}", "rounds=15")),
    "failing": Case("failed", ("rounds=5", "method.name=fedavg", "data.label=no such column")),
    "scaffold": Case("done", ("rounds=30", "method.name=scaffold"), True),
    "cancelled": Case("cancelled", ("rounds=1000000", "method.name=fedavg")),
    "masked fedavg": Case(
        "done", ("rounds=15", "method.name=fedavg", "privacy.secure_aggregation=true"), True
    ),
    "stratify": Case("done", ("rounds=60", "method.name=stratify"), True),
}


def prepare(rig: StandingRig) -> None:
    """A table at each site, with a column that one of them will not have used."""
    rng, data = np.random.default_rng(0), rig.data
    data.mkdir()
    for number, site in enumerate(SITES):
        x = rng.normal(number - 1, 1, (300, 4))
        labels = np.where(x[:, 0] * x[:, 1] + x[:, 2] > 0.5, "yes", "no")
        rows = (f"{a:.3f},{b:.3f},{c:.3f},{d:.3f},{y}" for (a, b, c, d), y in zip(x, labels, strict=True))
        (data / f"{site}.csv").write_text("\n".join(["a,b,c,postcode,outcome", *rows]))
    sources = json.dumps([str(data / f"{site}.csv") for site in SITES])
    job = f'[data]\nsource = {sources}\nlabel = "outcome"\nignore = ["postcode"]\n[model]\nname = "linear"\n'
    for folder in data, data.parent:
        (folder / "job.toml").write_text(job)
    rig.run("provision", "--host", rig.host, "--sites", ",".join(SITES), "--operators=ann", "--out", rig.kits)


def kills(rig: StandingRig, seed: int, cases: dict[str, Case] = CASES) -> dict[str, Any]:
    """Queue every case, and kill a party for every few steps that the queue makes."""
    prepare(rig)
    starters: dict[str, Callable[[], Party]] = {site: partial(rig.site, site) for site in SITES}
    starters |= {"site-1": partial(rig.site, "site-1", never=["postcode"]), "server": rig.stand}
    parties = {name: start() for name, start in starters.items()}
    ids = {name: rig.enqueue(*case.settings) for name, case in cases.items()}
    rng, killed, victims = random.Random(seed), Counter[str](), []
    while any(not job["ended"] for job in rig.remote.status()["jobs"]):
        _until_sent(rig, rng.randint(1, 70), ids.get("cancelled"))
        time.sleep(rng.uniform(0, 0.05))
        victims = victims or rng.sample([*starters, "server"], 5)
        if not parties[name := victims.pop()].alive:
            raise RuntimeError(f"{name} ended by itself.\n{rig.logs()}")
        parties[name].stop()
        parties[name] = starters[name]()
        killed[name] += 1
    jobs = {name: rig.status(id_) for name, id_ in ids.items()}
    gaps = {}
    for name in (name for name, case in cases.items() if case.exact and jobs[name]["state"] == "done"):
        rig.simulate(*cases[name].settings, out=f"simulated/{name}")
        gaps[name] = max(rig.gap(f"{out}/{ids[name]}", f"simulated/{name}") for out in ("jobs", *SITES))
    return {
        "kills": dict(killed),
        "states": {name: job["state"] for name, job in jobs.items()},
        "reasons": {name: job["reason"] for name, job in jobs.items() if job["reason"]},
        "gaps": gaps,
        "tracebacks": sum("Traceback" in log.read_text() for log in (rig.folder / "logs").iterdir()),
    }


def _until_sent(rig: StandingRig, more: int, endless: str | None) -> None:
    """By messages and not by seconds, so that a busy machine is killed no more often than an idle one."""

    def sent() -> int:
        return sum(log.read_bytes().count(b"\n") for log in rig.folder.glob("site-0/*/audit.jsonl"))

    def is_time() -> bool:
        jobs = rig.remote.status()["jobs"]
        if any(job["id"] == endless and (job.get("round") or 0) > 3 for job in jobs):
            rig.remote.cancel(endless or "")
        time.sleep(0.03)
        return sent() >= goal or all(job["ended"] for job in jobs)

    goal = sent() + more
    until(is_time, rig.logs)


def jobs(rig: StandingRig, count: int) -> dict[str, Any]:
    """What each party holds when idle after every tenth job, and the pauses between queued jobs."""
    prepare(rig)
    parties = {"server": rig.stand(), "site": [rig.site(site, reruns=count) for site in SITES][-1]}
    usage, pauses = {name: {} for name in parties}, []
    for done in range(10, count + 1, 10):
        methods = ["summed", "fedavg"] * 5
        ids = [rig.enqueue("rounds=2", f"method.name={m}", "model.name=mlp", f"seed={done}") for m in methods]
        batch = [rig.ended(id_) for id_ in ids]
        pauses += [_seconds(a["ended"], b["started"]) for a, b in pairwise(batch)]
        time.sleep(2)
        for name, party in parties.items():
            usage[name][done] = {key: round(value) for key, value in party.usage().items() if key != "peak"}
    return {"usage": usage, "median pause": statistics.median(pauses), "longest pause": max(pauses)}


def _seconds(earlier: str, later: str) -> float:
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["kills", "jobs"])
    parser.add_argument("--seed", type=int, default=0, help="of the kills")
    parser.add_argument("--size", type=int, default=50, help="how many jobs, in tens")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs and the logs")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        StandingRig((arguments.keep or Path(scratch)).absolute()) as rig,
    ):
        found = kills(rig, arguments.seed) if arguments.what == "kills" else jobs(rig, arguments.size)
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
