"""How `auto` chooses for a job with keys that mean small steps or epochs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from unskew.strategies.auto.choice import Case, Choice, aligned, balancing, robust, with_parts
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import Gradient, Minibatch, Strata
from unskew.strategies.presets import HEAVY_BALL

FEWEST_STEPS = 100  # with fewer rounds than this, local epochs get further than single steps
MOST_PASSES = 20  # with more, a model learns wrong labels by heart
LEAST_BATCH = 8  # a robust rule cannot tell much from gradients of fewer rows

_MINIBATCH = {"loop": "minibatch", "optimizer": HEAVY_BALL}
LOCAL = {"loop": "epochs", "weighting": "size"}


def _is_free(method: Method) -> bool:
    """Whether the loop is auto's to pick, rather than named or implied by the job's other keys."""
    given = method.given()
    return method.name == "auto" and "loop" not in given and isinstance(method.loop, Minibatch | Strata)


def candidates(method: Method) -> list[Method]:
    """The recipes that the method may turn out to be, as far as they differ in what they disclose."""
    if not _is_free(method):
        return [method]
    if method.tolerate:
        return [with_parts(method, {"loop": "strata"}), with_parts(method, aligned(2))]
    return [with_parts(method, _MINIBATCH), with_parts(method, LOCAL, refit=True)]


def options(case: Case) -> Iterator[Choice]:
    if not _is_free(case.method):
        return iter(
            [Choice(case.method, {}, (f"The job's own parts call for the {case.method.loop.name} loop.",))]
        )
    return _robust(case) if case.method.tolerate else _trusting(case)


def _trusting(case: Case) -> Iterator[Choice]:
    """The recipes for honest sites, from the most accurate to the cheapest."""
    facts, (balance, notes) = case.facts, balancing(case.facts)
    if not (case.secure and facts.batch_norm):
        why = "Each step's batch is drawn across the sites, which is pooled training whatever the skew."
        yield from _steps(case, Choice(with_parts(case.method, _MINIBATCH | balance), {}, (why, *notes)))
    why = "Sites train locally for whole epochs, since single steps would take too many rounds or bytes"
    if case.secure and facts.batch_norm:
        why = "Sites train locally for whole epochs, since BatchNorm across sites cannot be masked"
    why += "; a refit of the last layer undoes much of the skew." if facts.can_refit else "."
    local = Choice(with_parts(case.method, LOCAL, refit=facts.can_refit), {}, (why,))
    yield local
    for epochs in (1, 2, 5) if not case.secure else ():
        yield local.but(
            f"To save bytes, updates travel as int8, after {epochs} epoch(s).",
            compression="int8",
            epochs=epochs,
        )


def _steps(case: Case, choice: Choice) -> Iterator[Choice]:
    batch = case.settled(choice).batch_size
    if case.rounds is not None:
        wanted = math.ceil(5 * case.facts.rows / max(case.rounds, 1))
        if case.rounds < FEWEST_STEPS or wanted > 40 * batch:
            return
        if wanted > batch:
            batch = min(wanted, 10 * batch)
            choice = choice.but(
                f"Batches of {batch:,} make the most of the rounds.", batch_size=batch, lr=0.1
            )
    yield choice
    small = {} if case.secure else {"compression": "int8"}
    if small:
        yield choice.but("To save bytes, updates travel as int8.", **small)
    for times in (2, 4) if case.passes else ():
        reason = f"To save bytes, batches are {times} times the usual{', in int8' * bool(small)}."
        yield choice.but(reason, batch_size=batch * times, lr=0.1, **small)


def _robust(case: Case) -> Iterator[Choice]:
    choice = robust(case, {})
    if isinstance(choice.method.loop, Gradient):
        choice = replace(choice, train={"lr": 0.5})
    if case.rounds and "batch_size" not in case.train.given():
        train = case.settled(choice)
        passes = case.rounds * case.round_samples(choice) / case.facts.rows
        batch = max(LEAST_BATCH, int(train.batch_size * MOST_PASSES / passes))
        if batch < train.batch_size:
            why = f"Batches of {batch} keep so many rounds from learning wrong labels by heart."
            choice = choice.but(why, batch_size=batch)
    yield choice
    yield choice.but("To save bytes, updates travel as int8.", compression="int8")
