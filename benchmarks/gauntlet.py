"""The gauntlet: `auto` beside pooled training and the best published method, under eight kinds of skew.

    python benchmarks/gauntlet.py [ROW ...] [--seeds 3] [--out runs/gauntlet]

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
SCREENING_ROUNDS = 100


@dataclass(frozen=True)
class Row:
    rival: str
    goal: float  # points behind pooled
    pooled: str = "pooled:passes=10"


ROWS = {
    "one-class": Row("stratify", 1),
    "dirichlet": Row("scaffold", 1),
    "long-tail": Row("fedwcm", 1, "pooled:passes=10:objective=balanced"),
    "label-noise": Row("fedbss", 1),
    "rotations": Row("fedavg", 1),
    "two-classes-attacked": Row("wola", 2),
    "dirichlet-attacked": Row("wola", 2),
    "everything": Row("wola", 3),
}


def run(name, method, out, args, seeds, overrides=()):
    """One method's entry of compare.json."""
    job = Job.load(JOBS / f"{name}.toml", ["evaluate_every=1000000", *overrides])
    found = compare(job, [method], args.out / name / out, seeds=seeds, yardsticks=(), jobs=args.jobs)
    return found["methods"][method]


def worst_attack(name, method, args):
    """The attack that hurts this method most in one short run."""
    job = Job.load(JOBS / f"{name}.toml", ["evaluate_every=1000000", f"rounds={SCREENING_ROUNDS}"])
    vary, out = f"simulation.attack={','.join(ATTACKS)}", args.out / name / "screening"
    found = compare(job, [method], out, seeds=1, vary=vary, yardsticks=(), jobs=args.jobs)
    return found["methods"][method]["worst_attack"]


def under_worst(name, method, args):
    if not Job.load(JOBS / f"{name}.toml").simulation.attackers:
        return run(name, method, "plain", args, args.seeds), ""
    attack = worst_attack(name, method, args)
    return run(name, method, attack, args, args.seeds, [f"simulation.attack={attack}"]), f" ({attack})"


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


def line(name, args):
    row = ROWS[name]
    pooled = run(name, row.pooled, "plain", args, args.seeds)
    (auto, attack), (rival, rivals_attack) = (
        under_worst(name, method, args) for method in ("auto", row.rival)
    )
    behind = mean(points(pooled)) - mean(points(auto))
    cells = [name, score(pooled), score(auto) + attack, f"{behind:.1f} (goal {row.goal:g})", cost(auto)]
    return "| " + " | ".join([*cells, f"`{row.rival}` {score(rival)}{rivals_attack}", cost(rival)]) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, help="runs at a time; default: one per core")
    parser.add_argument("--out", type=Path, default=Path("runs/gauntlet"))
    args = parser.parse_args()
    if unknown := set(args.rows) - set(ROWS):
        parser.error(f"no row {', '.join(sorted(unknown))}; choose from {', '.join(ROWS)}")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    print("| Row | `pooled` | `auto` | Points behind | Rounds, sent | Published method | Rounds, sent |")
    print("|---" * 7 + "|")
    for name in args.rows or ROWS:
        print(line(name, args), flush=True)


if __name__ == "__main__":
    main()
