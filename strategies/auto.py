"""`auto`: parts and settings from what the census shows. It sees nothing that a real deployment would not."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unskew.base.wording import size
from unskew.strategies.method import Method, recipe
from unskew.strategies.parts.loops import Minibatch, Strata
from unskew.strategies.presets import HEAVY_BALL
from unskew.strategies.state import Facts
from unskew.strategies.train import Train

DEFAULT_BYTES = 250e9
IMBALANCED = 2.0  # commonest class over rarest
LEARNABLE = 30  # rows of a class; fewer are no reason to lift the rare classes further
COVERED = 0.62  # of the federation's classes, at the average site
FEWEST_STEPS = 100  # with fewer rounds than this, local epochs get further than single steps
MOST_PASSES = 20  # with more, a model learns wrong labels by heart
LEAST_BATCH = 8  # a robust rule cannot tell much from gradients of fewer rows

_MINIBATCH = {"loop": "minibatch", "optimizer": HEAVY_BALL}
_LOCAL = {"loop": "epochs", "weighting": "size"}
_STRATA = {"loop": "strata"}


def _aligned(n_classes: int) -> dict[str, Any]:
    """No row counts more than double: under label noise, a site's few rows of a class are mostly wrong."""
    return {"loop": "gradient", "objective": {"name": "aligned", "target": "uniform", "eps": 0.5 / n_classes}}


@dataclass(frozen=True)
class Choice:
    method: Method
    train: dict[str, Any] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()

    def but(self, reason: str, **train: Any) -> Choice:
        return replace(self, train=self.train | train, reasons=(*self.reasons, reason))


@dataclass(frozen=True)
class Case:
    """What `auto` has to go by. One of `passes` and `rounds` is set."""

    method: Method
    train: Train
    facts: Facts
    passes: float | None
    rounds: int | None
    secure: bool

    def settled(self, choice: Choice) -> Train:
        return self.train.over(choice.method.loop.defaults(self.facts) | choice.train)

    def round_count(self, choice: Choice) -> float:
        if self.passes is None:
            return self.rounds or 0
        return self.passes * self.facts.rows / self.round_samples(choice)

    def round_samples(self, choice: Choice) -> float:
        train = self.settled(choice)
        return choice.method.loop.round_samples(self.facts, train, self._cohort(train))

    def _cohort(self, train: Train) -> int:
        return min(train.sites_per_round or self.facts.sites, self.facts.sites)

    def cost(self, choice: Choice) -> float:
        """About how many bytes the choice sends, both ways."""
        train = self.settled(choice)
        down, up = {"none": (4, 4), "bfloat16": (2, 2), "int8": (2, 1)}[train.compression]
        rows = (self.facts.classes_per_site or 1) if isinstance(choice.method.loop, Strata) else 1
        each = down + (8 if self.secure else up * rows)
        return self.round_count(choice) * self._cohort(train) * self.facts.n_params * each

    def fits(self, choice: Choice) -> bool:
        return self.cost(choice) <= (self.method.max_bytes or DEFAULT_BYTES)


def _is_free(method: Method) -> bool:
    """Whether the loop is auto's to pick, rather than named or implied by the job's other keys."""
    given = method.given()
    return method.name == "auto" and "loop" not in given and isinstance(method.loop, Minibatch | Strata)


def _with(method: Method, parts: Mapping[str, Any], **keys: Any) -> Method:
    """The job's own keys still win."""
    given = method.given()
    vetted = {"rule": "vetted"} if method.tolerate and "pre" not in given else {}
    return Method.model_validate(recipe({**parts, **vetted}, keys | given))


def candidates(method: Method) -> list[Method]:
    """The recipes that the method may turn out to be, as far as they differ in what they disclose."""
    if not _is_free(method):
        return [method]
    if method.tolerate:
        return [_with(method, _STRATA), _with(method, _aligned(2))]
    return [_with(method, _MINIBATCH), _with(method, _LOCAL, refit=True)]


def choose(case: Case) -> Choice:
    seen = _seen(case.facts)
    if not _is_free(case.method):
        return Choice(
            case.method, {}, (seen, f"The job's own parts call for the {case.method.loop.name} loop.")
        )
    options = list(_robust(case) if case.method.tolerate else _trusting(case))
    choice = next((option for option in options if case.fits(option)), options[-1])
    cost = f"Training sends about {size(case.cost(choice))} in {math.ceil(case.round_count(choice)):,} rounds"
    over = (
        "; `method.max_bytes` sets a limit." if case.fits(choice) else ", over the limit; lower the budget."
    )
    return replace(choice, reasons=(seen, *choice.reasons, cost + over))


def _imbalance(facts: Facts, least: int = 1) -> float:
    """The commonest class over the rarest that has `least` rows."""
    counts = [count for count in facts.counts or () if count >= least]
    return max(counts) / min(counts) if counts else 1.0


def _lift(facts: Facts) -> float:
    """From a half at 10 to 1, to all at 100 to 1, where plain accuracy no longer notices the rare classes."""
    return round(min(1.0, max(0.5, math.log10(_imbalance(facts, LEARNABLE)) / 2)), 2)


def _effective_classes(facts: Facts) -> float:
    return math.exp(-sum(share * math.log(share) for share in facts.prior if share))


def _seen(facts: Facts) -> str:
    text = f"The commonest class is {_imbalance(facts):,.1f} times the rarest"
    if facts.classes_per_site is not None:
        text += (
            f"; by their shares, a site holds in effect {facts.classes_per_site:.1f} classes"
            f" and the federation {_effective_classes(facts):.1f}"
        )
    return f"{text}; {facts.n_params:,} weights train."


def _trusting(case: Case) -> Iterator[Choice]:
    """The recipes for honest sites, from the most accurate to the cheapest."""
    facts, balance, notes = case.facts, dict[str, Any](), tuple[str, ...]()
    if _imbalance(facts) >= IMBALANCED:
        balance = {"objective": {"name": "balanced", "strength": (lift := _lift(facts))}}
        notes = (f"Rare classes get {lift:.0%} of the lift that balanced accuracy alone would ask for.",)
    if not (case.secure and facts.batch_norm):
        why = "Each step's batch is drawn across the sites, which is pooled training whatever the skew."
        yield from _steps(case, Choice(_with(case.method, _MINIBATCH | balance), {}, (why, *notes)))
    why = "Sites train locally for whole epochs, since single steps would take too many rounds or bytes"
    if case.secure and facts.batch_norm:
        why = "Sites train locally for whole epochs, since BatchNorm across sites cannot be masked"
    why += "; a refit of the last layer undoes much of the skew." if facts.can_refit else "."
    local = Choice(_with(case.method, _LOCAL, refit=facts.can_refit), {}, (why,))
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
    facts = case.facts
    if (facts.classes_per_site or 0) >= COVERED * _effective_classes(facts):
        why = "Sites hold most classes, so an aligned loss makes their gradients comparable, at one row each."
        choice = Choice(_with(case.method, _aligned(facts.n_classes)), {"lr": 0.5}, (why,))
    else:
        why = "Sites lack classes, so gradients are compared among the holders of each class."
        choice = Choice(_with(case.method, _STRATA), {}, (why,))
    choice = choice.but(f"The {choice.method.rule.name} rule stands against {case.method.tolerate} liar(s).")
    if case.rounds and "batch_size" not in case.train.given():
        train = case.settled(choice)
        passes = case.rounds * case.round_samples(choice) / facts.rows
        batch = max(LEAST_BATCH, int(train.batch_size * MOST_PASSES / passes))
        if batch < train.batch_size:
            why = f"Batches of {batch} keep so many rounds from learning wrong labels by heart."
            choice = choice.but(why, batch_size=batch)
    yield choice
    yield choice.but("To save bytes, updates travel as int8.", compression="int8")
