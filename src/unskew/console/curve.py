"""The chart of a running job's scores."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from unskew.tasks.measures import MEASURES, Measure

if TYPE_CHECKING:
    from unskew.reports.charts.canvas import Chart

_drawing = threading.Lock()  # Matplotlib's settings are global


def curve_of(job: Mapping[str, Any]) -> Chart | None:
    measure = next((main for main, *_ in MEASURES.values() if main.key in job["scores"]), None)
    if measure is None or not (lines := job.get("curve")):
        return None
    with _drawing:
        return _chart(
            measure, tuple((line["round"], line[measure.key]) for line in lines if measure.key in line)
        )


@lru_cache(8)
def _chart(measure: Measure, points: tuple[tuple[int, float], ...]) -> Chart:
    from unskew.reports.charts.curves import so_far

    return so_far(measure, points)
