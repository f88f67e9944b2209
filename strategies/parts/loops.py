"""Loops: the shape of a round. These are their settings; `rounds/runners.py` finds their code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from unskew.base.settings import Part, Slot
from unskew.strategies.parts.objectives import COUNTS_IN_CLEAR
from unskew.strategies.state import Facts
from unskew.strategies.train import Train

if TYPE_CHECKING:
    from unskew.strategies.rounds.base import Rounds

HELD_CLASSES = "which classes (or placeholders) each site holds"
FEW_SAMPLES = "gradients of very few samples, in which only the guard's noise hides the inputs"
LARGE_STEPS = {"schedule": "linear", "compression": "int8", "micro_batch": 256, "clip": 0.0}
LEAST_ROWS = 512  # in a sum of gradients; from fewer, one division reads whole rows
TABLE_BATCH = 64  # under the guard. A table's noise is large, and in many small steps it blows the weights up


def default_passes(rows: int) -> int:
    """Little data needs more passes to make enough steps: 10 for 60,000 rows, 30 for 1,500."""
    return max(3, min(50, round(10 * (60_000 / rows) ** 0.3)))


class Pace(NamedTuple):
    passes: float | None
    rounds: int | None
    train: dict[str, Any]


class Loop(Part):
    slots: ClassVar[frozenset[str]] = frozenset()  # that mean something in this loop, beside the objective
    maskable: ClassVar[bool] = False  # whether the server needs only a weighted mean of the replies
    shares_batch: ClassVar[bool] = False  # whether the sites of a step act as one process on one batch
    is_reference: ClassVar[bool] = False  # pooled or alone: no federation, but something to measure one by
    steps_at_sites: ClassVar[bool] = False  # or else sites send gradients, and the server takes the steps
    masks_unasked: ClassVar[bool] = False  # whether it masks where the job does not say
    bounds_rows: ClassVar[bool] = False  # whether each row's gradient is taken apart from the others'

    def needs(self) -> set[str]:
        """Which of "totals" and the fields of a site's profile this loop needs."""
        return {"size"}

    def rounds(self, usual: type[Rounds]) -> type[Rounds]:
        """The code that runs it. A plug-in may extend `usual`, which is masked if the run is."""
        return usual

    @property
    def evens_classes(self) -> bool:
        """Whether the model learns as if all classes were equally common."""
        return False

    def held(self, counts: Sequence[int], prior: Sequence[float]) -> list[int]:
        """The classes that a site with these counts offers."""
        return [label for label, count in enumerate(counts) if count]

    def defaults(self, facts: Facts) -> dict[str, Any]:
        """The [train] keys that suit this loop and this much data."""
        return {"batch_size": _batch(facts.rows, 50)}

    def guarded(self, facts: Facts) -> dict[str, Any]:
        """Those that differ under the guard, whose noise is as large under a small batch as under any."""
        if not (self.steps_at_sites and facts.is_table):
            return {}
        return {"batch_size": max(TABLE_BATCH // 2, self.defaults(facts)["batch_size"])}

    def paced(self, facts: Facts, train: Train, passes: float | None, rounds: int | None) -> Pace:
        """The budget as this loop spends it, and the [train] keys that follow from it."""
        return Pace(passes, rounds, {})

    def round_samples(self, facts: Facts, train: Train, cohort: int) -> float:
        """About how many samples a round trains on."""
        return train.batch_size

    def rows_in_view(self, facts: Facts, train: Train, cohort: int, masked: bool) -> float | None:
        """About how many rows are in one gradient that the server sees; None if it sees no gradients."""
        return self.round_samples(facts, train, cohort) / (1 if masked else cohort)


def _batch(rows: int, most: int) -> int:
    """Smaller for little data, so that a pass still has a fair number of steps."""
    return max(16, min(most, rows // 40))


def _one_batch(rows: int) -> dict[str, Any]:
    """For steps that are those of pooled training. Little data is overfitted without weight decay."""
    return {"batch_size": _batch(rows, 100), "weight_decay": float(f"{min(0.01, 8 / rows):.2g}")}


def _larger_batch(rows: int) -> dict[str, Any]:
    return {"batch_size": max(64, min(256, rows // 10)), "lr": 0.1}


class Epochs(Loop):
    """The sites of a round train side by side for some epochs, and the server combines their changes."""

    name: str = "epochs"
    slots = frozenset({"curriculum", "corrections", "weighting", "rule", "optimizer"})
    maskable = steps_at_sites = True

    def round_samples(self, facts: Facts, train: Train, cohort: int) -> float:
        return cohort * train.epochs * facts.rows / facts.sites

    def rows_in_view(self, facts: Facts, train: Train, cohort: int, masked: bool) -> None:
        return None


class Relay(Loop):
    """One model goes from site to site, in a fresh order each lap; a round is one hop (SFL)."""

    name: str = "relay"
    slots = frozenset({"curriculum"})
    steps_at_sites = True

    def round_samples(self, facts: Facts, train: Train, cohort: int) -> float:
        return train.epochs * facts.rows / facts.sites

    def rows_in_view(self, facts: Facts, train: Train, cohort: int, masked: bool) -> None:
        return None


class Gradient(Loop):
    """Each site sends one gradient a round, and the server combines the sites' running means of them."""

    name: str = "gradient"
    momentum: float = Field(0.9, ge=0, lt=1, description="Decay of each site's running mean.")
    slots = frozenset({"weighting", "rule", "optimizer"})
    maskable = True

    def needs(self) -> set[str]:
        return set()

    def defaults(self, facts: Facts) -> dict[str, Any]:
        return {
            "batch_size": _batch(facts.rows // facts.sites * 2, 64),
            "lr": 0.3,
            "clip": 5.0,
            "weight_decay": 2e-4,
        }

    def guarded(self, facts: Facts) -> dict[str, Any]:
        least = min(TABLE_BATCH, 4 * TABLE_BATCH // facts.sites) * facts.is_table
        return {"batch_size": max(least, self.defaults(facts)["batch_size"])}

    def round_samples(self, facts: Facts, train: Train, cohort: int) -> float:
        return cohort * min(train.batch_size, facts.rows / facts.sites)

    def discloses(self) -> tuple[str, ...]:
        return ("the size of a site that holds less than one batch", FEW_SAMPLES)


class Minibatch(Loop):
    """Each step's batch is drawn across the sites in proportion to their sizes, as if they were pooled."""

    name: str = "minibatch"
    slots = frozenset({"optimizer"})
    maskable = True
    shares_batch = True

    def defaults(self, facts: Facts) -> dict[str, Any]:
        return _one_batch(facts.rows) | {"sites_per_round": 10}

    def guarded(self, facts: Facts) -> dict[str, Any]:
        return _larger_batch(facts.rows)

    def discloses(self) -> tuple[str, ...]:
        return (FEW_SAMPLES,)


class Summed(Loop):
    """A few large steps on the masked sum of the sites' gradients, which is the pooled gradient."""

    name: str = "summed"
    steps: int = Field(100, ge=1, description="The most rounds into which a budget in passes is divided.")
    slots = frozenset({"optimizer"})
    maskable = True
    shares_batch = True
    masks_unasked = True

    def defaults(self, facts: Facts) -> dict[str, Any]:
        return LARGE_STEPS

    def paced(self, facts: Facts, train: Train, passes: float | None, rounds: int | None) -> Pace:
        """Always in rounds. A step has at least LEAST_ROWS rows, so a small budget means fewer of them."""
        budget = (passes or default_passes(facts.rows)) * facts.rows
        batch = train.given().get("batch_size") or math.ceil(budget / (rounds or self.steps))
        batch = min(max(batch, LEAST_ROWS), facts.rows)
        if rounds is None:
            cohort = facts.rows * min(1, (train.sites_per_round or facts.sites) / facts.sites)
            rounds = max(1, round(budget / min(batch, max(cohort, LEAST_ROWS))))
        return Pace(None, rounds, {"batch_size": batch, "lr": train.over({"lr": muon_rate(rounds)}).lr})

    def round_samples(self, facts: Facts, train: Train, cohort: int) -> float:
        return min(train.batch_size, max(LEAST_ROWS, facts.rows * cohort / facts.sites))


class Noised(Summed):
    """What `summed` and `auto` run under `privacy.epsilon`: sampled, clipped and noised steps (DP-SGD)."""

    bounds_rows = True

    name: str = "noised"
    rate: float | None = Field(
        None, gt=0, le=1, description="Each unit's chance of being in a step. Default: from the budget."
    )
    reach: float | None = Field(
        None,
        ge=0,
        le=1000,
        description="With it, a row is clipped by its inputs alone, which biases no risk or mean; a"
        " regression's errors count up to this many deviations. Default: from the budget, but none for three"
        " classes or more outside tables. "
        "With 0, each gradient is cut by its own length.",
    )

    def needs(self) -> set[str]:
        return {"totals"}


def muon_rate(rounds: int) -> float:
    """Muon's steps have a fixed length, so fewer of them must be longer."""
    return float(f"{0.03 * math.sqrt(100 / max(rounds, 10)):.3g}")


def rows_in_step(size: int, share: float, slices: int) -> int:
    """How many of its rows a site puts into a summed step: one for each slice at the least."""
    return max(math.ceil(size * share - 1e-9), slices)


class Boosting(Loop):
    """Each round grows a tree for each output, a level at a time, from masked sums of histograms."""

    name: str = "boosting"
    depth: int = Field(6, ge=1, le=10, description="Levels of splits in a tree. Each takes one sum.")
    patience: int = Field(
        15,
        ge=0,
        description="Stop when this many rounds have not helped the validation rows, and keep the best."
        " With 0, all rows train for the whole budget.",
    )
    l2: float = Field(
        0.5, gt=0, le=1e6, description="Shrinks leaves as if this many least nodes had no gradient."
    )
    slots = frozenset()
    maskable = True
    masks_unasked = True

    def defaults(self, facts: Facts) -> dict[str, Any]:
        return {}

    def paced(self, facts: Facts, train: Train, passes: float | None, rounds: int | None) -> Pace:
        """A round is a pass. Fewer trees must be stronger."""
        rounds = math.ceil(passes) if passes else rounds or default_trees(facts.rows)
        rate = round(min(0.6, 0.13 * (110 / rounds) ** 0.7), 3)
        return Pace(None, rounds, {"lr": train.given().get("lr", rate)})

    def round_samples(self, facts: Facts, train: Train, cohort: int) -> float:
        return facts.rows

    def rows_in_view(self, facts: Facts, train: Train, cohort: int, masked: bool) -> None:
        return None


def default_trees(rows: int) -> int:
    """The most rounds. Many rows leave little noise to average out, so fewer, stronger trees will do."""
    return max(45, min(110, round(110 * math.sqrt(50_000 / rows))))


class ReferenceBoosting(Boosting):
    """What pooled and alone are for trees."""

    is_reference = True


class Pooled(Minibatch):
    """A reference: all the honest sites' data in one place."""

    name: str = "pooled"
    is_reference = True


class Alone(Minibatch):
    """A reference: each site trains by itself."""

    name: str = "alone"
    is_reference = steps_at_sites = True


class Stratified(Loop):
    """Each step's batch follows a shuffled schedule of labels, drawn from sites that hold them (Stratify)."""

    name: str = "stratified"
    schedule: Literal["proportional", "capped", "uniform"] = Field(
        "proportional",
        description="How often an epoch lists each label: its pooled count, capped, or evenly.",
    )
    per_class: int | None = Field(
        None, ge=1, le=10**7, description="The cap (default: the median count) or the even count (the least)."
    )
    selection: Literal["uniform", "weighted"] = Field(
        "uniform",
        description="Draw a label's holders evenly, or by their counts (which they must agree to send).",
    )
    when_spent: Literal["leave", "cycle"] = Field(
        "leave",
        description="A site that has used all it has of a label leaves that label's pool for the epoch, as"
        " published, or starts over, which hides its count but repeats the rows of small holders.",
    )
    slots = frozenset({"optimizer"})
    maskable = True
    shares_batch = True
    needs_classes = True

    @property
    def evens_classes(self) -> bool:
        return self.schedule == "uniform"

    def needs(self) -> set[str]:
        return {"totals", "classes"} | ({"counts"} if self.selection == "weighted" else set())

    def defaults(self, facts: Facts) -> dict[str, Any]:
        return _one_batch(facts.rows)

    def guarded(self, facts: Facts) -> dict[str, Any]:
        return _larger_batch(facts.rows)

    def discloses(self) -> tuple[str, ...]:
        spent = (
            ("each site's count of a class, when it runs out of it",) if self.when_spent == "leave" else ()
        )
        counts = (COUNTS_IN_CLEAR,) if self.selection == "weighted" else ()
        return (HELD_CLASSES, *spent, *counts, FEW_SAMPLES)


class StratifiedRelay(Stratified):
    """One model follows the schedule of labels from site to site, a step per sample (Stratify's relay)."""

    name: str = "stratified-relay"
    chunk: int = Field(
        5, ge=1, le=10_000, description="Entries planned at once, so that one site serves a run."
    )
    slots = frozenset()
    maskable = False
    shares_batch = False
    steps_at_sites = True

    def defaults(self, facts: Facts) -> dict[str, Any]:
        return {"batch_size": 1, "lr": 0.01}


class Strata(Loop):
    """Sites send a gradient per class; the rule runs among each class's holders, then classes are mixed."""

    name: str = "strata"
    momentum: float = Field(0.9, ge=0, lt=1, description="Decay of the running mean per site and class.")
    classes_per_round: int = Field(
        10, ge=1, description="Classes refreshed in a round, and so the most rows that a site uploads."
    )
    target: Literal["uniform", "global"] = Field(
        "uniform", description="Average the classes evenly, or by their pooled shares, which a liar can move."
    )
    least_share: float = Field(
        0.06,
        ge=0,
        le=1,
        description="A site offers a class that makes up this share of its rows, or the class's pooled share"
        " if that is less. A few rows of a class are mostly wrong labels, where there are any.",
    )
    slots = frozenset({"rule", "optimizer"})
    needs_classes = True

    @property
    def evens_classes(self) -> bool:
        return self.target == "uniform"

    def held(self, counts: Sequence[int], prior: Sequence[float]) -> list[int]:
        size = sum(counts)
        enough = [
            c for c, count in enumerate(counts) if count and count / size >= min(self.least_share, prior[c])
        ]
        return enough or super().held(counts, prior)

    def needs(self) -> set[str]:
        return {"classes"} | ({"totals"} if self.target == "global" or self.least_share else set())

    def defaults(self, facts: Facts) -> dict[str, Any]:
        return {"batch_size": 16, "lr": 0.3, "weight_decay": 2e-4}

    def guarded(self, facts: Facts) -> dict[str, Any]:
        return {"batch_size": TABLE_BATCH // 2, "lr": 0.1} if facts.is_table else {}

    def round_samples(self, facts: Facts, train: Train, cohort: int) -> float:
        return (
            cohort
            * train.batch_size
            * (facts.classes_per_site or 1)
            * min(self.classes_per_round / facts.n_classes, 1)
        )

    def rows_in_view(self, facts: Facts, train: Train, cohort: int, masked: bool) -> float:
        return train.batch_size

    def discloses(self) -> tuple[str, ...]:
        large = ("which classes reach `loop.least_share` of a site's rows",) if self.least_share else ()
        few = "a site's count of a class of which it holds less than one batch"
        return (HELD_CLASSES, *large, few, FEW_SAMPLES)


LOOPS = Slot[Loop](
    "loop",
    Epochs,
    Relay,
    Gradient,
    Minibatch,
    Summed,
    Noised,
    Boosting,
    Stratified,
    StratifiedRelay,
    Strata,
    Pooled,
    Alone,
)
