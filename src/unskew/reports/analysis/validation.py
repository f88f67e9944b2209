"""The part of a page that [validation] fills, for fits and trained models alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unskew.analyses.results import Interval, Validation
from unskew.base.files import write_atomically
from unskew.base.text import printable
from unskew.reports.analysis import tables
from unskew.reports.analysis.charts import decisions, forest, standalone
from unskew.reports.analysis.tables import FIGURES, WITHHELD, FigureTable, shown, with_interval
from unskew.reports.charts.canvas import Chart
from unskew.reports.charts.study_charts import calibration

_TITLES = {"auc": "AUC", "c_index": "C-index", "r2": "R²", "accuracy": "Accuracy"} | {
    "observed_over_expected": "Observed over expected",
    "slope": "Calibration slope",
    "intercept": "Calibration intercept",
}
_BASES = {
    "fitted": "The rows are scored by the fit that they are part of, which flatters it.",
    "left-out": "Each site's rows are scored by a model that was made without that site.",
    "held-back": "These are the rows that the sites held back. Where the model card says that they also set"
    " the model's calibration, that flatters the slope and the intercept.",
    "test": "These are the rows of the server's test set.",
    "all": "These are all of the sites' rows. That flatters a model which was trained on some of them.",
}
_TOO_FEW = "There are too few rows to validate it: that takes twenty people, and five of each outcome."
_PERFECT = "Perfect calibration has the slope 1 and the intercept 0."


class PageSection(NamedTuple):
    title: str
    charts: Sequence[Chart | None] = ()
    table: FigureTable | None = None
    note: str = ""
    kind: str = "numbers"  # of the table


def content(folder: Path, result: Mapping[str, Any]) -> dict[str, Any]:
    """For the page of a trained model. It also leaves the tables and charts in the folder."""
    drawn = charts(found := Validation.model_validate(result))
    files = {f"{name}.csv": table.csv() for name, table in tables.validation_files(found).items()}
    files |= {f"{name}.svg": standalone(chart) for name, chart in drawn.items()}
    for name, text in files.items():
        write_atomically(folder / name, text)
    return {"sections": [*sections(found, drawn)], "files": [*files]}


def sentences(found: Validation) -> Iterator[str]:
    name = _TITLES.get(found.score_name or "", "").replace("Accuracy", "accuracy")
    if score := (found.new_site or {}).get(found.score_name or ""):
        low, high = map(shown, score.range)
        yield f"At a new site, the {name} should lie between {low} and {high}."
    elif found.performance and found.performance.score:
        where = "on the test set" if found.validated_on == "test" else "within sites"
        yield f"The {name} {where} is {with_interval(found.performance.score)}."
    elif found.validated_on and not found.performance:
        yield _TOO_FEW


def _label(column: str, level: str) -> str:
    return printable(f"{column}{' ' if level[:1] in '≤>' else ' = '}{level}" if column else "Everybody")


def charts(found: Validation) -> dict[str, Chart]:
    """By the name of each SVG file."""
    scores = {
        _label(column, level): own.score if own else None for column, level, own in tables.performances(found)
    }
    drawn: dict[str, Chart | None] = {}
    if len(scores) > 1:
        name = _TITLES[found.score_name or ""]
        drawn["subgroups"] = forest(f"{name} by subgroup, with 95% intervals", scores, name, None, False)
    if bands := found.calibration_curve:
        columns = {key: np.array(values) for key, values in bands}
        drawn["calibration_curve"] = calibration(
            columns, "Predicted risk", "Observed rate", "Risks beside rates"
        )
    if found.decision_curve:
        drawn["decision_curve"] = decisions(found.decision_curve)
    return {name: chart for name, chart in drawn.items() if chart}


def sections(found: Validation, drawn: Mapping[str, Chart]) -> Iterator[PageSection]:
    if found.performance and found.validated_on:
        within = "The ranking compares rows within their site, and the sums carry slight noise."
        notes = [_BASES[found.validated_on], *[within] * (found.validated_on != "test"), _PERFECT]
        notes += ["The calibration is that of the confidence in the likeliest class."] * (
            found.score_name == "accuracy"
        )
        notes += ["Intervals are 95%. A dash is a figure with too few people, or one that is perfect."]
        yield PageSection("Validation", [drawn.get("subgroups")], _performance(found), " ".join(notes))
    elif found.validated_on:
        yield PageSection("Validation", note=_TOO_FEW)
    if "decision_curve" in drawn:
        yield PageSection("Calibration and use", [drawn.get("calibration_curve"), drawn["decision_curve"]])
    if found.new_site is not None:
        note = (
            "Each site with twenty people, and five of each outcome, has its own figures, which are pooled by"
            " random effects. That takes three such sites, and with few the range is wide."
        )
        yield PageSection("At a new site", table=_new_site(found), note=note)


def _figure(value: float, key: str) -> str:
    """Calibration has two places, as in papers, and a score three."""
    places = 2 if key in FIGURES[1:] else 3
    return f"{round(value, places) + 0.0:,.{places}f}".replace("-", "−")


def _interval(own: Interval | None, key: str) -> str:
    if own is None or own.high - own.low < 0.01:
        return with_interval(own)
    return "{} ({} to {})".format(*(_figure(value, key) for value in (own.estimate, own.low, own.high)))


def _performance(found: Validation) -> FigureTable:
    scored = tables.performances(found)
    keys = [key for key in FIGURES if key == "score" or any(getattr(own, key, None) for *_, own in scored)]
    rows = [
        (
            _label(column, level),
            f"{own.about_rows:,}" if own else WITHHELD,
            *(_interval(getattr(own, key, None), key) for key in keys),
        )
        for column, level, own in scored
    ]
    score = _TITLES[found.score_name or ""] + " within sites" * (found.validated_on != "test")
    return FigureTable(["", "Rows, about", score, *(_TITLES[key] for key in keys[1:])], rows)


def _new_site(found: Validation) -> FigureTable:
    rows = [
        (
            _TITLES[name],
            _interval(own, name),
            " to ".join(_figure(end, name) for end in own.range),
            str(own.sites),
        )
        if own
        else (_TITLES[name], WITHHELD, WITHHELD, "under 3")
        for name, own in (found.new_site or {}).items()
    ]
    return FigureTable(["", "Mean (95% interval)", "A new site (95%)", "Sites"], rows)
