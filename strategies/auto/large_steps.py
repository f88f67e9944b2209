"""`auto`'s recipes: about a hundred large steps, on masked sums or under a robust rule."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from unskew.strategies.auto.choice import Case, Choice, aligned, balancing, has_long_tail, robust, with_parts
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import LARGE_STEPS, LEAST_ROWS, default_passes, muon_rate
from unskew.strategies.parts.optimizers import Muon
from unskew.strategies.presets import MUON, PRESETS
from unskew.strategies.state import Facts

CONVOLUTION_ROUNDS, CHEAP_ROUND = 300, 1_000_000  # for networks of up to that many weights
LOCAL = {"loop": "epochs", "weighting": "size"}
ROBUST_ROUNDS = 200
TWO_CLASS_IMBALANCE = 20  # that gets the whole lift; it only sets a threshold, which the user can move
AMPLE_ROWS, LEAST_RATE = 30_000, 0.35  # a table with fewer rows gets shorter steps, down to that share
# A robust step has fewer rows than a summed one and weighs some double, so it learns wrong labels sooner.
ROBUST_RATE, ROBUST_MOMENTUM = 0.3, 0.5
# Under the guard each site adds all its noise to a step of any size, and that takes up part of the step.
NOISY_ROUNDS, NOISY_RATE = 100, 0.75
NARROW = 600  # inputs; a row with fewer needs much noise
SWAMPED = 40  # a step is mostly noise from (inputs / this) ** 2 weights a row


def _needs_single_updates(method: Method) -> bool:
    return bool(method.tolerate) or not method.defence.is_mean


def candidates(method: Method) -> list[Method]:
    if _needs_single_updates(method):
        return [with_parts(method, {"loop": "strata"}), with_parts(method, aligned(2))]
    return [with_parts(method, PRESETS["summed"].parts)]


def options(case: Case) -> Iterator[Choice]:
    """From the most accurate to the cheapest."""
    if _needs_single_updates(case.method):
        choice = _robust(case)
    elif case.facts.batch_norm and not case.facts.long_lived:
        why = (
            "Sites train locally for whole epochs, since BatchNorm across sites needs a process that lives"
            ' between messages. For large steps, set model.norm = "group".'
        )
        yield Choice(with_parts(case.method, LOCAL, refit=case.facts.can_refit), {}, (why,), masked=True)
        return
    else:
        choice = _through_noise(case, _steadied(case, _summed(case)))
    yield choice
    if case.rounds is None and case.method.max_bytes:
        rounds = max(1, int(case.round_count(choice) * case.method.max_bytes / case.cost(choice)))
        yield replace(choice, rounds=rounds).but("To save bytes, there are fewer rounds.")


def _gains_from_more(facts: Facts) -> bool:
    return facts.convolves and facts.n_params <= CHEAP_ROUND


def _summed(case: Case) -> Choice:
    balance, notes = balancing(case.facts, TWO_CLASS_IMBALANCE if case.facts.n_classes == 2 else 100)
    steps = case.steps or CONVOLUTION_ROUNDS * _gains_from_more(case.facts)
    longer = {"loop": {"name": "summed", "steps": steps}} if steps else {}
    shorter, decay, why_held = _for_tables(case.facts)
    notes += why_held
    if (batch := case.train.given().get("batch_size", LEAST_ROWS)) < min(LEAST_ROWS, case.facts.rows):
        decay |= {"micro_batch": batch}
        notes += (
            f"A site holds train.batch_size = {batch} rows at once, and adds up such batches for a step.",
        )
    choice = Choice(
        with_parts(case.method, PRESETS["summed"].parts | balance | longer | shorter), decay, notes
    )
    rows = case.round_samples(choice)
    why = f"Each step sums the gradients of {rows:,.0f} rows across the sites, as pooled training would."
    if case.why_unmasked:
        seen = f"Since {case.why_unmasked}, there are no masks: the server sees each site's own gradient."
    else:
        seen = "The sums are masked: the server sees no single site's gradient."
    choice = replace(choice, reasons=(why, seen, *notes))
    if case.facts.batch_norm:
        choice = choice.but(
            "BatchNorm is shared exactly, which costs two more round trips for each such layer in every"
            ' round. GroupNorm needs none: set model.norm = "group", or in a model of your own put it in'
            " BatchNorm's place."
        )
    return choice


def _for_tables(facts: Facts) -> tuple[dict[str, Any], dict[str, Any], tuple[str, ...]]:
    """Parts, [train] keys and the reason. Muon overfits a small table, but many classes need its rate."""
    if not facts.is_table or facts.rows >= AMPLE_ROWS:
        return {}, {}, ()
    rate = 1.0 if facts.n_classes > 2 else round(max(LEAST_RATE, math.sqrt(facts.rows / AMPLE_ROWS)), 2)
    why = f"Against overfitting so small a table, weights decay{' and steps are shorter' * (rate < 1)}."
    return (
        {"optimizer": MUON | {"lr": rate}},
        {"weight_decay": float(f"{min(0.01, 8 / facts.rows):.2g}")},
        (why,),
    )


def _through_noise(case: Case, choice: Choice) -> Choice:
    """Muon's step has a fixed length, so the guard's noise crowds the gradient out of it.

    A small network then stays too flat to name a rare class, since the decay stays whole. In a large one the
    noise soon outweighs what the weights have learnt.
    """
    facts, muon = case.facts, choice.method.optimizer
    if not (case.guarded and facts.width and isinstance(muon, Muon)) or "optimizer" in case.method.given():
        return choice
    stride = 1 if "lr" in case.train.given() else 2
    if facts.n_params > max(CHEAP_ROUND, facts.rows * (facts.width / SWAMPED) ** 2) and stride > 1:
        why = "With so many weights for each row, the guard's noise is much of a step. The rate is halved."
        return _with_muon(choice, {"lr": muon.lr / stride}).but(why)
    if facts.width >= NARROW or facts.rows >= AMPLE_ROWS or facts.convolves:
        return choice
    decay = round(muon.weight_decay * math.sqrt(facts.rows / AMPLE_ROWS), 2)
    keys = {"lr": muon.lr * stride, "beta": max(muon.beta, 0.8), "weight_decay": decay}
    why = "On so few and narrow rows the guard's noise is much of a step, so Muon gets more momentum"
    return _with_muon(choice, keys).but(f"{why}{', and twice the rate' * (stride > 1)}.")


def _with_muon(choice: Choice, keys: Mapping[str, float]) -> Choice:
    muon = choice.method.optimizer.model_copy(update=keys)
    return replace(choice, method=choice.method.model_copy(update={"optimizer": muon}))


def _robust(case: Case) -> Choice:
    facts, choice = case.facts, robust(case, {"optimizer": MUON})
    loop = choice.method.loop.model_copy(update={"momentum": ROBUST_MOMENTUM})
    choice = replace(choice, method=choice.method.model_copy(update={"loop": loop}))
    usual, rate = (NOISY_ROUNDS, NOISY_RATE) if case.guarded else (ROBUST_ROUNDS, ROBUST_RATE)
    rounds = usual if case.rounds is None else case.rounds
    choice = replace(choice, train=LARGE_STEPS | {"weight_decay": 0.0, "batch_size": 1}, rounds=rounds)
    budget = (case.passes or default_passes(facts.rows)) * facts.rows
    return choice.but(
        "A robust rule compares single updates, so there are no masks: the server sees each site's gradient.",
        lr=float(f"{rate * muon_rate(rounds):.3g}"),
        batch_size=math.ceil(budget / max(rounds, 1) / case.round_samples(choice)),
    )


def _steadied(case: Case, choice: Choice) -> Choice:
    """A step on some of the sites has their mix of classes. A longer memory evens that out."""
    if (case.train.sites_per_round or case.facts.sites) >= case.facts.sites:
        return choice
    if not isinstance(muon := choice.method.optimizer, Muon) or "optimizer" in case.method.given():
        return choice
    rate = 0.85 if case.guarded and has_long_tail(case.facts) else 0.6  # the higher learns wrong labels
    choice = _with_muon(choice, {"beta": 0.85, "lr": min(muon.lr, rate)})
    return choice.but("A round has only some of the sites, so steps are shorter and have more momentum.")
