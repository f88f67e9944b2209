"""Charts of lines: scores against what they cost, and the figures that a method puts on record."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from unskew.base.wording import size
from unskew.reports.charts.canvas import COLOUR, Chart, Pen, canvas
from unskew.reports.record import TRAINING, RunRecord
from unskew.tasks.measures import Measure, amount

LEAST_RANGE = 0.05
_NOTES = {
    "train_loss": ("Training loss", "The mean over each step's rows, with any noise that the sites add."),
    "learning_rate": ("Learning rate", ""),
    "gradient_norm": (
        "Gradient norm",
        "Of each step's mean gradient, with any noise, and before any clipping.",
    ),
    "update_norm": ("Update norm", "Of the sites' combined update, with any noise."),
    "dissimilarity": ("Dissimilarity", "How far the sites' updates lie from their mean; liars hide in it."),
    "alpha": ("Momentum's α", "The weight of a site's own gradient against the shared momentum."),
    "sample_share": ("Share of samples used", "Of those that plain local epochs would have trained on."),
    "dropped": ("Scheduled samples dropped", "No site that was present had rows of their class left."),
}


@dataclass(frozen=True)
class CostAxis:
    name: str
    of: Callable[[Mapping[str, Any]], float]  # from a line of the metrics
    shown: Callable[[float], str]
    caption: str = ""


ROUNDS = CostAxis("rounds", lambda line: line["round"], lambda count: f"{count:,.0f}")
BYTES = CostAxis(
    "bytes sent", lambda line: line["bytes_up"] + line["bytes_down"], size, "Both ways, the census included."
)


def score_axis(axis: Any, measure: Measure | None = None) -> None:
    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    is_share = measure is None or measure.kind == "share"
    axis.set_major_formatter(
        FuncFormatter(lambda score, _: f"{100 * score:.4g}%" if is_share else amount(score))
    )
    axis.grid(True)


def within_scores(low: float, high: float, measure: Measure) -> tuple[float, float]:
    """Limits for an axis of scores, wide enough that a tenth of a point does not look like a cliff."""
    if measure.kind == "amount":
        margin = max(0.0, LEAST_RANGE * abs(high) - (high - low)) / 2
        return low - margin, high + margin
    margin = max(0.0, LEAST_RANGE - (high - low)) / 2
    return max(low - margin, -0.008), min(high + margin, 1.008)


def _cost_axis(axes: Axes, cost: CostAxis, log: bool = False) -> None:
    if log:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=7))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=cost is ROUNDS, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: cost.shown(value)))
    axes.set_xlabel(cost.name + (" (log scale)" if log else ""))


def learning(
    measure: Measure,
    cost: CostAxis,
    series: Sequence[tuple[Pen, str, Sequence[RunRecord]]],
    levels: Sequence[tuple[Pen, float]] = (),
) -> Chart | None:
    """A line for each pen's metric: the mean over its runs, in a band from the least to the most."""
    lines = [(pen, found) for pen, metric, runs in series if (found := _aligned(runs, cost, metric))]
    if not lines:
        return None
    ends = [x[-1] for _, (x, _) in lines]
    with canvas(f"{measure.heading} against {cost.name}") as drawing:
        axes = drawing.axes
        for pen, (x, scores) in lines:
            axes.plot(x, scores.mean(0), marker="o", markevery=[-1], clip_on=False, **pen.style)
            if len(scores) > 1:
                axes.fill_between(x, scores.min(0), scores.max(0), color=COLOUR[pen.colour], alpha=0.16, lw=0)
        for pen, level in levels:
            axes.axhline(level, linewidth=1.3, **pen.style)
        _cost_axis(axes, cost, log=max(ends) > 12 * min(ends))
        score_axis(axes.yaxis, measure)
        axes.set_ylim(within_scores(*axes.get_ylim(), measure))
        return drawing.chart(cost.caption)


def so_far(measure: Measure, points: Sequence[tuple[int, float]]) -> Chart:
    """A running job's score, by round."""
    with canvas(f"{measure.heading} so far", left=64) as drawing:
        axes = drawing.axes
        axes.plot(*zip(*points, strict=True), marker="o", markevery=[-1], clip_on=False, **Pen("").style)
        _cost_axis(axes, ROUNDS)
        score_axis(axes.yaxis, measure)
        axes.set_ylim(within_scores(*axes.get_ylim(), measure))
        return drawing.chart()


def _aligned(runs: Sequence[RunRecord], cost: CostAxis, metric: str) -> tuple[Any, Any] | None:
    """The first run's costs [n], and every run's scores at those costs [runs, n]."""
    points = [[(cost.of(line), line[metric]) for line in _scored(run) if metric in line] for run in runs]
    curves = [np.array(own).T for own in points if own and own[0][0] > 0]
    if not curves:
        return None
    x = curves[0][0]
    return x, np.array([[*np.interp(x[:-1], *curve), curve[1][-1]] for curve in curves])


def _scored(run: RunRecord) -> list[Mapping[str, Any]]:
    """A refit comes after the last round, so the result has the last word."""
    if not (result := run.result) or "refit" not in result or result["balanced_accuracy"] is None:
        return list(run.scored)
    return [*run.scored, {**result, "round": result["rounds"]}]


def method_notes(runs: Sequence[tuple[Pen, RunRecord]], *, training: bool = False) -> list[Chart]:
    """Those that only some methods have; or else those of `training`."""
    by_key: dict[str, list[tuple[Pen, tuple[list[int], list[float]]]]] = {}
    for pen, record in runs:
        for key, series in record.notes().items():
            if (key in TRAINING) == training:
                by_key.setdefault(key, []).append((pen, series))
    charts = []
    for key, lines in by_key.items():
        title, caption = _NOTES.get(key, (key.replace("_", " ").capitalize(), ""))
        with canvas(title, height=230, left=60) as drawing:
            axes = drawing.axes
            for pen, (x, y) in lines:
                axes.plot(x, y, marker="o" if len(x) < 20 else "", **pen.style)
            _cost_axis(axes, ROUNDS)
            axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
            values = [0, *(value for _, (_, y) in lines for value in y)]
            axes.set_ylim(1.08 * min(values), 1.08 * max(values) or 1)
            axes.grid(axis="y")
            charts.append(drawing.chart(caption))
    return charts
