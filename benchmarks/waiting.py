"""Adult's trees over slow links, beside the last release's: real processes, by the clock. Linux only.

    python benchmarks/waiting.py FOLDER

FOLDER holds adult.data and adult.test (https://doi.org/10.24432/C5XW20). The two federations run at the same
time, so both meet the same load until one ends. On a busy machine the other then gets faster, so the last
line gives their pace while both ran. The release comes from git's history.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
from lines import HEAD, Line, costlier
from slow_link import links_to
from turns import family_cpu

ROOT, RELEASE = Path(__file__).resolve().parents[1], "67b17a1"
MEGABITS, ROUND_TRIP = 100, 0.1


def federate(split: Path) -> dict:
    """In the current folder, with whichever unskew is on the path."""
    from unskew import Job
    from unskew.client.join import join
    from unskew.client.policy import Policy
    from unskew.kits.kit import load_kit
    from unskew.kits.provision import provision
    from unskew.server.serve import serve

    def site(name: str, address: str) -> None:
        kit, data = load_kit(Path("kits", name), "site"), str(split / files[name])
        join(kit, address, data, Path(name), Policy(device="cpu"), proxy="", alone=False, report=False)

    files = json.loads((split / "split.json").read_text())["sites"]
    provision(Path("kits"), "127.0.0.1", list(files))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, address in zip(files, links_to(port, len(files), MEGABITS, ROUND_TRIP), strict=True):
        multiprocessing.get_context("fork").Process(target=site, args=(name, address), daemon=True).start()
    job, kit, began = Job.load(split / "job.toml"), load_kit(Path("kits/server"), "server"), time.monotonic()
    result = serve(job, kit, f"127.0.0.1:{port}", Path("run"), device="cpu")
    return result | {"clock": time.monotonic() - began, "cpu": family_cpu()}


def start(source: Path, folder: Path, *arguments: str) -> subprocess.Popen:
    folder.mkdir(exist_ok=True)
    env = os.environ | peers.SETTINGS | {"PYTHONPATH": str(source / "src"), "XDG_STATE_HOME": str(folder)}
    return subprocess.Popen([sys.executable, *arguments], cwd=folder, env=env, stdout=subprocess.PIPE)


def done_by(metrics: Path, seconds: float) -> float:
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return max(line["exchanges"] for line in lines if line["seconds"] <= seconds) / lines[-1]["exchanges"]


def main(data: Path, work: Path) -> None:
    (old := work / "release").mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=old, check=True)
    for file in ROOT / "examples" / "adult.toml", data / "adult.data", data / "adult.test":
        shutil.copy(file, work)
    start(old, work, "-m", "unskew", "split", "adult.toml", "--out", "split").communicate()
    own = str(Path(__file__).resolve()), "--federate", str(work / "split")
    runs = [start(source, work / name, *own) for source, name in ((ROOT, "ours"), (old, "theirs"))]
    ours, theirs = (json.loads(run.communicate()[0]) for run in runs)
    print(HEAD, costlier("Adult's trees, by the clock", ours["clock"], "0.2", theirs["clock"], 0.6), sep="\n")
    for key in "exchanges", "rounds", "auc", "cpu":
        print(Line(key, f"{ours[key]:.4g}", f"{theirs[key]:.4g}", ""))
    share = done_by(work / "theirs" / "run" / "metrics.jsonl", ours["seconds"])
    print(Line("Of the release's exchanges, done when ours ended", "", f"{share:.2f}", ""))
    print(f"\nAt a load average of {os.getloadavg()[1]:.1f}, on {len(os.sched_getaffinity(0))} cores.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--federate", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.federate:
        print(json.dumps(federate(given.folder)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(given.folder, Path(scratch))
