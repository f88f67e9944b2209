"""How the server settles a fit's design: its levels, references and knots."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from unskew.analyses.disclosure.gates import Passed, ask
from unskew.analyses.disclosure.overlap import Heads, Overlap, clear
from unskew.analyses.disclosure.releases import Cover
from unskew.analyses.fits.design import FitDesign, knots_key
from unskew.analyses.fits.screening import (
    PROBES,
    Limits,
    OverlapAndScreen,
    Screen,
    TermProfile,
    categories_of,
    probes_of,
    refusal,
    splines_of,
)
from unskew.analyses.quantiles import roundest
from unskew.analyses.statistic import Sites
from unskew.analyses.study import Floats, Mask, StudyContext
from unskew.analyses.terms import Factor, title
from unskew.base.text import listed
from unskew.data.names import class_key, name_key

_OUTER = {3: 0.1, 7: 0.025}  # Harrell's quantile for the first of so many knots, where it is not 0.05


def settle(sites: Sites, earlier: Sequence[Cover]) -> tuple[Passed[Limits], Heads, float]:
    """The design, within the gate that has passed it; who is in the fit; and about how many events."""
    study, screens = sites.study, list[Passed[Screen]]()

    def with_screen(sites: Sites, overlap: Overlap) -> Passed[Overlap]:
        passed, screen = sites.sum(OverlapAndScreen(overlap=overlap))
        screens.append(screen)
        return passed

    _check_columns(study)
    clearance, screen = clear(sites, earlier, with_screen), screens[-1]
    for problem in screen.gate.problems(screen.cells, study):
        raise refusal(problem)
    heads, profile = sites.sum(TermProfile(clearance=clearance, screen=screen))
    design = _design(iter(profile[1:]), heads.flow.analysed, screen, study)
    limits = ask(sites, Limits(clearance=clearance, screen=screen, design=design, sites=len(sites.names)))
    for problem in limits.gate.problems(limits.cells, study):
        raise refusal(problem)
    return limits, heads, float(profile[0])


def _design(profile: Iterator[float], rows: int, screen: Passed[Screen], study: StudyContext) -> FitDesign:
    found, knots, levels = screen.gate.outcomes(screen.cells, study), {}, {}
    for factor in splines_of(study):
        knots[knots_key(factor)] = _knots(factor, np.fromiter(profile, float, len(PROBES)) / rows, study)
    for name in categories_of(study):
        order = np.fromiter(profile, float, len(study.levels(name)))
        levels[name] = _levels(name, found["used", name], order, study)
    return FitDesign(levels=levels, knots=knots)


def _check_columns(study: StudyContext) -> None:
    if study.family == "binomial" and len(classes := study.schema.classes) != 2:
        raise refusal(
            f"a binomial outcome has two values, and {study.outcome} has {listed(classes)}. Make two with"
            " data.relabel or data.derive, or set analysis.family."
        )
    for term in study.analysis.parsed:
        if curved := categories_of(study, tuple(factor.column for factor in term if factor.knots)):
            raise refusal(f"{title(term)} needs numbers, and {curved[0]} holds levels.")


def _knots(factor: Factor, shares: Floats, study: StudyContext) -> tuple[float, ...]:
    """Round numbers near Harrell's quantiles."""
    probes, outer = probes_of(factor, study), _OUTER.get(factor.knots, 0.05)
    near, slack = (
        np.interp(np.linspace(outer, 1 - outer, factor.knots), np.sort(shares), probes),
        np.ptp(probes) / 300,
    )
    knots = np.unique([roundest(at - slack, at + slack) for at in near.tolist()])
    if len(knots := knots[np.diff(knots, prepend=-np.inf) > 3 * slack]) < 3:
        raise refusal(f"{factor.column} has too few different values for a spline. Use it as it is.")
    return tuple(knots.tolist())


def _levels(name: str, used: Mask, order: Floats, study: StudyContext) -> tuple[int, ...]:
    names, codes = study.levels(name), np.flatnonzero(used).tolist()
    wanted = {name_key(column): level for column, level in study.analysis.reference.items()}.get(
        name_key(name)
    )
    choices = [code for code in codes if wanted is None or class_key(names[code]) == class_key(wanted)]
    if not choices:
        known = listed(names[code] for code in codes)
        raise refusal(f"analysis.reference has {wanted!r} for {name}, whose levels are {known}.")
    first = max(choices, key=order.__getitem__)
    return first, *(code for code in codes if code != first)
