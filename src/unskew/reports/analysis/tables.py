"""A finding's figures as tables: whole for CSV files, and rounded as a paper prints them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unskew.analyses.results import (
    ALL,
    INTERCEPT,
    SCORES,
    AnyFinding,
    ChiSquared,
    Curves,
    FitResult,
    Frequencies,
    GroupSummary,
    Interval,
    NumberSummary,
    Performance,
    TableOne,
)
from unskew.data.names import name_key
from unskew.trained.csv_output import cell

Cell = str | float | None
WITHHELD = "–"
RATIOS = {"binomial": "Odds ratio", "poisson": "Rate ratio", "cox": "Hazard ratio", "gaussian": "Coefficient"}
MEASURES = {"auc": "AUC", "c_index": "C-index", "r2": "R²"} | {
    name: f"Calibration {name}" for name in ("slope", "intercept")
}


class FigureTable(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def csv(self) -> str:
        """A withheld figure is an empty field."""
        lines = (
            [cell(own) if isinstance(own, str) else "" if own is None else repr(own) for own in row]
            for row in (self.headers, *self.rows)
        )
        return "".join(",".join(line) + "\n" for line in lines)


def files(finding: AnyFinding) -> dict[str, FigureTable]:
    """By the name of each CSV file."""
    flow = FigureTable(["rows", "count"], [(k, n) for k, n in finding.flow if k != "thinned"])
    if isinstance(finding, TableOne):
        inventory = [(site, *entry) for site, own in finding.inventory.items() for entry in own.items()]
        return {
            "flow": flow,
            "table1": FigureTable(["group", "column", "figure", "level", "value"], [*_long(finding)]),
            "inventory": FigureTable(["site", "column", "type"], inventory),
        }
    if isinstance(finding, Curves):
        keys = ("times", "survival", "low", "high", "at_risk", "events")
        rows = [
            (name, *row)
            for name, own in finding.groups.items()
            for row in zip(*(getattr(own, k) for k in keys), strict=True)
        ]
        return {"flow": flow, "curves": FigureTable(["group", "time", *keys[1:]], rows)}
    return {"flow": flow} | {name: table for name, table in _of_fit(finding).items() if table.rows}


def _long(finding: TableOne) -> Iterator[tuple[Cell, ...]]:
    for name, group in (finding.groups | finding.ungrouped).items():
        yield name, "", "rows", "", group.rows
        for column, own in group.columns.items():
            if isinstance(own, Frequencies):
                yield from ((name, column, "count", level, count) for level, count in own.levels.items())
            else:
                figures = zip(
                    ("mean", "sd", "q1", "median", "q3"),
                    (own.mean, own.sd, *(own.quartiles or [None] * 3)),
                    strict=True,
                )
                yield from ((name, column, figure, "", value) for figure, value in figures)
            yield name, column, "missing", "", own.missing


def _of_fit(fit: FitResult) -> dict[str, FigureTable]:
    def parts(own: Interval | None) -> tuple[Cell, ...]:
        return (own.estimate, own.low, own.high) if own else (None,) * 3

    def tests(found: dict[str, ChiSquared] | None) -> FigureTable:
        return FigureTable(
            ["term", "chi2", "df", "p"], [(term, *dict(own).values()) for term, own in (found or {}).items()]
        )

    coefficients = [(term, *dict(own).values()) for term, own in fit.coefficients.items()]
    pooled = [(name, *parts(own), *own.range, own.sites) for name, own in (fit.new_site or {}).items() if own]
    scored = [
        (
            *names,
            own.about_rows if own else None,
            *parts(own.score if own else None),
            *parts(own.observed_over_expected if own else None),
        )
        for *names, own in performances(fit)
    ]
    intervals = [
        f"{name}{end}"
        for name in (SCORES[fit.family], "observed_over_expected")
        for end in ("", "_low", "_high")
    ]
    curve = dict(fit.decision_curve or {}).values()
    return {
        "coefficients": FigureTable(["term", "estimate", "se", "low", "high", "p"], coefficients),
        "tests": tests(fit.tests),
        "proportional_hazards": tests(fit.proportional_hazards),
        "new_site": FigureTable(
            ["measure", "estimate", "low", "high", "range_low", "range_high", "sites"], pooled
        ),
        "subgroups": FigureTable(["column", "level", "about_rows", *intervals], scored),
        "decision_curve": FigureTable(["threshold", "model", "everybody"], [*zip(*curve, strict=True)]),
    }


def performances(fit: FitResult) -> list[tuple[str, str, Performance | None]]:
    levels = [(column, *own) for column, found in (fit.subgroups or {}).items() for own in found.items()]
    return [("", "all", fit.performance), *levels] if fit.performance else []


def shown(value: float | None, digits: int = 3) -> str:
    """To so many significant digits, and all of the whole part."""
    if value is None:
        return WITHHELD
    if value and not 1e-4 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}".replace("-", "−")
    places = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(places, 0)}f}".replace("-", "−")


def shown_p(p: float | None) -> str:
    return WITHHELD if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def with_interval(own: Interval | None) -> str:
    """With digits enough to tell the ends apart."""
    if own is None:
        return WITHHELD
    digits = int(
        np.clip(np.ceil(np.log10((abs(own.estimate) + 1e-300) / max(own.high - own.low, 1e-300))) + 1, 3, 8)
    )
    return f"{shown(own.estimate, digits)} ({shown(own.low, digits)} to {shown(own.high, digits)})"


def effects(fit: FitResult) -> dict[str, Interval | None]:
    """As ratios, unless the outcome is Gaussian."""

    def back(value: float) -> float:
        return value if fit.family == "gaussian" else math.exp(min(max(value, -700), 700))

    return {
        name: None
        if own.estimate is None or own.low is None or own.high is None
        else Interval(estimate=back(own.estimate), low=back(own.low), high=back(own.high))
        for name, own in fit.coefficients.items()
        if name != INTERCEPT
    }


def printed_coefficients(fit: FitResult) -> FigureTable:
    ratios = effects(fit)
    rows = [
        (
            name,
            with_interval(ratios[name]) if name in ratios else "",
            shown_p(own.p),
            shown(own.estimate, 4),
            shown(own.se),
        )
        for name, own in fit.coefficients.items()
    ]
    return FigureTable(
        ["Term", f"{RATIOS[fit.family]} (95% interval)", "p", "Estimate", "Standard error"], rows
    )


def printed_tests(tests: dict[str, ChiSquared]) -> FigureTable:
    rows = [(term, shown(own.chi2), str(own.df), shown_p(own.p)) for term, own in tests.items()]
    return FigureTable(["Term", "χ²", "Degrees of freedom", "p"], rows)


def printed_table_one(finding: TableOne) -> FigureTable:
    groups = finding.groups | finding.ungrouped
    rows: list[Sequence[Cell]] = []
    for column in next(iter(groups.values())).columns:
        found = [(group, group.columns[column]) for group in groups.values()]
        lines = [_lines(group, own) for group, own in found]
        rows.append([column, *[""] * len(groups)])
        names = dict.fromkeys(name for own in lines for name in own)
        if all(own.missing == 0 for _, own in found):
            del names["missing"]
        rows += [
            [f"    {name}", *(own.get(name, "0") for own in lines)]
            for name in sorted(names, key="missing".__eq__)
        ]
    return FigureTable(
        [
            "",
            *(
                f"{f'{finding.by} = ' * (name != ALL)}{name} (n = {own.rows:,})"
                for name, own in groups.items()
            ),
        ],
        rows,
    )


def _lines(group: GroupSummary, own: Frequencies | NumberSummary) -> dict[str, str]:
    def counted(count: int | None) -> str:
        return WITHHELD if count is None else f"{count:,} ({100 * count / group.rows:.1f}%)"

    if isinstance(own, Frequencies):
        return {f"{level} ": counted(count) for level, count in own.levels.items()} | {
            "missing": counted(own.missing)
        }
    low, middle, high = (f"{value:,.6g}".replace("-", "−") for value in own.quartiles or (0, 0, 0))
    return {
        "mean (SD)": WITHHELD
        if own.mean is None
        else f"{'≈ ' * own.approximate}{shown(own.mean)} ({shown(own.sd)})",
        "median (quartiles)": f"{middle} ({low} to {high})" if own.quartiles else WITHHELD,
        "missing": counted(own.missing),
    }


def printed_inventory(finding: TableOne) -> FigureTable:
    names = {name_key(name): name for own in finding.inventory.values() for name in own}
    by_site = {
        site: {name_key(n): kind for n, kind in own.items()} for site, own in finding.inventory.items()
    }
    rows = []
    for key, name in names.items():
        kinds: dict[str, list[str]] = {}
        for site, own in by_site.items():
            kinds.setdefault(own.get(key, "absent"), []).append(site)
        usual, *others = sorted(kinds, key=lambda kind: (kind == "absent", -len(kinds[kind])))
        exceptions = "; ".join(f"{kind} at {', '.join(kinds[kind])}" for kind in others)
        why = {name_key(n): reason for n, reason in finding.left_out.items()}.get(key)
        rows.append([name, usual, exceptions or "all alike", f"left out: {why}" if why else ""])
    return FigureTable(["Column", "Type", "Sites", ""], rows)
