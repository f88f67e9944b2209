"""`auto`: parts and settings from what the census shows. It sees nothing that a real deployment would not."""

from __future__ import annotations

import math
from dataclasses import replace

from unskew.base.wording import size
from unskew.strategies.auto import large_steps, small_steps
from unskew.strategies.auto.choice import Case, Choice, seen
from unskew.strategies.method import Method
from unskew.strategies.train import Train

__all__ = ["Case", "Choice", "candidates", "choose", "small_step_keys"]

_SMALL_STEP_TRAIN = ("lr", "batch_size", "momentum", "epochs", "compression")
_SMALL_STEP_PARTS = ("loop", "optimizer", "corrections", "curriculum", "weighting")


def small_step_keys(method: Method, train: Train) -> list[str]:
    """The given keys whose values were chosen for small steps or local epochs, and would ruin large steps."""
    parts = [f"method.{key}" for key in _SMALL_STEP_PARTS if key in method.given()]
    keys = [f"train.{key}" for key in _SMALL_STEP_TRAIN if key in train.given()]
    return parts + keys + ["train.optimizer"] * (train.optimizer != "sgd")


def candidates(method: Method, train: Train) -> list[Method]:
    """The recipes that the method may turn out to be, as far as they differ in what they disclose."""
    if method.name != "auto":
        return [method]
    small = small_step_keys(method, train)
    return small_steps.candidates(method) if small else large_steps.candidates(method)


def choose(case: Case) -> Choice:
    small = small_step_keys(case.method, case.train)
    options = list(small_steps.options(case) if small else large_steps.options(case))
    choice = next((option for option in options if case.fits(option)), options[-1])
    if case.rounds == 0:
        why = "There are no rounds, so the refit is all the training; `--dry-run` gives its traffic."
        return replace(choice, reasons=(seen(case.facts), why))
    cost = f"Training sends about {size(case.cost(choice))} in {math.ceil(case.round_count(choice)):,} rounds"
    over = (
        "; `method.max_bytes` sets a limit." if case.fits(choice) else ", over the limit; lower the budget."
    )
    return replace(choice, reasons=(seen(case.facts), *choice.reasons, cost + over))
