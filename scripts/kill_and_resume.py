"""Kill the server and a site at random moments, restart each by the same command, and compare the weights.

python scripts/kill_and_resume.py --times 10
"""

from __future__ import annotations

import argparse
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from rig import Party, Rig, until

# Long enough for several checkpoints.
ROUNDS = {"fedavgm": 100, "scaffold": 100, "wola": 300, "stratify": 300}
KILLS = 2  # of the server, and as many of a site, in each run


def broken_run(rig: Rig, sites: list[str], method: str, rng: random.Random) -> Counter[str]:
    """One run to its end. Returns what happened on the way."""
    settings, events = [f"method.name={method}", f"rounds={ROUNDS[method]}"], Counter[str]()
    start = {"server": lambda: rig.serve(*settings)} | {site: lambda s=site: rig.join(s) for site in sites}
    parties = {name: begin() for name, begin in start.items()}
    servers = [parties["server"]]
    victims = [*["server"] * KILLS, *rng.choices(sites, k=KILLS)]
    rng.shuffle(victims)
    for victim, share in zip(victims, sorted(rng.uniform(-0.15, 0.95) for _ in victims), strict=True):
        _reach(rig, parties["server"], share * ROUNDS[method], rng)
        if parties[victim].stop() < 0:  # else it had already finished
            events["servers killed" if victim == "server" else "sites killed"] += 1
            events["kills before round 1"] += not rig.metrics()
            parties[victim] = start[victim]()
            servers += [parties[victim]] * (victim == "server")
    rig.succeed(*parties.values())
    events["resumes past round 0"] += sum(bool(re.search("after round [1-9]", s.log)) for s in servers)
    return events


def _reach(rig: Rig, server: Party, number: float, rng: random.Random) -> None:
    """Wait for a moment in about this round; a negative number is one in the census."""
    if number < 0:
        until(lambda: server.log.count(" joined") >= 3, rig.logs)
        time.sleep(rng.uniform(0, 0.3))
    else:
        metrics = rig.folder / "run" / "metrics.jsonl"
        until(lambda: metrics.exists() and metrics.read_bytes().count(b"\n") >= number, rig.logs)


def trial(home: Rig, sites: list[str], method: str, seed: int) -> Counter[str]:
    with Rig(home.folder / f"{method}-{seed}", home.folder) as rig:
        events = broken_run(rig, sites, method, random.Random(f"{method} {seed}"))
        unbroken = home.folder / method
        same_weights = all(rig.gap(str(unbroken), folder) == 0 for folder in ("run", *sites))
        rounds = [[(line["round"], line["sites"]) for line in rig.metrics(str(f))] for f in ("run", unbroken)]
        events["exact"] += same_weights and rounds[0] == rounds[1] and not rig.result()["rejected"]
    return events


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=10)
    parser.add_argument("--methods", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    arguments, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as home:
        sites = home.prepare()
        for method in arguments.methods:
            server = home.serve(f"method.name={method}", f"rounds={ROUNDS[method]}", out=method)
            home.succeed(server, *[home.join(site, f"--out={method}.{site}") for site in sites])
            events = sum((trial(home, sites, method, seed) for seed in range(arguments.times)), Counter())
            exact = events.pop("exact", 0)
            failures += arguments.times - exact
            details = ", ".join(f"{count} {what}" for what, count in sorted(events.items()))
            print(f"{method}: {exact} of {arguments.times} exact ({details})", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
