"""A large model, many sites, or many rounds, over real sockets, with what the server uses. Linux only.

python scripts/scale.py model --size 600     # megabytes
python scripts/scale.py sites --size 200
python scripts/scale.py rounds --size 500
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from rig import Party, Rig

WIDE = """from torch import nn


def build(input_shape, n_classes):
    layers = [nn.Linear(64, {0}), nn.ReLU(), nn.Linear({0}, {0}), nn.ReLU(), nn.Linear({0}, n_classes)]
    return nn.Sequential(nn.Flatten(), *layers)
"""
SITES_PER_PROCESS = 50
STEADY_SITES = 20  # in the run of many rounds


def prepare_wide(rig: Rig, sites: int, megabytes: float) -> list[str]:
    """Digits, and an MLP of at least this size that each site trains for one step a round."""
    (rig.folder / "wide.py").write_text(WIDE.format(math.ceil(math.sqrt(megabytes * 1e6 / 4))))
    return rig.prepare(
        sites, model={"name": "wide:build"}, method={"name": "fedavg"}, train={"batch_size": 1000}
    )


def host_sites(rig_kits: Path, server: str, files: dict[str, Path]) -> None:
    """Several sites in one process, each on a thread with its own kit, connection and folder."""
    from unskew.client.join import join
    from unskew.client.policy import Policy
    from unskew.kits.kit import load_kit

    def run(site: str) -> None:
        kit, policy = load_kit(rig_kits / site, "site"), Policy(allow=("wide:build",), device="cpu")
        join(kit, server, str(files[site]), Path(site), policy, proxy="", alone=False, report=False)

    with ThreadPoolExecutor(len(files)) as pool:
        list(pool.map(run, files))


def start_hosts(rig: Rig, names: list[str]) -> list[Party]:
    groups = [names[start : start + SITES_PER_PROCESS] for start in range(0, len(names), SITES_PER_PROCESS)]
    return [
        rig.start("sites", host_sites, rig.kits, rig.address, {site: rig.file_of(site) for site in group})
        for group in groups
    ]


def watch(rig: Rig, parties: list[Party]) -> list[tuple[int, list[dict[str, float]]]]:
    """Until the parties end: the rounds done, and what each uses, five times a second."""
    samples = []
    while all(party.alive for party in parties):
        with suppress(OSError):  # one has just ended
            samples.append((len(rig.metrics()), [party.usage() for party in parties]))
        time.sleep(0.2)
    rig.succeed(*reversed(parties))
    return samples


def large_model(rig: Rig, megabytes: int) -> bool:
    names = prepare_wide(rig, 2, megabytes)
    parties = [rig.serve("rounds=1"), *(rig.join(s, "--allow=wide:build", "--min-sites=2") for s in names)]
    samples, result = watch(rig, parties), rig.result()
    server, *sites = (max(usage[i]["peak"] for _, usage in samples) for i in range(len(parties)))
    size = (rig.folder / "run" / "model.safetensors").stat().st_size / 1e6
    print(
        f"A {size:.0f} MB model, 2 sites: the round took {rig.metrics()[0]['seconds']:.0f} s, with"
        f" {result['bytes_up'] / 1e6:,.0f} MB up."
        f" Peak memory: server {server:,.0f} MB, site {max(sites):,.0f} MB"
    )
    return size >= megabytes and rig.metrics()[0]["sites"] == names and rig.gap("run", names[0]) == 0


def many_sites(rig: Rig, count: int) -> bool:
    names = rig.prepare(count, model={"name": "mlp"}, method={"name": "fedavg"}, simulation={"split": "iid"})
    began = time.monotonic()
    samples = watch(rig, [rig.serve("rounds=20"), *start_hosts(rig, names)])
    lines, most = (
        rig.metrics(),
        {key: max(u[0][key] for _, u in samples) for key in ("peak", "threads", "files")},
    )
    step = statistics.median(b["seconds"] - a["seconds"] for a, b in pairwise(lines))
    print(
        f"{count} sites, {len(lines)} rounds: {time.monotonic() - began:.0f} s with the census, median round"
        f" {step:.2f} s."
        f" Server at most: {most['peak']:.0f} MB, {most['threads']} threads, {most['files']} files"
    )
    return all(len(line["sites"]) == count for line in lines) and not rig.result()["rejected"]


def many_rounds(rig: Rig, rounds: int) -> bool:
    names = prepare_wide(rig, STEADY_SITES, 1)
    samples = watch(rig, [rig.serve(f"rounds={rounds}"), *start_hosts(rig, names)])
    print(f"{STEADY_SITES} sites, a 1 MB model, {rounds} rounds. The server's medians:")
    fifths = []
    for start, end in pairwise(max(20, fifth * rounds // 5) for fifth in range(6)):
        if seen := [usage[0] for done, usage in samples if start <= done < end]:
            fifths.append(used := {key: statistics.median(u[key] for u in seen) for key in seen[0]})
            print(
                f"  rounds {start}-{end}: "
                + "{memory:.0f} MB, {threads:g} threads, {files:g} files".format(**used)
            )
    allowed = {"memory": 20, "threads": 5, "files": 2}  # one leak a round would add hundreds
    return all(fifths[-1][key] - fifths[0][key] <= most for key, most in allowed.items())


CASES = {"model": (large_model, 600), "sites": (many_sites, 200), "rounds": (many_rounds, 500)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--size", type=int)
    arguments = parser.parse_args()
    case, size = CASES[arguments.case]
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        return 0 if case(rig, arguments.size or size) else 1


if __name__ == "__main__":
    sys.exit(main())
