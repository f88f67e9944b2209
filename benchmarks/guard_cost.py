"""What the guard costs a job: the same seeds with it and without it.

    python benchmarks/guard_cost.py JOB ... [--methods auto,fedavg] [--seeds 3] [--set KEY=VALUE]

It prints a Markdown table. The difference is in balanced accuracy, paired by seed, with a 95% interval.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats

import unskew

SCORES = ("accuracy", "balanced_accuracy", "auc", "brier")


def scores(path: Path, keys: list[str], seeds: int) -> np.ndarray:
    """[seeds, SCORES]"""
    found = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            job = unskew.Job.load(path, [*keys, f"seed={seed}", "evaluate_every=1000000"])
            result = unskew.simulate(job, Path(folder, "run"), report=False)
        found.append([result.get(key) for key in SCORES])
    return np.array(found, float)


def cell(found: np.ndarray) -> str:
    accuracy, balanced, auc, brier = found.mean(0)
    return f"{100 * accuracy:.1f}, {100 * balanced:.1f}, {brier:.3f}" + f", {auc:.4f}" * (not np.isnan(auc))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="+", type=Path, metavar="JOB")
    parser.add_argument("--methods", default="auto")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("Each score is accuracy, balanced accuracy, Brier score and, for two classes, AUC.\n")
    print("| Job | Method | Guarded | Without | Difference |", "|---" * 5 + "|", sep="\n")
    for path in args.jobs:
        for method in args.methods.split(","):
            guarded, plain = (
                scores(path, [*args.set, f"method.name={method}", f"privacy.guard={guard}"], args.seeds)
                for guard in ("true", "false")
            )
            gaps = 100 * (guarded - plain)[:, 1]
            reach = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps) if len(gaps) > 1 else np.nan
            gap = f"{gaps.mean():+.1f} ± {reach:.1f}"
            print(f"| {path.stem} | {method} | {cell(guarded)} | {cell(plain)} | {gap} |", flush=True)


if __name__ == "__main__":
    main()
