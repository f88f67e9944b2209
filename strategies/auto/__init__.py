"""`auto`: parts and settings from what the census shows. It sees nothing that a real deployment would not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from unskew.strategies.auto import large_steps
from unskew.strategies.auto.choice import Case, Choice, seen
from unskew.strategies.method import Method
from unskew.strategies.train import Train

__all__ = ["Case", "Choice", "candidates", "choose", "misfits"]

RATES = (0.003, 0.3)  # at which Muon's steps learn


def _is_free(method: Method) -> bool:
    """Whether the loop is auto's to pick, and not one that the job names."""
    return method.name == "auto" and "loop" not in method.given()


def _trains_locally(method: Method) -> bool:
    return bool(method.corrections) or method.curriculum.name != "all" or method.weighting.name != "uniform"


def misfits(method: Method, train: Train) -> Iterator[tuple[str, str]]:
    """Each key that large steps cannot honour, and the method that takes it."""
    if not _is_free(method):
        return
    local, given = 'set method.name = "fedavg", whose sites train for whole epochs', method.given()
    keys = {
        "train.epochs": train.epochs > 1,
        "train.momentum": train.momentum,
        "method.corrections": method.corrections,
        "method.curriculum": method.curriculum.name != "all",
        "method.weighting": "weighting" in given and method.weighting.name != "uniform",
    }
    yield from ((key, local) for key, is_set in keys.items() if is_set)
    is_muon = "optimizer" not in given and train.optimizer == "sgd"
    if "optimizer" in given and method.optimizer.name not in ("muon", "adamw"):
        yield f"method.optimizer = {method.optimizer.name}", 'set method.name = "fedavg" or "summed"'
    if is_muon and "lr" in train.given() and not RATES[0] <= train.lr <= RATES[1]:
        remedy = f'keep it from {RATES[0]} to {RATES[1]}, or set method.name = "minibatch" for small steps'
        yield f"train.lr = {train.lr:g}", remedy


def candidates(method: Method) -> list[Method]:
    """The recipes that the method may turn out to be, as far as they differ in what they disclose."""
    return large_steps.candidates(method) if _is_free(method) else [method]


def choose(case: Case) -> Choice:
    options = [Choice(case.method, {}, (f"The job's own parts call for the {case.method.loop.name} loop.",))]
    if _is_free(case.method) and not _trains_locally(case.method):
        options = list(large_steps.options(case))
    choice = next((option for option in options if case.fits(option)), options[-1])
    if case.rounds == 0:
        why = "There are no rounds, so the refit is all the training; `--dry-run` gives its traffic."
        return replace(choice, reasons=(seen(case.facts), why))
    over = ["Training ends sooner if `method.max_bytes` is reached."] * (not case.fits(choice))
    return replace(choice, reasons=(seen(case.facts), *choice.reasons, *over))
