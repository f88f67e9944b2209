"""The server's side of `kaplan-meier`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from scipy import special

from unskew.analyses import quantiles
from unskew.analyses.curves.steps import NOISE, AtRisk, EventRanks, Events, Grid, LogRank, StepSizes
from unskew.analyses.disclosure.gates import Passed, ask
from unskew.analyses.disclosure.overlap import CohortHeadcount, Overlap
from unskew.analyses.results import ALL, Curve, Curves
from unskew.analyses.statistic import Sites
from unskew.analyses.study import Floats, Z
from unskew.base.text import listed

MOST_STEPS = 60
_STEP = 7  # events that a step is meant to have, so that most have five
_TOLERANCE = 0.003  # the grid's error, as a deviation, at which a curve ends
_ENDS_EARLY = "Later events are too far apart for steps of five to follow them closely, so these curves end"


def curves(sites: Sites, clearance: Passed[Overlap]) -> Curves:
    study, codes = sites.study, clearance.gate.selection.groups
    heads = sites.sum(CohortHeadcount(clearance=clearance))
    sizes = _steps_of_five(sites, clearance, _grids(sites, clearance, max(len(codes), 1)))
    events, positions = sites.sum(Events(clearance=clearance, sizes=sizes))
    middle = (positions / events.clip(min=1)).clip(0.01, 1 - 1e-6)
    at_risk = sites.sum(AtRisk(clearance=clearance, sizes=sizes, lateness=middle / (1 - middle)))
    gate, passed = sizes.gate, sizes.cells.reshape(3, -1)
    names = [study.levels(study.analysis.by or "")[code] for code in codes] or [ALL]
    parts = zip(
        heads.groups,
        gate.grids,
        gate.by_group(np.vstack([events, at_risk])),
        gate.by_group(passed),
        strict=True,
    )
    groups = {
        name: _curve(int(rows), grid, *own[:, :-1], is_rough=not fine[2].all())
        for name, (rows, grid, own, fine) in zip(names, parts, strict=True)
    }
    notes = [f"{name} has too few events for a curve." for name, own in groups.items() if not own.times]
    prefix = f"{study.analysis.by} = " if study.analysis.by else ""
    if ends := [
        f"{prefix}{name} at {own.times[-1]:g}"
        for (name, own), fine in zip(groups.items(), gate.by_group(passed), strict=True)
        if own.times and (fine[1, -1] or len(own.times) < fine.shape[1] - 1)
    ]:
        notes.append(f"{_ENDS_EARLY}: {listed(ends, 8)}.")
    p = (
        _logrank_p(sites.sum(LogRank(clearance=clearance, sizes=sizes)))
        if codes[1:] and passed[1].any()
        else None
    )
    if p is None and codes[1:]:
        notes.append(
            "There is no log-rank test, which compares groups within sites: no site has events in two."
        )
    flow = heads.flow
    return Curves(
        sites=sites.names,
        rows=flow.analysed,
        flow=flow,
        clusters=heads.people if heads.people < flow.analysed else None,
        notes=notes,
        by=study.analysis.by,
        time=study.data.time or "",
        groups=groups,
        logrank_p=p,
    )


def _grids(sites: Sites, clearance: Passed[Overlap], count: int) -> list[Grid]:
    """For each group, times with about as many events between each two."""

    def ranks(groups: Sequence[int], probes: Floats) -> Floats:
        return sites.sum(EventRanks(clearance=clearance, groups=tuple(groups), probes=probes))

    totals = ranks(range(count), np.tile([np.inf] + [np.nan] * (quantiles.PROBES - 1), count))[:, 0]
    groups, searches = [], []
    for group, total in enumerate(totals):
        steps = int(np.clip(total // _STEP - 1, 1, MOST_STEPS))
        wanted = np.linspace(0, max(total - _STEP, total * 0.75), steps + 1)[1:] if total > 2 else ()
        handful = max(5.0, total / MOST_STEPS / 2)
        searches += [quantiles.Search(rank, total, 100.0, 100.0, handful, low=-1.0) for rank in wanted]
        groups += [group] * len(wanted)
    times = np.array(quantiles.search(searches, lambda probes: ranks(groups, probes))).clip(min=0)
    return [tuple(np.unique(times[np.equal(groups, group)]).tolist()) for group in range(count)]


def _steps_of_five(sites: Sites, clearance: Passed[Overlap], grids: Sequence[Grid]) -> Passed[StepSizes]:
    """Join steps until each has five events, and the time after the last has five or none."""
    while True:
        sizes = ask(sites, gate := StepSizes(clearance=clearance, grids=tuple(grids)))
        joined = []
        for grid, (not_few, five, _) in zip(grids, gate.by_group(sizes.cells.reshape(3, -1)), strict=True):
            dropped = np.zeros(len(grid), bool)
            for step in np.flatnonzero(~five[:-1]):  # each joins the next, and is then asked about again
                dropped[step] = not (step and dropped[step - 1] and not not_few[step - 1])
            if len(grid) and not (dropped.any() or not_few[-1]):
                dropped[-1] = True
            joined.append(tuple(np.array(grid)[~dropped].tolist()))
        if joined == list(grids):
            return sizes
        grids = joined


def _curve(rows: int, grid: Grid, events: Floats, later: Floats, exposed: Floats, *, is_rough: bool) -> Curve:
    """With Greenwood's interval on the log-log scale. It ends where the grid makes it doubtful."""
    events = events.round()
    at_risk = np.array(list(accumulate(zip(events, later.round(), strict=True), _fewer, initial=float(rows))))
    exposed = exposed.clip(at_risk[1:] + events - 3 * NOISE, at_risk[:-1] + 3 * NOISE).clip(min=events)
    survival = np.cumprod(1 - events / exposed).clip(1e-12)
    se = np.sqrt(np.cumsum(events / (exposed * (exposed - events).clip(min=1e-6))))
    counted, censored = exposed - events - at_risk[1:], -np.diff(at_risk) - events
    unsure = 2 * np.minimum(counted, censored - counted).clip(min=0)
    error = np.sqrt(np.cumsum((events * unsure**2 / 12 + (events * NOISE * is_rough) ** 2) / exposed**4))
    sure = np.logical_and.accumulate(
        survival * error <= np.maximum(_TOLERANCE, survival * se / (8 if rows > 400 else 3))
    )
    times, survival, width = (
        np.array(grid)[sure],
        survival[sure],
        np.exp((Z * se / -np.log(survival)).clip(max=50))[sure],
    )
    halved = len(times) and survival[-1] <= 0.5
    return Curve(
        rows=rows,
        times=times.tolist(),
        survival=survival.round(6).tolist(),
        low=(survival**width).round(6).tolist(),
        high=(survival ** (1 / width)).round(6).tolist(),
        at_risk=at_risk[1:][sure].astype(int).tolist(),
        events=events[sure].astype(int).tolist(),
        median=float(f"{np.interp(-0.5, -np.append(1, survival), np.append(0, times)):.3g}")
        if halved
        else None,
        approximate=is_rough,
    )


def _fewer(before: float, step: tuple[float, float]) -> float:
    """Noise must not bring anybody back."""
    return max(min(step[1], before - step[0]), 0)


def _logrank_p(total: Floats) -> float | None:
    spread, axes = np.linalg.eigh(total[1:])
    if not (used := spread > 1e-9).any():
        return None
    return float(special.chdtrc(used.sum(), ((total[0] @ axes[:, used]) ** 2 / spread[used]).sum()))
