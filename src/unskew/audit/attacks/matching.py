"""Made-up rows are fitted until their gradients are the ones that were seen (Zhu et al. 2019)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from unskew.audit.attacks.attack import OnTrace
from unskew.audit.finding import NotTried
from unskew.audit.fitting.clues import RareColumns, WholeGradient
from unskew.audit.fitting.descent import fitted
from unskew.audit.fitting.prior import Prior
from unskew.audit.observations import Observation
from unskew.audit.recording import Trace
from unskew.audit.viewpoint import Viewpoint
from unskew.reports.audit_result import Count

_WORK = 8e10  # rows times weights, over all steps
_OVERHEAD = 150  # a step costs as much as so many rows more
_MOST_STEPS = 4000
_MOST_CLUES = 100
_MOST_INPUTS = 1024
_LEAST_VISITS = 150  # steps for each row; with fewer, even a gradient without noise gives up few
_EARLY_PASSES = 16  # without noise these are enough, and an untrained model is the easiest to invert
_RARE = 20  # holders


def _dense_gradients(trace: Trace, view: Viewpoint) -> list[Observation]:
    if not trace.is_dense:
        raise NotTried(f"It is built for the models linear and mlp, and this is {trace.model}.")
    if trace.inputs > _MOST_INPUTS:
        raise NotTried(f"It is built for rows of up to {_MOST_INPUTS:,} inputs.")
    return view.gradients(trace)


def _steps(seen: Sequence[Observation], effort: float) -> int:
    rows = sum(len(one.rows) for one in seen) / len(seen)
    return int(effort * min(_MOST_STEPS, _WORK / (rows + _OVERHEAD) / len(seen[0].vector)))


def _visits(seen: Sequence[Observation], effort: float) -> float:
    rows = torch.cat([one.rows for one in seen])
    return _steps(seen, effort) * len(rows) / len(seen) / len(rows.unique())


def _spread(seen: Sequence[Observation], most: int) -> list[Observation]:
    """About `most`, of whole rounds that lie evenly over the run."""
    rounds = sorted({one.round for one in seen})
    count = max(1, min(len(rounds), most * len(rounds) // len(seen)))
    kept = {rounds[at * len(rounds) // count] for at in range(count)}
    return [one for one in seen if one.round in kept][:most]


def _early(seen: list[Observation], rows: int) -> list[Observation]:
    taken = torch.tensor([len(one.rows) for one in seen]).cumsum(0)
    return seen[: max(1, int((taken <= _EARLY_PASSES * rows).sum()))]


def _affordable(seen: list[Observation], effort: float) -> list[Observation]:
    """Fewer rows attacked well show more than all attacked badly."""
    while (visits := _visits(seen, effort)) < _LEAST_VISITS * min(1, effort):
        if len(seen) == 1:
            needed = math.ceil(effort * _LEAST_VISITS / max(visits, 1))
            raise NotTried(f"A sum has so many rows that it needs `--effort {needed}`.")
        seen = seen[: len(seen) * 3 // 4]
    return seen


def _most_clues(trace: Trace, view: Viewpoint) -> int:
    return max(16, int(_MOST_CLUES * view.effort * math.sqrt(1 + len(view.repeats(trace)))))


class Matching(OnTrace):
    name, title = "gradient_matching", "Gradient matching"
    how = (
        "Makes up rows, and adjusts them until they would have given the very sums that were seen, over many"
        " rounds. It allows for noise, and uses what rows of this kind usually look like."
    )

    def on(self, trace: Trace, view: Viewpoint) -> Count:
        seen, population = _dense_gradients(trace, view), trace.population
        prior, generator = Prior.of(population, view.site, trace.scaling.is_flag), view.generator(self.name)
        probe, most = WholeGradient(seen[0], trace.shapes, population.labels), _most_clues(trace, view)
        probe.refresh(prior.centres, prior.noise(len(prior.centres), generator))
        # A linear model's gradient has few numbers, so it takes every round to have enough.
        wants_all = probe.is_noisy or len(trace.shapes) == 2
        seen = _spread(seen, most) if wants_all else _early(seen, len(population.rows))[:most]
        seen = _affordable(seen, view.effort)
        clues = [WholeGradient(one, trace.shapes, population.labels) for one in seen]
        guesses = fitted(clues, prior, max(1, _steps(seen, view.effort)), generator)
        attacked = torch.cat([one.rows for one in seen]).unique()
        return population.misses(guesses).among(attacked).counted()


class RareInputs(OnTrace):
    name, title = "rare_inputs", "Rare inputs"
    how = (
        "Looks only at the part of each sum that belongs to a rare category, or to a number that few rows"
        " have. Just those few rows add to it, so no crowd hides them."
    )

    def on(self, trace: Trace, view: Viewpoint) -> Count:
        seen, population = _dense_gradients(trace, view), trace.population
        usual = population.rows.mode(0).values
        holders = (population.rows != usual) & population.unknown_to(view.site)[:, None]
        holders &= holders.sum(0) <= min(_RARE, int(population.unknown_to(view.site).sum()) // 4)
        if not (seen := [one for one in seen if holders[one.rows].any()]):
            raise NotTried("No input is that rare.")
        seen = _spread(seen, 2 * _most_clues(trace, view))
        clues = [RareColumns(one, trace.shapes, population.labels, holders, usual) for one in seen]
        prior = Prior.of(population, view.site, trace.scaling.is_flag)
        steps = _steps([one.only(holders.any(1)) for one in seen], view.effort / 2)
        return population.marked(fitted(clues, prior, max(1, steps), view.generator(self.name)), view.site)
