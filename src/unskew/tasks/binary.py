"""What histograms of a model's margins, on negative and on positive rows, say about a yes-or-no question."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from unskew.tasks.sums import Floats, Table, grouped, ratio, table

_Z = 1.959963984540054  # 95%
_POINTS = 200  # of a curve
_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def auc(negatives: Floats, positives: Floats) -> float | None:
    """The chance that a positive row outscores a negative one; two in the same bin count as half."""
    return ratio(positives @ (negatives.cumsum() - negatives / 2), negatives.sum() * positives.sum())


def agreeing(rows: Floats, is_flagged: NDArray[np.bool_], passed: float, flagged: float) -> Floats:
    """One class's histogram, with as many rows on each side of the threshold as the confusion matrix has."""
    rows, edge = rows.copy(), int(np.count_nonzero(~is_flagged))
    for side, count, nearest in ((rows[:edge], passed, -1), (rows[edge:], flagged, 0)):
        if len(side) and not side.any():
            side[nearest] = 1
        side *= count / max(side.sum(), 1e-300)
    return rows


def curves(negatives: Floats, positives: Floats, risks: Floats, *own: float) -> dict[str, Table]:
    """`risks` is each bin's probability, rising; `own` is the model's threshold. Needs both kinds of row."""
    if not (negatives.any() and positives.any()):
        return {}
    filled = np.flatnonzero(negatives + positives)[::-1]
    false, true = negatives[filled].cumsum(), positives[filled].cumsum()
    walked = false / false[-1] + true / true[-1]
    kept = np.unique(np.searchsorted(walked, np.linspace(0, 2, _POINTS)).clip(max=len(filled) - 1))
    tried = np.array(sorted([*own, *(at for at in _THRESHOLDS if all(abs(at - t) > 0.002 for t in own))]))
    flagged = risks >= tried[:, None]
    return {
        "ranking": table(false=false[kept], true=true[kept]),
        "thresholds": table(at=tried, false=flagged @ negatives, true=flagged @ positives),
        "calibration": reliability(negatives + positives, (negatives + positives) * risks, positives),
    }


def reliability(rows: Floats, predicted: Floats, observed: Floats) -> Table:
    """From bins of rising probability, each with its rows, their summed probability and their hits."""
    rows, predicted, observed = grouped(rows, 10, predicted, observed)
    return table(rows=rows, predicted=predicted / rows, observed=observed / rows)


def wilson(hits: float, rows: float) -> list[float]:
    """The 95% score interval of a proportion (Wilson 1927), which stays honest for few rows."""
    if not rows:
        return [0.0, 1.0]
    centre = (hits + _Z**2 / 2) / (rows + _Z**2)
    reach = _Z * math.sqrt(hits * (rows - hits) / rows + _Z**2 / 4) / (rows + _Z**2)
    share = hits / rows
    return [max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))]
