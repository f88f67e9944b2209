"""The gauntlet: `auto` beside pooled training and the best published method, under eight kinds of skew.

    python benchmarks/gauntlet.py [ROW ...] [--entries auto,pooled] [--seeds 3] [--out runs/gauntlet]

It prints a Markdown table. Finished runs in --out are reused, so it can be stopped, and widened later.
"""

import argparse
import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev

from unskew import Job
from unskew.comparison import compare

JOBS = Path(__file__).with_name("gauntlet_jobs")
ATTACKS = ("sign-flip", "foe-tuned", "alie-tuned", "label-flip", "mimic")
ENTRIES = ("auto", "stealth", "pooled", "pooled-muon", "published")
MUON = "optimizer.name=muon:optimizer.lr=1:schedule=linear:clip=0:weight_decay=0"


@dataclass(frozen=True)
class Row:
    published: str
    batch: int = 2000  # of pooled Muon, which then takes about 300 steps
    rate: float = 0.017  # likewise; less where labels are wrong
    pooled: str = "pooled"


WOLA = "wola:rounds=1500"
ROWS = {
    "one-class": Row("stratify"),
    "dirichlet": Row("scaffold"),
    "long-tail": Row("fedwcm", 500, pooled="pooled:objective=balanced"),
    "label-noise": Row("fedbss", rate=0.005),
    "rotations": Row("fedavg"),
    "two-classes-attacked": Row(WOLA),
    "dirichlet-attacked": Row(WOLA),
    "everything": Row(WOLA, 800, 0.005),
}


def run(name, method, out, args, seeds, overrides=()):
    """One method's entry of compare.json."""
    job = Job.load(JOBS / f"{name}.toml", ["evaluate_every=1000000", *overrides])
    found = compare(job, [method], args.out / name / out, seeds=seeds, yardsticks=(), jobs=args.jobs)
    return found["methods"][method]


def under_worst(name, method, args):
    """Every attack with the first seed, and the one that hurts most with all."""
    if not Job.load(JOBS / f"{name}.toml").simulation.attackers:
        return run(name, method, "plain", args, args.seeds), ""

    def under(attack, seeds):
        return run(name, method, attack, args, seeds, [f"simulation.attack={attack}"])

    first = {attack: points(under(attack, 1))[0] for attack in args.attacks.split(",")}
    worst = min(first, key=first.get)
    return under(worst, args.seeds), f"{worst}; the mildest, with one seed: {max(first.values()):.1f}"


def points(entry):
    """Balanced accuracy by seed. A run that broke counts as zero."""
    return [100 * (share or 0) for share in entry["balanced_accuracy"]]


def score(entry):
    found = points(entry)
    return f"{mean(found):.1f}" + (f" ± {stdev(found):.1f}" if len(found) > 1 else "")


def cost(entry):
    runs = zip(entry["rounds"], entry["bytes_up"], entry["bytes_down"], strict=True)
    done = [(rounds, up + down) for rounds, up, down in runs if rounds is not None]
    return f"{mean(r for r, _ in done):,.0f}, {mean(b for _, b in done) / 1e9:.3g} GB" if done else "failed"


def line(name, entry, args):
    row, attack = ROWS[name], ""
    if entry == "stealth":
        found = run(name, "auto", entry, args, 1, ["simulation.attack=stealth"])
    elif entry.startswith("pooled"):
        muon = f":{MUON}:batch_size={row.batch}:lr={row.rate}" * (entry == "pooled-muon")
        found = run(name, row.pooled + muon, "plain", args, args.seeds)
    else:
        found, attack = under_worst(name, "auto" if entry == "auto" else row.published, args)
    return f"| {name} | {entry} | {score(found)} | {cost(found)} | {attack} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    parser.add_argument("--entries", default=",".join(ENTRIES))
    parser.add_argument("--attacks", default=",".join(ATTACKS), help="those among which the worst is found")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, help="runs at a time; default: one per core")
    parser.add_argument("--out", type=Path, default=Path("runs/gauntlet"))
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no row {', '.join(sorted(unknown))}; choose from {', '.join(ROWS)}")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    print("| Row | Entry | Balanced accuracy | Rounds, sent | Worst attack |", "|---" * 5 + "|", sep="\n")
    for name in args.rows or ROWS:
        attacked = Job.load(JOBS / f"{name}.toml").simulation.attackers
        for entry in (entry for entry in args.entries.split(",") if attacked or entry != "stealth"):
            print(line(name, entry, args), flush=True)


if __name__ == "__main__":
    main()
