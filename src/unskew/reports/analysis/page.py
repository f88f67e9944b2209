"""What goes on an analysis's page, and the CSV and SVG files beside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unskew.analyses.results import FINDING, SCORES, AnyFinding, Curves, FitResult, TableOne
from unskew.base.files import write_atomically
from unskew.base.text import listed, printable
from unskew.base.wording import counted
from unskew.reports.analysis import tables
from unskew.reports.analysis.charts import charts, standalone
from unskew.reports.analysis.tables import MEASURES, FigureTable, shown, shown_p, with_interval
from unskew.reports.charts.canvas import Chart

TITLES = {
    "binomial": "Logistic regression",
    "gaussian": "Linear regression",
    "poisson": "Poisson regression",
    "cox": "Cox regression",
}


class PageSection(NamedTuple):
    title: str
    chart: Chart | None = None
    table: FigureTable | None = None
    note: str = ""
    kind: str = "numbers"  # of the table


def content(folder: Path, result: Mapping[str, Any]) -> dict[str, Any]:
    """It also leaves each chart in the folder."""
    finding = FINDING.validate_python(result)
    drawn = charts(finding)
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
            PageSection("Who was analysed", drawn["flow"], note=f"The sites: {listed(finding.sites, 200)}."),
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
    if not isinstance(finding, FitResult):
        return
    if finding.site_effects:
        level = "baseline hazard" if finding.family == "cox" else "intercept"
        yield f"Each site has its own {level}, which stays there."
    if finding.clusters:
        yield f"The rows are of {finding.clusters:,} people, and the standard errors allow for that."
    if score := (finding.new_site or {}).get(name := SCORES[finding.family]):
        low, high = map(shown, score.range)
        yield f"At a new site, the {MEASURES[name]} should lie between {low} and {high}."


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
        yield PageSection("Survival", drawn.get("curves"), main_table(finding), note)
    else:
        yield from _of_fit(finding, drawn)


def _of_fit(fit: FitResult, drawn: Mapping[str, Chart]) -> Iterator[PageSection]:
    notes = ["A number's effect is for one unit of it."]
    notes += [f"{name} is set against {level}." for name, level in fit.reference.items()]
    notes += [
        f"The knots of {name} are {', '.join(f'{k:g}' for k in knots)}." for name, knots in fit.knots.items()
    ]
    yield PageSection("Effects", drawn.get("forest"), main_table(fit), " ".join(notes))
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
    if fit.new_site is not None:
        rows = [
            (
                MEASURES[name],
                with_interval(own),
                *(
                    (" to ".join(map(shown, own.range)), str(own.sites))
                    if own
                    else (tables.WITHHELD, "under 3")
                ),
            )
            for name, own in fit.new_site.items()
        ]
        note = (
            "Each site with twenty people, and five of each outcome, is scored by a fit that leaves it out."
            " The scores are pooled by random effects. Perfect calibration has the slope 1 and intercept 0."
        )
        yield PageSection(
            "At a new site",
            table=FigureTable(["", "Mean (95% interval)", "A new site (95%)", "Sites"], rows),
            note=note,
        )
    if scored := tables.performances(fit):
        cells = [
            (
                f"{column} = {level}" if column else level,
                f"{own.about_rows:,}" if own else tables.WITHHELD,
                with_interval(own.score if own else None),
                with_interval(own.observed_over_expected if own else None),
            )
            for column, level, own in scored
        ]
        basis = (
            "a fit that leaves their site out"
            if fit.new_site is not None
            else "the fit that they are part of, which flatters it"
        )
        note = f"Rows are compared within their site, and scored by {basis}. The sums carry slight noise."
        headers = ["", "Rows, about", MEASURES[SCORES[fit.family]], "Observed over expected"]
        yield PageSection("Performance", drawn.get("subgroups"), FigureTable(headers, cells), note)
    if "decision_curve" in drawn:
        yield PageSection("Clinical use", drawn["decision_curve"])
