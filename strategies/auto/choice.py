"""What `auto` goes by, what it answers, and the judgements that its recipes share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unskew.strategies.method import Method, recipe
from unskew.strategies.parts.loops import LEAST_ROWS, TABLE_BATCH, Pace, Strata, Summed
from unskew.strategies.parts.optimizers import Momentum
from unskew.strategies.state import Facts
from unskew.strategies.train import Train

DEFAULT_BYTES = 250e9
ALIGNED = "Sites hold most classes, so an aligned loss makes their gradients comparable, at one row each."
IMBALANCED, LONG_TAIL = 2.0, 30.0  # commonest class over rarest
LEARNABLE = 30  # rows of a class; fewer are no reason to lift the rare classes further
COVERED = 0.62  # of the federation's classes, at the average site


@dataclass(frozen=True)
class Choice:
    method: Method
    train: dict[str, Any] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()
    rounds: int | None = None  # in place of a budget in passes
    masked: bool = False  # though the job does not ask for it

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
    secure: bool | None  # as the job gives it
    guarded: bool = False
    steps: int | None = None  # the most large ones, where the model calls for fewer than usual

    def settled(self, choice: Choice) -> Train:
        loop = choice.method.loop
        own = loop.defaults(self.facts)
        if self.guarded:  # momentum adds the noise up too
            adds_up = loop.steps_at_sites and isinstance(choice.method.optimizer, Momentum)
            own = own | loop.guarded(self.facts)
            own |= {"batch_size": TABLE_BATCH} if adds_up and self.facts.is_table else {}
        train = self.train.over(own | choice.train)
        return train.model_copy(update=self._paced(choice).train)

    def _paced(self, choice: Choice) -> Pace:
        """To `auto`, a batch too small for a large step is only how many rows a site holds at once."""
        given = self.train.given()
        if self.method.name == "auto" and given.get("batch_size", LEAST_ROWS) < min(
            LEAST_ROWS, self.facts.rows
        ):
            del given["batch_size"]
        return choice.method.loop.paced(self.facts, Train(**given), self.passes, self.rounds)

    def budget(self, choice: Choice) -> tuple[float | None, int | None]:
        """Passes or rounds."""
        if choice.rounds is not None:
            return None, choice.rounds
        return self._paced(choice)[:2]

    @property
    def why_unmasked(self) -> str | None:
        """What keeps a job that does not insist on masks from having them."""
        if self.secure is not None:
            return None if self.secure else "privacy.secure_aggregation is false"
        if self.guarded and self.method.loop.masks_unasked:  # which takes in as many sites as it needs
            return "there is only one site" if self.facts.sites < 2 else None
        if self.facts.sites < 3:
            return "there are fewer than three sites"
        if (self.train.sites_per_round or 3) < 3:
            return "train.sites_per_round is under 3"
        return "federation.quorum is under 3" if self.facts.small_quorum else None

    def masks(self, choice: Choice) -> bool:
        method, facts = choice.method, self.facts
        shares_norm = method.loop.shares_batch or any(part.shares_norm for part in method.corrections)
        can = self.guarded and not method.why_not_maskable() and not (facts.batch_norm and shares_norm)
        wanted = self.secure or choice.masked or method.loop.masks_unasked or can
        return wanted and not self.why_unmasked

    def round_count(self, choice: Choice) -> float:
        passes, rounds = self.budget(choice)
        return rounds or 0 if passes is None else passes * self.facts.rows / self.round_samples(choice)

    def round_samples(self, choice: Choice) -> float:
        train = self.settled(choice)
        return choice.method.loop.round_samples(self.facts, train, self._cohort(train))

    def _cohort(self, train: Train) -> int:
        return min(train.sites_per_round or self.facts.sites, self.facts.sites)

    def cost(self, choice: Choice) -> float:
        """About how many bytes the choice sends, both ways."""
        train = self.settled(choice)
        down, up = {"none": (4.0, 4.0), "bfloat16": (2.0, 2.0), "int8": (2.0, 1.0)}[train.compression]
        rows = (self.facts.classes_per_site or 1) if isinstance(choice.method.loop, Strata) else 1
        up = 8 if self.masks(choice) else up * rows
        if isinstance(choice.method.loop, Summed) and train.compression != "none":
            down, up = min(4, 0.52 * self.facts.sites / self._cohort(train)), min(up, 1.6)
        each = down + up
        return self.round_count(choice) * self._cohort(train) * self.facts.n_params * each

    def fits(self, choice: Choice) -> bool:
        return self.cost(choice) <= (self.method.max_bytes or DEFAULT_BYTES)


def with_parts(method: Method, parts: Mapping[str, Any], **keys: Any) -> Method:
    """The job's own keys still win."""
    given = method.given()
    vetted = {"rule": "vetted"} if method.tolerate and "pre" not in given else {}
    return Method.model_validate(recipe({**parts, **vetted}, keys | given), context=method.plug_ins)


def aligned(n_classes: int) -> dict[str, Any]:
    """No row counts more than double: under label noise, a site's few rows of a class are mostly wrong."""
    return {"loop": "gradient", "objective": {"name": "aligned", "target": "uniform", "eps": 0.5 / n_classes}}


def _imbalance(facts: Facts, least: int = 1) -> float:
    """The commonest class over the rarest that has `least` rows."""
    counts = [count for count in facts.counts or () if count >= least]
    return max(counts) / min(counts) if counts else 1.0


def _lift(facts: Facts, full: float) -> float:
    """At least a half, and all at `full` to 1, where plain accuracy no longer notices the rare classes."""
    return round(min(1.0, max(0.5, math.log10(_imbalance(facts, LEARNABLE)) / math.log10(full))), 2)


def has_long_tail(facts: Facts) -> bool:
    """Then few labels are wrong at random, since those would fill the rare classes."""
    return _imbalance(facts, LEARNABLE) >= LONG_TAIL


def _effective_classes(facts: Facts) -> float:
    return math.exp(-sum(share * math.log(share) for share in facts.prior if share))


def seen(facts: Facts) -> str:
    if facts.n_classes == 1:
        return f"There are {facts.rows:,} rows at {facts.sites:,} sites; {facts.n_params:,} weights train."
    text = f"The commonest class is {_imbalance(facts):,.1f} times the rarest"
    if facts.classes_per_site is not None:
        text += (
            f"; by their shares, a site holds in effect {facts.classes_per_site:.1f} classes"
            f" and the federation {_effective_classes(facts):.1f}"
        )
    return f"{text}; {facts.n_params:,} weights train."


def balancing(facts: Facts, full: float = 100) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The parts that lift rare classes, if there are any, and the reason."""
    if _imbalance(facts) < IMBALANCED:
        return {}, ()
    why = f"Rare classes get {_lift(facts, full):.0%} of the lift that balanced accuracy alone would ask for."
    return {"objective": {"name": "balanced", "strength": _lift(facts, full)}}, (why,)


def robust(case: Case, parts: Mapping[str, Any]) -> Choice:
    """The loop in which honest sites' gradients are comparable, with these other `parts`."""
    facts = case.facts
    if facts.n_classes == 1:
        why = "The rule compares the sites' gradients, so a site with unusual rows counts for less."
        method = with_parts(case.method, {"loop": "gradient", **parts})
    elif (facts.classes_per_site or 0) >= COVERED * _effective_classes(facts):
        why = ALIGNED
        method = with_parts(case.method, {**aligned(facts.n_classes), **parts})
    else:
        why = "Sites lack classes, so gradients are compared among the holders of each class."
        method = with_parts(case.method, {"loop": "strata", **parts})
    return Choice(method, {}, (why, f"The {method.rule.name} rule stands against {method.tolerate} liar(s)."))
