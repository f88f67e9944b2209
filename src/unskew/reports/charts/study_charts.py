"""The charts of a model's study: ranking, calibration, residuals and survival."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import NDArray

from unskew.base.text import printable
from unskew.reports.charts.canvas import COLOUR, FULL, Chart, Pen, canvas
from unskew.reports.charts.curves import score_axis
from unskew.tasks.binary import wilson
from unskew.tasks.measures import amount

Columns = Mapping[str, NDArray[Any]]

_HEIGHT = 320
_FEWEST_AT_RISK = 5  # where a survival curve ends
_TRIVIAL: dict[str, Any] = {"color": COLOUR["muted"], "linewidth": 1.2, "linestyle": (0, (4, 4))}


def _shares(axes: Axes, across: str, up: str, most: float = 1.0) -> None:
    axes.set(xlim=(0, most), ylim=(0, most), xlabel=across, ylabel=up)
    score_axis(axes.xaxis)
    score_axis(axes.yaxis)


def _amounts(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: amount(round(value, 12))))


def _mark(axes: Axes, point: tuple[float, float] | None) -> str:
    if point is None:
        return ""
    axes.plot(*point, "o", color=COLOUR["c1"], ms=9, clip_on=False, zorder=5)
    return " The dot is the model's threshold."


def roc(ranking: Columns, own: tuple[float, float] | None) -> Chart:
    """`own` is the false and the true positives at the model's threshold."""
    false, true = ranking["false"], ranking["true"]
    with canvas("ROC curve", height=_HEIGHT, left=66) as drawing:
        axes = drawing.axes
        axes.plot([0, 1], [0, 1], **_TRIVIAL)
        axes.plot([0, *false / false[-1]], [0, *true / true[-1]], color=COLOUR["c0"], clip_on=False)
        dot = _mark(axes, (own[0] / false[-1], own[1] / true[-1]) if own else None)
        _shares(axes, "negatives flagged (1 − specificity)", "positives found (sensitivity)")
        return drawing.chart(f"What each threshold finds, and at what cost. Guessing is dashed.{dot}")


def precision_recall(ranking: Columns, own: tuple[float, float] | None) -> Chart:
    false, true = ranking["false"], ranking["true"]
    with canvas("Precision and recall", height=_HEIGHT, left=66) as drawing:
        axes = drawing.axes
        axes.axhline(true[-1] / (true[-1] + false[-1]), **_TRIVIAL)
        axes.plot(true / true[-1], true / (true + false), color=COLOUR["c0"], clip_on=False)
        dot = _mark(axes, (own[1] / true[-1], own[1] / sum(own)) if own and sum(own) else None)
        _shares(axes, "positives found (recall, sensitivity)", "flags that are right (precision, PPV)")
        return drawing.chart(f"How often a flag is right. Guessing is dashed.{dot}")


def calibration(groups: Columns, across: str, up: str, title: str = "Calibration") -> Chart:
    rows, predicted, observed = groups["rows"], groups["predicted"], groups["observed"].clip(0, 1)
    lows, highs = np.array([wilson(share * n, n) for share, n in zip(observed, rows, strict=True)]).T
    with canvas(title, height=_HEIGHT, left=66) as drawing:
        axes = drawing.axes
        axes.plot([0, 1], [0, 1], **_TRIVIAL)
        axes.vlines(predicted, lows, highs, COLOUR["c0"], linewidth=1.3, alpha=0.6)
        axes.plot(predicted, observed, "o", color=COLOUR["c0"], ms=7, clip_on=False)
        _shares(axes, across, up, min(1.0, 1.08 * max(*predicted, *highs)))
        return drawing.chart(
            f"Each dot is about {rows.mean():,.0f} rows, with a 95% interval. On the dashed line, a"
            " probability means what it says."
        )


def residuals(groups: Columns, target: str) -> Chart:
    predicted, mean, spread = groups["predicted"], groups["mean"], groups["sd"]
    with canvas("Residuals", height=_HEIGHT, left=76) as drawing:
        axes = drawing.axes
        axes.axhline(0, **_TRIVIAL)
        axes.fill_between(predicted, mean - spread, mean + spread, color=COLOUR["c0"], alpha=0.16, lw=0)
        axes.plot(predicted, mean, "o-", color=COLOUR["c0"])
        axes.set(xlabel=f"predicted {printable(target, 40)}", ylabel="true less predicted")
        _amounts(axes.xaxis)
        _amounts(axes.yaxis)
        axes.grid(axis="y")
        return drawing.chart(
            "The mean error of rows with a like prediction, in a band of one deviation. Above zero, the model"
            " predicts too little."
        )


def errors(bars: Columns) -> Chart:
    with canvas("How large the errors are", height=_HEIGHT, left=66) as drawing:
        axes, widths = drawing.axes, bars["high"] - bars["low"]
        axes.bar(bars["low"] + widths / 2, bars["share"], 0.9 * widths, color=COLOUR["c0"])
        axes.axvline(0, **_TRIVIAL)
        axes.set(xlabel="true less predicted", ylabel="share of the rows")
        _amounts(axes.xaxis)
        score_axis(axes.yaxis)
        return drawing.chart("The most extreme 1% on each side are left out.")


def survival(groups: Sequence[tuple[Pen, Columns]], time: str) -> Chart:
    with canvas("Survival by risk group", FULL, 360, left=66) as drawing:
        axes = drawing.axes
        for pen, group in groups:
            shown = max(1, int((group["at_risk"] >= _FEWEST_AT_RISK).sum()))
            times, observed, model = (group[name][:shown] for name in ("time", "observed", "model"))
            axes.step([0, *times], [1, *observed], where="post", clip_on=False, **pen.style)
            axes.plot([0, *times], [1, *model], **_TRIVIAL)[0].set_color(COLOUR[pen.colour])
        axes.set(ylim=(0, 1), xlabel=printable(time, 60), ylabel="still without the event")
        axes.set_xlim(left=0)
        _amounts(axes.xaxis)
        score_axis(axes.yaxis)
        return drawing.chart(
            "The rows are grouped by the risk that the model gives them. Solid: what happened (Kaplan-Meier)."
            f" Dashed: what the model predicts. A curve ends where fewer than {_FEWEST_AT_RISK} rows are"
            " still followed."
        )
