"""What histograms of a model's margins, on negative and on positive rows, say about a yes-or-no question."""

from __future__ import annotations

import numpy as np

from unskew.tasks.sums import Floats, Table, grouped, ratio, table

_POINTS = 200  # of a curve
_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def auc(negatives: Floats, positives: Floats) -> float | None:
    """The chance that a positive row outscores a negative one; two in the same bin count as half."""
    return ratio(positives @ (negatives.cumsum() - negatives / 2), negatives.sum() * positives.sum())


def curves(negatives: Floats, positives: Floats, risks: Floats) -> dict[str, Table]:
    """`risks` is each bin's probability, rising. Nothing, unless there are rows of both kinds."""
    if not (negatives.any() and positives.any()):
        return {}
    filled = np.flatnonzero(negatives + positives)[::-1]
    false, true = negatives[filled].cumsum(), positives[filled].cumsum()
    walked = false / false[-1] + true / true[-1]
    kept = np.unique(np.searchsorted(walked, np.linspace(0, 2, _POINTS)).clip(max=len(filled) - 1))
    flagged = risks >= np.array(_THRESHOLDS)[:, None]
    return {
        "ranking": table(false=false[kept], true=true[kept]),
        "thresholds": table(at=np.array(_THRESHOLDS), false=flagged @ negatives, true=flagged @ positives),
        "calibration": reliability(negatives + positives, (negatives + positives) * risks, positives),
    }


def reliability(rows: Floats, predicted: Floats, observed: Floats) -> Table:
    """From bins of rising probability, each with its rows, their summed probability and their hits."""
    rows, predicted, observed = grouped(rows, 10, predicted, observed)
    return table(rows=rows, predicted=predicted / rows, observed=observed / rows)
