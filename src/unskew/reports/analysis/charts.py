"""A finding's figures: the flow of patients, survival curves, forest plots and the decision curve."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib.resources import files as package_files
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from unskew.analyses.results import AnyFinding, Curves, DecisionCurve, EffectCurve, FitResult, Interval
from unskew.base.wording import counted
from unskew.reports.analysis.tables import RATIOS, effects, with_interval
from unskew.reports.charts.canvas import COLOUR, FULL, Chart, Pen, canvas, room_for, shortened

MOST_CURVES = 8
_LINE = 24  # pixels


def charts(finding: AnyFinding) -> dict[str, Chart]:
    """By the name of each SVG file."""
    found: dict[str, Chart | None] = {"flow": flow(finding)}
    if isinstance(finding, Curves):
        found["curves"] = survival(finding)
    elif isinstance(finding, FitResult):
        is_ratio, title = finding.family != "gaussian", RATIOS[finding.family]
        single = effects(finding)
        found["forest"] = forest(f"{title}s, with 95% intervals", single, title, float(is_ratio), is_ratio)
        for number, (term, curve) in enumerate(finding.splines.items(), 1):
            found[f"spline{number}"] = effect_curve(term, curve, title, is_ratio)
    return {name: chart for name, chart in found.items() if chart}


def standalone(chart: Chart) -> str:
    """As a file of its own, in the page's light colours."""
    style = package_files("unskew.reports").joinpath("templates/style.css").read_text("utf-8")
    colours = dict(reversed(re.findall(r"--(\w+): (#\w+)", style)))
    text = re.sub(
        r"<[^>]+>", lambda tag: re.sub(r"var\(--(\w+)\)", lambda m: colours[m[1]], tag[0]), str(chart.svg)
    )
    spaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    return text.replace("<svg ", f'<svg {spaces} font-family="sans-serif" ', 1) + "\n"


def flow(finding: AnyFinding) -> Chart:
    def rows(count: int | None) -> str:
        return "fewer than five people" if count is None else counted(count, "row")

    own, sites = finding.flow, counted(len(finding.sites), "site")
    gaps = "a gap in a term or the outcome" if isinstance(finding, FitResult) else "a gap, or a small group"
    held = None if own.outside is None or own.eligible is None else own.outside + own.eligible
    boxes = [
        *[f"Held at {sites}" + f"\n{rows(held)}" * bool(held), f"Outside the cohort\n{rows(own.outside)}"]
        * (own.outside != 0),
        f"In the cohort, at {sites}" + f"\n{rows(own.eligible)}" * bool(own.eligible),
        f"Left out for {gaps}{', or at random' * own.thinned}\n{rows(own.left_out)}",
        f"Analysed\n{rows(own.analysed)}",
    ]
    with canvas("Flow of patients", 700, 14 + 56 * len(boxes), 4, 4) as drawing:
        axes, frame = (
            drawing.axes,
            {"boxstyle": "round,pad=0.6", "fc": COLOUR["paper"], "ec": COLOUR["muted"]},
        )
        axes.set(xlim=(0, 1), ylim=(len(boxes) - 0.5, -0.5))
        axes.set_axis_off()
        arrow = {"arrowstyle": "->", "color": COLOUR["muted"], "shrinkA": 0, "shrinkB": 0}
        for row in range(1, len(boxes), 2):
            axes.annotate("", (0.18, row + 0.6), (0.18, row - 1), arrowprops=arrow)
            axes.plot([0.18, 0.65], [row, row], color=COLOUR["muted"], linewidth=1)
        for row, text in enumerate(boxes):
            axes.text(0.65 if row % 2 else 0.18, row, text, ha="center", va="center", bbox=frame)
        return drawing.chart()


def survival(finding: Curves) -> Chart | None:
    largest = sorted(finding.groups, key=lambda name: -finding.groups[name].rows)[:MOST_CURVES]
    if not (groups := {name: own for name, own in finding.groups.items() if own.times and name in largest}):
        return None
    labels = shortened([f"{finding.by} = {name}" if finding.by else name for name in groups], 24)
    end, bottom = max(own.times[-1] for own in groups.values()) or 1.0, 84 + _LINE * len(groups)
    ticks = [tick for tick in MaxNLocator(8).tick_values(0, end) if tick <= end * 1.03]
    with canvas(
        "Survival, with 95% intervals", FULL, 330 + bottom, max(room_for(labels) + 26, 76), bottom
    ) as drawing:
        axes, lowest = drawing.axes, min(min(own.low) for own in groups.values())
        axes.set(
            xlim=(0, end * 1.03),
            ylim=(max(0, 1 - 1.3 * (1 - lowest)), 1),
            xticks=ticks,
            xlabel=shortened([finding.time], 60)[0],
            ylabel="Without the event",
        )
        axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:g}%"))
        axes.grid(axis="y")

        def beneath(text: str, time: float, line: int, shift: int, colour: str, align: str) -> None:
            place: dict[str, Any] = {
                "xycoords": ("data", "axes fraction"),
                "textcoords": "offset points",
                "annotation_clip": False,
            }
            axes.annotate(
                text, (time, 0), (shift, -66 - _LINE * line), color=COLOUR[colour], ha=align, **place
            )

        beneath("At risk", 0, 0, -26, "muted", "right")
        for index, (label, own) in enumerate(zip(labels, groups.values(), strict=True)):
            times, colour = [0, *own.times], f"c{index}"
            axes.fill_between(
                times, [1, *own.low], [1, *own.high], color=COLOUR[colour], alpha=0.13, linewidth=0
            )
            axes.plot(times, [1, *own.survival], marker="o", markersize=3, **Pen(label, colour).style)
            beneath(label, 0, index + 1, -26, colour, "right")
            for tick in (tick for tick in ticks if tick <= times[-1]):
                at_risk = np.interp(tick, times, [own.rows, *own.at_risk]) if tick else own.rows
                beneath(f"{at_risk:,.0f}", tick, index + 1, 0, "ink", "center")
        caption = (
            "Each point is the Kaplan-Meier estimate at a time of the grid, and a straight line joins them."
        )
        caption += " The numbers at risk are read off between those times, so they are approximate."
        return drawing.chart(
            caption + " Only the largest groups are drawn." * (len(finding.groups) > MOST_CURVES)
        )


def forest(
    title: str, found: Mapping[str, Interval | None], label: str, neutral: float | None, is_log: bool
) -> Chart | None:
    if not (drawn := {row: own for row, own in enumerate(found.values()) if own}):
        return None
    names = shortened(list(found), 40)
    with canvas(title, FULL, 60 + _LINE * len(found), room_for(names)) as drawing:
        axes, box = drawing.axes, drawing.axes.get_position()
        axes.set_position((box.x0, box.y0, box.width - 0.21, box.height))
        for row, own in drawn.items():
            axes.plot(np.clip([own.low, own.high], -1e30, 1e30), [row, row], color=COLOUR["c0"])
            axes.plot(np.clip(own.estimate, -1e30, 1e30), row, "s", color=COLOUR["c0"], markersize=7)
        if neutral is not None:
            axes.axvline(neutral, color=COLOUR["muted"], linewidth=1, linestyle=(0, (4, 3)))
        for row, estimate in enumerate(found.values()):
            axes.text(1.02, row, with_interval(estimate), transform=axes.get_yaxis_transform(), va="center")
        axes.set(ylim=(len(found) - 0.5, -0.5), xlabel=label)
        axes.set_yticks(range(len(found)), names, color=COLOUR["ink"])
        if is_log:
            _as_ratios(axes, "x")
        axes.grid(axis="x")
        return drawing.chart()


def effect_curve(term: str, curve: EffectCurve, label: str, is_ratio: bool) -> Chart:
    lines, column = np.array([curve.estimate, curve.low, curve.high]), term[len("spline(") : -1]
    estimate, low, high = np.exp(lines.clip(-50, 50)) if is_ratio else lines
    with canvas(f"{label} by {shortened([column], 40)[0]}", height=300, left=66) as drawing:
        axes = drawing.axes
        axes.fill_between(curve.values, low, high, color=COLOUR["c0"], alpha=0.15, linewidth=0)
        axes.plot(curve.values, estimate, color=COLOUR["c0"])
        axes.axhline(float(is_ratio), color=COLOUR["muted"], linewidth=1, linestyle=(0, (4, 3)))
        axes.set(xlabel=shortened([column], 60)[0], ylabel=label)
        if is_ratio:
            _as_ratios(axes, "y")
        axes.grid(axis="y")
        return drawing.chart(f"Against {curve.reference:g}, with the 95% interval, between the outer knots.")


def _as_ratios(axes: Axes, side: str) -> None:
    axes.set(**{f"{side}scale": "log"})
    axis = axes.xaxis if side == "x" else axes.yaxis
    span = np.ptp(np.log10(axis.get_view_interval()))
    steps = (1, 1.5, 2, 3, 5, 7) if span < 1.5 else (1, 2, 5) if span < 3 else (1,)
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]) if span < 0.45 else LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.minorticks_off()


def decisions(curve: DecisionCurve) -> Chart:
    with canvas("Decision curve", height=320, left=66) as drawing:
        axes, top = drawing.axes, max(*curve.model, *curve.everybody, 0.01)
        for pen, benefit in (
            (Pen("Act by the model"), curve.model),
            (Pen("Act on everybody", "c1", (7, 3)), curve.everybody),
            (Pen("Act on nobody", "muted", (2, 3)), [0.0] * len(curve.model)),
        ):
            axes.plot(curve.thresholds, benefit, label=pen.label, **pen.style)
        axes.set(
            xlim=(0, 1), ylim=(-0.15 * top, 1.1 * top), xlabel="Risk from which to act", ylabel="Net benefit"
        )
        axes.legend(frameon=False)
        axes.grid(axis="y")
        return drawing.chart("The model is of use at the thresholds where its line is the highest.")
