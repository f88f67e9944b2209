"""The model `auto` beside scikit-learn on the pooled rows, for jobs that classify a table.

    python benchmarks/tables.py JOB ... [--seeds 3]

scikit-learn runs at its defaults, on the same training rows and inputs, and is scored on the same rows. The
gap is in balanced accuracy, from the better of the two, with a 95% interval over the seeds.
"""

import argparse
import logging
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from scipy import stats
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import unskew
from unskew.client.training.rows import Rows
from unskew.data.samples import Samples
from unskew.simulation.deal import deal


def pooled(job: unskew.Job, folder: Path) -> list[list[float]]:
    """Accuracy, balanced accuracy and AUC, of logistic regression and of trees."""
    dealt, schema = deal(job), unskew.load(folder).schema
    sites = [Rows.of(raw, job) for raw in dealt.sites.values()]
    scored = [site.held for site in sites] if dealt.test is None else [dealt.test]
    train, test = (
        Samples.concat(list(map(schema.encode, own))) for own in ([s.train for s in sites], scored)
    )
    (x, y), (u, v), found = *((own.take(torch.arange(len(own))).numpy(), own.y) for own in (train, test)), []
    for model in LogisticRegression(max_iter=500), HistGradientBoostingClassifier(random_state=0):
        guess = model.fit(x, y).predict(u)
        auc = metrics.roc_auc_score(v, model.predict_proba(u)[:, 1]) if len(schema.classes) == 2 else np.nan
        found.append([metrics.accuracy_score(v, guess), metrics.balanced_accuracy_score(v, guess), auc])
    return found


def row(path: Path, seeds: int) -> str:
    results, scores = [], []
    for seed in range(seeds):
        job = unskew.Job.load(path, ["model.name=auto", f"seed={seed}"])
        with tempfile.TemporaryDirectory() as folder:
            results.append(result := unskew.simulate(job, Path(folder, "run"), report=False))
            ours = [result["accuracy"], result["balanced_accuracy"], result.get("auc", np.nan)]
            scores.append([ours, *pooled(job, Path(folder, "run"))])
    shown = [f"{a:.1%}, {b:.1%}" + ("" if np.isnan(c) else f", {c:.3f}") for a, b, c in np.mean(scores, 0)]
    exchanges = np.mean([result["exchanges"] for result in results])
    sent = np.mean([result["bytes_up"] + result["bytes_down"] for result in results]) / 1e6
    models = ", ".join(f"{name} {n}" for name, n in Counter(r["model"] for r in results).most_common())
    ours, *theirs = 100 * np.array(scores)[:, :, 1].T
    gaps = ours - max(theirs, key=np.mean)
    half = stats.t.ppf(0.975, seeds - 1) * stats.sem(gaps)
    shown.append(f"{gaps.mean():+.1f} ± {half:.1f}")
    cells = [path.stem, f"{results[0]['rows']:,}", models, *shown, f"{exchanges:,.0f}", f"{sent:.0f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Table | Scored | Taken | `auto` | Logistic regression | Pooled trees | Gap | Exchanges | MB |")
    print("|---" * 9 + "|")
    for path in arguments.jobs:
        print(row(path, arguments.seeds), flush=True)


if __name__ == "__main__":
    main()
