"""What the guard costs a job: the same seeds with it and without it.

    python benchmarks/guard_cost.py JOB ... [--methods auto,fedavg] [--seeds 3] [--set KEY=VALUE]

It prints a Markdown table. Differences are paired by seed, with a 95% interval.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import unskew
from unskew.client.training.rows import Rows
from unskew.data.raw import RawData
from unskew.models.features import HeadModel
from unskew.simulation.deal import deal

SCORES = ("accuracy", "balanced_accuracy", "auc", "brier")


def encode_texts_once() -> None:
    """A frozen encoder gives a text the same features in every run, and they are most of a run's work."""
    through, known = HeadModel._through, {}

    def remembered(model: HeadModel, x: torch.Tensor) -> torch.Tensor:
        if not hasattr(model.whole, "tokenizer"):
            return through(model, x)
        keys = [(model.whole.name, *row[row >= 0].tolist()) for row in x]
        if new := [at for at, key in enumerate(keys) if key not in known]:
            known.update(zip([keys[at] for at in new], through(model, x[new]), strict=True))
        return torch.stack([known[key] for key in keys])

    HeadModel._through = remembered


def exact_scores(job: unskew.Job, folder: Path) -> dict:
    """A guarded run's own counts of held-back rows carry noise, so its model scores them again here."""
    result = unskew.simulate(job, folder, report=False)
    if (dealt := deal(job)).test is not None:
        return dict(result)
    held = [Rows.of(raw, dealt.job).held for raw in dealt.sites.values()]
    return unskew.load(folder).evaluate(RawData.concat(held))


def scores(path: Path, keys: list[str], seeds: int) -> np.ndarray:
    """[seeds, SCORES]"""
    found = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            job = unskew.Job.load(path, [*keys, f"seed={seed}", "evaluate_every=1000000"])
            result = exact_scores(job, Path(folder, "run"))
        found.append([result.get(key) for key in SCORES])
    return np.array(found, float)


def cell(found: np.ndarray) -> str:
    accuracy, balanced, auc, brier = found.mean(0)
    return f"{100 * accuracy:.1f}, {100 * balanced:.1f}, {brier:.3f}" + f", {auc:.4f}" * (not np.isnan(auc))


def difference(gaps: np.ndarray) -> str:
    reach = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps) if len(gaps) > 1 else np.nan
    return f"{100 * gaps.mean():+.1f} ± {100 * reach:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="+", type=Path, metavar="JOB")
    parser.add_argument("--methods", default="auto")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    encode_texts_once()
    print("Each score is accuracy, balanced accuracy, Brier score and, for two classes, AUC.\n")
    print("| Job | Method | Guarded | Without | In accuracy | In balanced |", "|---" * 6 + "|", sep="\n")
    for path in args.jobs:
        for method in args.methods.split(","):
            guarded, plain = (
                scores(path, [*args.set, f"method.name={method}", f"privacy.guard={guard}"], args.seeds)
                for guard in ("true", "false")
            )
            cells = [path.stem, method, cell(guarded), cell(plain), *map(difference, (guarded - plain).T[:2])]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
