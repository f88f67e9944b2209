"""A finding's figures as tables: whole for CSV files, and rounded as a paper prints them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unskew.analyses.results import (
    ALL,
    INTERCEPT,
    AnyFinding,
    ChiSquared,
    Curves,
    DateSummary,
    FitResult,
    Frequencies,
    GroupSummary,
    Interval,
    NumberSummary,
    Performance,
    Summary,
    TableOne,
    Validation,
)
from unskew.data.names import name_key
from unskew.trained.csv_output import cell

Cell = str | float | None
WITHHELD = "–"
RATIOS = {"binomial": "Odds ratio", "poisson": "Rate ratio", "cox": "Hazard ratio", "gaussian": "Coefficient"}
FIGURES = ("score", "observed_over_expected", "slope", "intercept")  # of a `Performance`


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
    return {"flow": flow} | _of_fit(finding)


def _long(finding: TableOne) -> Iterator[tuple[Cell, ...]]:
    for name, group in (finding.groups | finding.ungrouped).items():
        yield name, "", "rows", "", group.rows
        for column, own in group.columns.items():
            if isinstance(own, Frequencies):
                yield from ((name, column, "count", level, count) for level, count in own.levels.items())
            else:
                sd = {"sd_days": own.sd_days} if isinstance(own, DateSummary) else {"sd": own.sd}
                quartiles = zip(("q1", "median", "q3"), own.quartiles or [None] * 3, strict=True)
                figures: list[tuple[str, Cell]] = [("mean", own.mean), *sd.items(), *quartiles]
                yield from ((name, column, figure, "", value) for figure, value in figures)
            yield name, column, "missing", "", own.missing


def _of_fit(fit: FitResult) -> dict[str, FigureTable]:
    def tests(found: dict[str, ChiSquared] | None) -> FigureTable:
        return FigureTable(
            ["term", "chi2", "df", "p"], [(term, *dict(own).values()) for term, own in (found or {}).items()]
        )

    coefficients = [(term, *dict(own).values()) for term, own in fit.coefficients.items()]
    points = [
        (term, own.reference, *point)
        for term, own in fit.splines.items()
        for point in zip(own.values, own.estimate, own.low, own.high, strict=True)
    ]
    found = {
        "coefficients": FigureTable(["term", "estimate", "se", "low", "high", "p"], coefficients),
        "splines": FigureTable(["term", "reference", "value", "estimate", "low", "high"], points),
        "tests": tests(fit.tests),
        "proportional_hazards": tests(fit.proportional_hazards),
    }
    return {name: table for name, table in found.items() if table.rows} | validation_files(fit)


def validation_files(found: Validation) -> dict[str, FigureTable]:
    def parts(own: Interval | None) -> tuple[Cell, ...]:
        return (own.estimate, own.low, own.high) if own else (None,) * 3

    pooled = [(key, *parts(own), *own.range, own.sites) for key, own in (found.new_site or {}).items() if own]
    scored = [
        (
            *names,
            own.about_rows if own else None,
            *(end for key in FIGURES for end in parts(getattr(own, key, None))),
        )
        for *names, own in performances(found)
    ]
    keys = [f"{key}{end}" for key in (found.score_name, *FIGURES[1:]) for end in ("", "_low", "_high")]
    decisions, bands = (dict(own or {}).values() for own in (found.decision_curve, found.calibration_curve))
    tables: dict[str, tuple[list[str], Sequence[Sequence[Cell]]]] = {
        "new_site": (["measure", "estimate", "low", "high", "range_low", "range_high", "sites"], pooled),
        "subgroups": (["column", "level", "about_rows", *keys], scored),
        "decision_curve": (["threshold", "model", "everybody"], [*zip(*decisions, strict=True)]),
        "calibration_curve": (["about_rows", "predicted", "observed"], [*zip(*bands, strict=True)]),
    }
    return {name: FigureTable(headers, rows) for name, (headers, rows) in tables.items() if rows}


def performances(found: Validation) -> list[tuple[str, str, Performance | None]]:
    levels = [(column, *own) for column, each in (found.subgroups or {}).items() for own in each.items()]
    return [("", "all", found.performance), *levels] if found.performance else []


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


def with_interval(own: Interval | None, least: int = 3) -> str:
    """All three to the same place: for `least` digits, and for enough to tell the ends apart."""
    if own is None:
        return WITHHELD
    figures, width = (own.estimate, own.low, own.high), max(own.high - own.low, 1e-300)
    if not 1e-4 <= (largest := max(map(abs, figures))) < 1e9 or 0 < own.low < largest / 100:
        estimate, low, high = (shown(value, least) for value in figures)
    else:
        size = math.floor(math.log10(max(abs(own.estimate), min(largest, 0.1))))
        places = int(np.clip(max(least - 1 - size, -math.floor(math.log10(width))), 0, 9))
        estimate, low, high = (
            f"{round(value, places) + 0.0:,.{places}f}".replace("-", "−") for value in figures
        )
    return f"{estimate} ({low} to {high})"


def effects(fit: FitResult) -> dict[str, Interval | None]:
    """As ratios, unless the outcome is Gaussian. A spline's coefficients mean nothing one by one."""

    def back(value: float) -> float:
        return value if fit.family == "gaussian" else math.exp(min(max(value, -700), 700))

    return {
        name: None
        if own.estimate is None or own.low is None or own.high is None
        else Interval(estimate=back(own.estimate), low=back(own.low), high=back(own.high))
        for name, own in fit.coefficients.items()
        if name != INTERCEPT and "spline(" not in name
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
        is_flag = _ones(*found[0]) is not None
        lines = [_lines(group, own, is_flag) for group, own in found]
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


def _ones(group: GroupSummary, own: Summary) -> int | None:
    """Of a column that holds only 0 and 1, as its exact mean and deviation show."""
    if not isinstance(own, NumberSummary) or own.missing is None or own.mean is None or own.sd is None:
        return None
    ones = round(own.mean * (rows := group.rows - own.missing))
    figures = [own.mean * rows, own.sd**2 * (rows - 1)]
    return ones if np.allclose(figures, [ones, ones - ones**2 / rows], 1e-9, 1e-6) else None


def _lines(group: GroupSummary, own: Summary, is_flag: bool) -> dict[str, str]:
    def counted(count: int | None) -> str:
        return WITHHELD if count is None else f"{count:,} ({100 * count / group.rows:.1f}%)"

    if isinstance(own, Frequencies):
        return {f"{level} ": counted(count) for level, count in own.levels.items()} | {
            "missing": counted(own.missing)
        }
    if isinstance(own, DateSummary):
        (low, middle, high), mean = own.quartiles or ("",) * 3, f"{own.mean} ({shown(own.sd_days)} days)"
    elif is_flag:
        ones = None if own.mean is None or own.missing is None else own.mean * (group.rows - own.missing)
        return {"1 ": counted(None if ones is None else round(ones)), "missing": counted(own.missing)}
    else:
        low, middle, high = (f"{value:,.6g}".replace("-", "−") for value in own.quartiles or (0, 0, 0))
        mean = f"{shown(own.mean)} ({shown(own.sd)})"
    return {
        "mean (SD)": WITHHELD if own.mean is None else "≈ " * own.approximate + mean,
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
