"""Charts that are grids of shaded cells: confusions, holdings, and each site through the rounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray

from unskew.base.text import printable
from unskew.reports.charts.canvas import CHAR, COLOUR, FULL, HALF, Chart, canvas, room_for, shortened
from unskew.reports.record import RunRecord

# A grid is one image, to keep the page small, so it cannot follow the style sheet. These hues, at varying
# opacity, read on both light and dark.
HUES = {"sites": (47, 128, 237), "late": (232, 163, 23), "rejected": (224, 60, 70)}
MOST_WRITTEN = 260  # cells that show their number
LINE = 15  # the least room between two labels


def _shaded(shares: NDArray[Any], role: str = "sites") -> NDArray[np.uint8]:
    """Any share above zero stays visible."""
    opacity = np.where(shares > 0, 0.1 + 0.7 * shares.clip(0, 1), 0) * 255
    return np.dstack([np.broadcast_to(HUES[role], (*shares.shape, 3)), opacity]).astype(np.uint8)


def _thinned(names: Sequence[str], room: float) -> tuple[list[int], list[str]]:
    step = max(1, math.ceil(len(names) * LINE / room))
    places = list(range(0, len(names), next((nice for nice in (1, 2, 3, 5, 10, 20) if nice >= step), step)))
    return places, [names[place] for place in places]


def _paint(axes: Axes, pixels: NDArray[np.uint8], rows: Sequence[str], height: int, end: float) -> None:
    axes.imshow(pixels, aspect="auto", interpolation="none", extent=(-0.5, end, len(rows) - 0.5, -0.5))
    axes.set_yticks(*_thinned(rows, height))
    axes.spines[:].set_visible(True)


def grid(
    title: str,
    caption: str,
    rows: Sequence[str],
    columns: Sequence[str],
    shares: NDArray[Any],
    text: Callable[[int, int], str],
    axes_names: tuple[str, str],
    wide: bool = False,
) -> Chart:
    """Shade cells by `shares` [rows, columns], and write `text(row, column)` in them where there is room."""
    rows, columns = shortened(rows, 28), shortened(columns, 18)
    left = room_for(rows) + 20 * bool(axes_names[0])
    width = FULL if wide or left + 28 * len(columns) > HALF - 22 else HALF
    across, height = width - left - 22, min(len(rows) * (56 if len(rows) < 4 and not wide else 26), 560)
    upright = room_for(columns) - 10 < across / len(columns)
    bottom = 46 if upright else 30 + room_for(columns)
    with canvas(title, width, height + bottom + 10, left, bottom) as drawing:
        axes = drawing.axes
        _paint(axes, _shaded(shares), rows, height, len(columns) - 0.5)
        turned: dict[str, Any] = {"rotation": 90, "ha": "right", "va": "center", "rotation_mode": "anchor"}
        axes.set_xticks(*_thinned(columns, across), **({} if upright else turned))
        axes.set(ylabel=axes_names[0], xlabel=axes_names[1])
        if shares.size <= MOST_WRITTEN and height / len(rows) >= LINE:
            cells = {(row, column): text(row, column) for row, column in np.ndindex(shares.shape)}
            if max(map(len, cells.values())) * (CHAR - 1) < across / len(columns):
                for (row, column), cell in cells.items():
                    if cell:
                        axes.text(column, row, cell, ha="center", va="center_baseline", size=11)
        if (len(axes.get_yticks()), len(axes.get_xticks())) != shares.shape:
            caption += " There is room to label only some rows or columns."
        return drawing.chart(caption)


def _counts(
    title: str, caption: str, rows: Sequence[str], columns: Sequence[str], cells: Any, names: tuple[str, str]
) -> Chart:
    counts = np.asarray(cells)
    shares = counts / counts.max(1, keepdims=True).clip(min=1)
    return grid(title, caption, rows, columns, shares, lambda i, j: str(counts[i, j] or ""), names)


def confusion(result: Mapping[str, Any], title: str = "Confusion matrix") -> Chart | None:
    if not result.get("confusion"):
        return None
    classes, cells = result["classes"], np.array(result["confusion"])
    caption = "Scored rows. Shading is relative to each true class's largest cell."
    wrong = np.where(np.eye(len(classes)), 0, cells)
    if wrong.size > MOST_WRITTEN and wrong.any():
        worst = zip(*np.unravel_index(np.argsort(-wrong, None, "stable")[:5], wrong.shape), strict=True)
        pairs = (f"{classes[i]} taken for {classes[j]} ({wrong[i, j]:,})" for i, j in worst if wrong[i, j])
        caption += f" The commonest mistakes: {', '.join(map(printable, pairs))}."
    return _counts(title, caption, classes, classes, cells, ("true class", "predicted class"))


def holdings(record: RunRecord) -> Chart | None:
    if not (held := record.mark.get("holdings")):
        return None
    classes = list(next(iter(held.values())))
    cells = [[counts[name] for name in classes] for counts in held.values()]
    kind = "class" if record.mark.get("classes", True) else "band of the target"
    caption = f"Rows dealt, with any held back. Shading is relative to the site's largest {kind}."
    return _counts("Who holds what", caption, _marked(list(held), record), classes, cells, ("", kind))


def _marked(sites: Sequence[str], record: RunRecord) -> list[str]:
    attackers = set(record.mark.get("attackers", ()))
    return [f"{site} (attacker)" if site in attackers else site for site in sites]


def _timeline(title: str, caption: str, record: RunRecord, pixels: NDArray[np.uint8]) -> Chart:
    rows = shortened(_marked(record.sites, record), 28)
    height, rounds = min(len(rows) * 20, 500), record.spans[-1].last["round"]
    with canvas(title, FULL, height + 56, room_for(rows)) as drawing:
        axes = drawing.axes
        _paint(axes, pixels, rows, height, 0)
        right = 0.5 + len(record.spans) * record.spans[0].rounds  # the last span may be short
        axes.images[0].set_extent((0.5, right, len(rows) - 0.5, -0.5))
        axes.set(xlim=(0.5, rounds + 0.5), xlabel="round")
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        if len(rows) <= 30:
            axes.hlines(np.arange(len(rows) - 1) + 0.5, 0.5, rounds + 0.5, COLOUR["paper"], linewidth=2)
        return drawing.chart(caption)


def participation(record: RunRecord, title: str = "Who took part") -> Chart | None:
    sites, spans = record.sites, record.spans
    if not spans or len(sites) < 2:
        return None
    pixels = np.zeros((len(sites), len(spans), 4), np.uint8)
    for role in HUES:  # trouble is painted last and in full, so that one bad round among thousands shows
        shares = np.array([[span.roles[role][site] / span.rounds for span in spans] for site in sites])
        pixels[shares > 0] = _shaded(shares if role == "sites" else np.ceil(shares), role)[shares > 0]
    caption = "Blue: the site's update counted. Amber: it missed the deadline. Red: its reply was rejected."
    if (length := spans[0].rounds) > 1:
        caption += f" A column is {length:,} rounds, and paler blue is fewer of them."
    return _timeline(title, caption, record, pixels)


def weights(record: RunRecord, title: str = "Each site's weight") -> Chart | None:
    if not any(span.weights for span in record.spans):
        return None
    means = np.array([[np.mean(s.weights.get(site, 0.0)) for s in record.spans] for site in record.sites])
    caption = f"Its share of the round's mean, from 0 to {means.max():.2f} at the strongest blue."
    return _timeline(title, caption, record, _shaded(means / (means.max() or 1)))
