"""What goes on an analysis's page, and the CSV and SVG files beside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unskew.analyses.results import FINDING, AnyFinding, Curves, FitResult, TableOne
from unskew.base.files import write_atomically
from unskew.base.text import listed, printable
from unskew.base.wording import counted
from unskew.reports.analysis import tables, validation
from unskew.reports.analysis.charts import charts, standalone
from unskew.reports.analysis.tables import FigureTable, shown, shown_p
from unskew.reports.analysis.validation import PageSection
from unskew.reports.charts.canvas import Chart

TITLES = {
    "binomial": "Logistic regression",
    "gaussian": "Linear regression",
    "poisson": "Poisson regression",
    "cox": "Cox regression",
}


def content(folder: Path, result: Mapping[str, Any]) -> dict[str, Any]:
    """It also leaves each chart in the folder."""
    finding = FINDING.validate_python(result)
    drawn = charts(finding) | (validation.charts(finding) if isinstance(finding, FitResult) else {})
    for name, chart in drawn.items():
        write_atomically(folder / f"{name}.svg", standalone(chart))
    names = [f"{name}.csv" for name in tables.files(finding)] + [f"{name}.svg" for name in drawn]
    return {
        "title": printable(result.get("title") or heading(finding)),
        "kind": heading(finding) if result.get("title") else "Analysis",
        "sentences": [*sentences(finding)],
        "warnings": finding.notes,
        "sections": [
            *_sections(finding, drawn),
            PageSection(
                "Who was analysed", [drawn["flow"]], note=f"The sites: {listed(finding.sites, 200)}."
            ),
        ],
        "files": names,
        "to_server": result["disclosed"]["server"],
        "to_sites": result["disclosed"]["sites"],
        "job": result["job"],
    }


def heading(finding: AnyFinding) -> str:
    if isinstance(finding, FitResult):
        return f"{TITLES[finding.family]} of {printable(finding.outcome)}"
    name = "Table 1" if isinstance(finding, TableOne) else "Kaplan-Meier curves"
    return name + (f" by {printable(finding.by)}" if finding.by else "")


def sentences(finding: AnyFinding) -> Iterator[str]:
    events = (
        f", with about {finding.about_events:,} events"
        if isinstance(finding, FitResult) and finding.about_events
        else ""
    )
    yield f"{counted(finding.rows, 'row')} at {counted(len(finding.sites), 'site')}{events}."
    if isinstance(finding, Curves) and finding.logrank_p is not None:
        p = shown_p(finding.logrank_p)
        yield f"The log-rank test, stratified by site, gives p {p if '<' in p else f'= {p}'}."
    if finding.clusters:
        how = (
            "the standard errors allow for that"
            if isinstance(finding, FitResult)
            else "all figures are of rows"
        )
        yield f"The rows are of {finding.clusters:,} people, and {how}."
    if not isinstance(finding, FitResult):
        return
    if finding.site_effects:
        level = "baseline hazard" if finding.family == "cox" else "intercept"
        yield f"Each site has its own {level}, which stays there."
    yield from validation.sentences(finding)


def main_table(finding: AnyFinding) -> FigureTable:
    if isinstance(finding, TableOne):
        return tables.printed_table_one(finding)
    if isinstance(finding, FitResult):
        return tables.printed_coefficients(finding)
    rows = [
        (name, f"{own.rows:,}", shown(own.median) if own.median is not None else "not reached")
        + ((f"{own.survival[-1]:.1%} at {own.times[-1]:g}",) if own.times else (tables.WITHHELD,))
        for name, own in finding.groups.items()
    ]
    return FigureTable([finding.by or "", "Rows", f"Median {finding.time}", "Last estimate"], rows)


def _sections(finding: AnyFinding, drawn: Mapping[str, Chart]) -> Iterator[PageSection]:
    if isinstance(finding, TableOne):
        note = (
            "A dash is a figure that is withheld: too few people stand behind it, two make up most of it,"
            " or it would give another such figure back. ≈ marks figures with the slight noise that hides a"
            " count of gaps. Quartiles are exact to a handful of people."
        )
        yield PageSection("Table 1", table=main_table(finding), note=note, kind="numbers nested")
        yield PageSection("What the sites hold", table=tables.printed_inventory(finding), kind="")
    elif isinstance(finding, Curves):
        note = "A curve ends where few events are left, or where its grid would make it inexact."
        yield PageSection("Survival", [drawn.get("curves")], main_table(finding), note)
    else:
        yield from _of_fit(finding, drawn)
        yield from validation.sections(finding, drawn)


def _of_fit(fit: FitResult, drawn: Mapping[str, Chart]) -> Iterator[PageSection]:
    notes = ["A number's effect is for one unit of it."]
    notes += [f"{name} is set against {level}." for name, level in fit.reference.items()]
    notes += [
        f"The knots of {name} are {', '.join(f'{k:g}' for k in knots)}." for name, knots in fit.knots.items()
    ]
    curves = [chart for name, chart in drawn.items() if name.startswith("spline")]
    yield PageSection("Effects", [drawn.get("forest"), *curves], main_table(fit), " ".join(notes))
    yield PageSection(
        "Each term as a whole",
        table=tables.printed_tests(fit.tests),
        note="Wald tests that the term has no effect.",
    )
    if fit.proportional_hazards:
        note = "Score tests that an effect stays the same over time. A small p says that it does not."
        yield PageSection(
            "Proportional hazards", table=tables.printed_tests(fit.proportional_hazards), note=note
        )
