"""Charts that set methods side by side: final scores, paired differences, and a sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from unskew.base.text import printable
from unskew.reports.charts.canvas import COLOUR, FULL, HALF, Chart, Pen, canvas, room_for, shortened
from unskew.reports.charts.curves import score_axis, within_scores
from unskew.reports.charts.grids import grid
from unskew.reports.record import RunRecord
from unskew.reports.standings import MethodRuns, SweptRankings, known, mean
from unskew.tasks.measures import Measure

_DASHES = ((), (7, 3), (2, 3))


def pens_of(methods: Mapping[str, MethodRuns]) -> dict[str, Pen]:
    """Colours for the methods, then dashes once those run out; greys for the yardsticks."""
    rivals = [label for label, row in methods.items() if not row.yardstick]
    pens = {label: Pen(label, f"c{i % 8}", _DASHES[i // 8 % 3]) for i, label in enumerate(rivals)}
    others = [label for label in methods if label not in pens]
    return pens | {
        label: Pen(label, "muted", ((7, 3), (2, 3), (9, 3, 2, 3))[i % 3]) for i, label in enumerate(others)
    }


def _frame(labels: Sequence[str]) -> tuple[int, int, int]:
    """Width, height and left margin of a chart with a line for each label."""
    left = room_for(shortened(labels, 48))
    return HALF if left < 200 else FULL, 56 + 30 * len(labels), left


def _name_lines(axes: Axes, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), shortened(labels, 48), color=COLOUR["ink"])
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.spines["left"].set_visible(False)


def final_scores(methods: Mapping[str, MethodRuns], pens: Mapping[str, Pen], judged: Measure) -> Chart:
    with canvas(f"Final {judged.title}", *_frame(list(methods))) as drawing:
        axes = drawing.axes
        for place, (label, row) in enumerate(methods.items()):
            if scores := known(row.scores(judged)):
                colour = COLOUR[pens[label].colour]
                axes.plot(scores, [place] * len(scores), "o", color=colour, alpha=0.5, ms=8, mew=0)
                axes.plot([np.mean(scores)], [place], "|", color=colour, ms=18, mew=2.5)
        _name_lines(axes, list(methods))
        score_axis(axes.xaxis, judged)
        axes.set_xlabel(judged.title)
        return drawing.chart("A dot for each seed, and a bar at their mean.")


def differences(
    methods: Mapping[str, MethodRuns], pens: Mapping[str, Pen], baseline: str, judged: Measure
) -> Chart | None:
    unit, name = (100, f"points of {judged.title}") if judged.kind == "share" else (1, judged.title)
    gaps = {label: row.difference[judged.key] for label, row in methods.items()}
    if not any(gap and gap.interval for gap in gaps.values()):
        return None
    with canvas(f"Difference from {printable(baseline)}", *_frame(list(methods))) as drawing:
        axes = drawing.axes
        axes.axvline(0, color=COLOUR["ink"], linewidth=1)
        for place, (label, gap) in enumerate(gaps.items()):
            if gap:
                colour = COLOUR[pens[label].colour]
                axes.plot(gap.interval or [gap.mean] * 2, [place, place], color=colour)
                axes.plot([gap.mean], [place], "o", color=colour, ms=7)
        _name_lines(axes, list(methods))
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda gap, _: f"{unit * gap:+.3g}" if gap else "0"))
        axes.grid(axis="x")
        axes.set_xlabel(name)
        return drawing.chart("Paired by seed, with a 95% interval. One that crosses zero is within noise.")


def swept(sweep: SweptRankings, pens: Mapping[str, Pen], judged: Measure) -> Chart:
    """Numbers are joined by lines. Names, such as attacks, have no order, so their marks stand apart."""
    cases, key = sweep.cases, printable(sweep.key)
    ordered = all(value.replace(".", "", 1).replace("e-", "", 1).isdigit() for value in cases)
    rivals = sum(pen.colour != "muted" for pen in pens.values())
    with canvas(f"{judged.heading} by {key}", FULL, 320) as drawing:
        axes = drawing.axes
        for index, (label, pen) in enumerate(pens.items()):
            scores = [known(case.methods[label].scores(judged)) or [np.nan] for case in cases.values()]
            means, lows, highs = (np.array([f(own) for own in scores]) for f in (np.mean, min, max))
            joined = ordered or pen.colour == "muted"
            x = np.arange(len(cases)) + (0 if joined else 0.3 * ((index + 0.5) / rivals - 0.5))
            style: dict[str, Any] = pen.style | ({} if joined else {"linestyle": ""})
            axes.plot(x, means, marker="o", ms=7, **style)
            axes.vlines(x, lows, highs, COLOUR[pen.colour], linewidth=1.3)
        axes.set_xticks(range(len(cases)), shortened(list(cases), max(6, 130 // len(cases))))
        axes.set(xlim=(-0.5, len(cases) - 0.5), xlabel=key, ylim=within_scores(*axes.get_ylim(), judged))
        score_axis(axes.yaxis, judged)
        return drawing.chart("The mean over the seeds, with a line from the least to the most.")


def recalls(runs: Mapping[str, Sequence[RunRecord]]) -> Chart | None:
    results = {
        label: [run.result.get("recall", {}) for run in own if run.result] for label, own in runs.items()
    }
    if any(run.blind for own in runs.values() for run in own):  # each seed has placeholders of its own
        return None
    classes = list(dict.fromkeys(name for own in results.values() for recall in own for name in recall))
    if not classes:
        return None
    means = [[mean([recall.get(name) for recall in own]) for name in classes] for own in results.values()]

    def text(row: int, column: int) -> str:
        return "" if (share := means[row][column]) is None else f"{100 * share:.0f}"

    shares = np.array([[share or 0.0 for share in row] for row in means])
    caption = "In percent, the mean over the seeds. Stronger blue is higher."
    return grid("Recall by class", caption, list(results), classes, shares, text, ("", "class"), wide=True)
