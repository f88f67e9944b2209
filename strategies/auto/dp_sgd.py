"""DP-SGD's settings from the budget. What the accountant needs follows from the job alone."""

from __future__ import annotations

import math
from dataclasses import replace

from unskew.dp.budget import Budget, Guarantee
from unskew.strategies.auto.choice import Case, Choice, balancing, with_parts
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import LARGE_STEPS, Noised, Summed, muon_rate
from unskew.strategies.parts.optimizers import Muon, Optimizer
from unskew.strategies.presets import PRESETS
from unskew.strategies.state import Facts

CLIP = 1.0  # most rows' gradients are longer, so each counts alike; Muon does not mind the scale
_CLEAR = 0.012  # up to this `blur`, the full rate serves best
_AMPLE = 0.003  # `blur` times the reach: noise grows with it, and the bias from a long tail falls
BYTES = 2.6  # for each weight, site and round, both ways


def pace(method: Method, guarantee: Guarantee, passes: float | None, rounds: int | None) -> tuple[float, int]:
    """The rate and the steps. A small budget bears fewer steps, and a large one gains from larger samples."""
    loop, ample = method.loop, guarantee.epsilon / 3
    most = loop.steps if isinstance(loop, Summed) else 100
    steps = rounds or max(1, round(most * min(1.0, max(0.4, ample**0.5))))
    rate = min(1.0, passes / steps) if passes else min(0.4, max(0.2, 0.2 * ample))
    return (isinstance(loop, Noised) and loop.rate) or float(f"{rate:.3g}"), steps


def choose(case: Case, guarantee: Guarantee) -> tuple[Choice, Budget]:
    """`case.passes` is only what the job gives."""
    facts, method, notes = case.facts, case.method, tuple[str, ...]()
    budget = _budget(case, guarantee)
    if method.name == "auto":
        balance, notes = balancing(facts)
        method = with_parts(method, PRESETS["summed"].parts | balance)
    loop = Noised(rate=budget.rate, reach=_reach(case, budget))
    method = method.model_copy(update={"loop": loop, "optimizer": _steadier(method.optimizer)})
    batch = max(1, round(budget.rate * facts.rows))
    train = LARGE_STEPS | {"clip": CLIP, "batch_size": batch, "lr": _rate(budget, facts)}
    adds = "all of it" if case.why_unmasked else "its share under its mask"
    why = (
        f"Each of {budget.steps:,} steps clips the gradients of about {batch:,} {guarantee.unit}s, and"
        f" adds noise of {budget.noise:g} times the clip. Each site adds {adds}."
    )
    return Choice(method, train, (why, *notes) * (case.method.name == "auto")), budget


def _budget(case: Case, guarantee: Guarantee) -> Budget:
    facts, loop = case.facts, case.method.loop
    budget = Budget(guarantee, facts.charged, *pace(case.method, guarantee, case.passes, case.rounds))
    if (batch := case.train.given().get("batch_size")) and not (isinstance(loop, Noised) and loop.rate):
        rate = float(f"{min(1.0, batch / facts.rows):.4g}")
        steps = max(1, round(case.passes / rate)) if case.passes else budget.steps
        budget = replace(budget, rate=rate, steps=steps, follows_census=True)
    if case.method.max_bytes and case.rounds is None:
        most = max(1, int(case.method.max_bytes / (BYTES * facts.n_params * facts.sites)))
        budget = replace(budget, steps=min(most, budget.steps), follows_census=True)
    return budget


def _reach(case: Case, budget: Budget) -> float | None:
    """Among many classes of images or texts, rows that all count alike learn better, and ranks are wanted."""
    if isinstance(loop := case.method.loop, Noised) and loop.reach is not None:
        return loop.reach
    if not case.facts.is_table and (case.facts.n_classes > 2 or not case.guarded):
        return None
    return float(f"{min(12.0, max(2.0, _AMPLE / blur(budget, case.facts))):.2g}")


def blur(budget: Budget, facts: Facts) -> float:
    """The length of the noise in the mean of all steps, over the longest that a mean gradient can be."""
    return budget.noise * math.sqrt(facts.n_params / budget.steps) / (budget.rate * facts.rows)


def _rate(budget: Budget, facts: Facts) -> float:
    """Muon's steps are as long on noise as on signal, so they shorten as the noise takes over."""
    caution = min(1.0, max(0.3, math.sqrt(_CLEAR / blur(budget, facts))))
    return float(f"{muon_rate(budget.steps) * 1.7 * caution:.3g}")


def _steadier(optimizer: Optimizer) -> Optimizer:
    """A longer memory averages more noise away, and noise leaves nothing for weight decay to prevent."""
    keys = {"beta": 0.8, "weight_decay": 0.0} if isinstance(optimizer, Muon) else {}
    return optimizer.model_copy(update={key: keys[key] for key in keys.keys() - optimizer.model_fields_set})
