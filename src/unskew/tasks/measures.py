"""Each task's scores by name: what they are called, which way is better, and how they are written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from unskew.base.text import listed
from unskew.base.wording import percent


@dataclass(frozen=True)
class Measure:
    """A share is written in percent, an index to three places, and an amount in the target's own unit."""

    key: str
    title: str
    meaning: str
    kind: Literal["share", "index", "amount"] = "index"
    sign: Literal[1, -1] = 1  # -1 if lower is better

    def shown(self, score: float | None) -> str:
        if score is None or self.kind == "share":
            return percent(score)
        return f"{score:.3f}" if self.kind == "index" else amount(score)

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]

    def rounded(self, score: float) -> float:
        """As a site tells it."""
        return round(score, 3) if self.kind == "share" else float(f"{score:.3g}")

    def allows(self, score: float | None) -> bool:
        return score is None or self.kind != "share" or 0 <= score <= 1

    def bare(self, score: float) -> str:
        """For tables and differences: a share in points."""
        return self.shown(score).removesuffix("%")

    def signed(self, gap: float) -> str:
        return ("" if (text := self.bare(gap)).startswith("-") else "+") + text


def amount(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


ACCURACY = Measure("accuracy", "accuracy", "The share of rows that get the right class.", "share")
BALANCED = Measure(
    "balanced_accuracy", "balanced accuracy", "The same, with every class counted equally.", "share"
)
AUC = Measure("auc", "AUC", "The chance that a positive row gets a higher probability than a negative one.")
LOSS = Measure("loss", "loss", "The mean of what training minimises.", "amount", -1)

MEASURES: dict[str, tuple[Measure, ...]] = {  # the first is the task's main score
    "classification": (
        ACCURACY,
        BALANCED,
        AUC,
        Measure("brier", "Brier score", "The mean squared error of the probabilities.", sign=-1),
    ),
    "regression": (
        Measure("rmse", "RMSE", "The root of the mean squared error, in the target's unit.", "amount", -1),
        Measure("mae", "MAE", "The mean size of an error.", "amount", -1),
        Measure("r2", "R²", "The share of the target's variance that the model explains."),
    ),
    "survival": (
        Measure("c_index", "C-index", "The chance that, of two rows, the earlier event has the higher risk."),
    ),
    "multi-label": (
        Measure(
            "micro_f1", "micro-F1", "The harmonic mean of precision and recall, over all labels at once."
        ),
        Measure("macro_f1", "macro-F1", "The same for each label by itself, then averaged."),
        Measure("auc", "AUC", f"{AUC.meaning[:-1]}, averaged over the labels."),
    ),
    "segmentation": (
        Measure(
            "dice", "Dice", "The overlap of found and true masks, averaged over structures and then scans."
        ),
    ),
    "generation": (
        Measure("loss", "loss", "The mean cross-entropy of a response's token.", "amount", -1),
        Measure(
            "perplexity",
            "perplexity",
            "Its exponential: among how many tokens the model wavers.",
            "amount",
            -1,
        ),
    ),
    "custom": (LOSS,),
}
_APART = 0.05  # accuracy and balanced accuracy, if classes are uneven
KEYS = tuple(dict.fromkeys([*(m.key for own in MEASURES.values() for m in own), LOSS.key]))


def task_in(record: Mapping[str, Any]) -> str:
    """Of a result, or another record with a `task`."""
    return str(record.get("task", "classification"))


def measures_of(record: Mapping[str, Any]) -> tuple[Measure, ...]:
    return MEASURES[task_in(record)]


def judged_by(task: str) -> Measure:
    """What ranks methods. Plain accuracy would reward ignoring the rare classes."""
    return BALANCED if task == "classification" else MEASURES[task][0]


def main_score(scores: Mapping[str, Any]) -> str:
    """As in "RMSE 39.2", for a result or a line of the metrics; empty if it has no score.

    Among uneven classes the best model's accuracy can be below that of always answering the commonest.
    """
    mains = [*(own[0] for own in MEASURES.values()), LOSS]
    if (accuracy := scores.get(ACCURACY.key)) is not None:
        is_apart = abs(accuracy - (scores.get(BALANCED.key) or accuracy)) >= _APART
        mains = [AUC, *[BALANCED] * is_apart, ACCURACY]
    return next((f"{m.title} {m.shown(scores[m.key])}" for m in mains if scores.get(m.key) is not None), "")


def site_scores(result: Mapping[str, Any]) -> dict[str, float]:
    """Each site's main score, the worst first."""
    found: dict[str, float] = result.get("site_scores", result.get("site_accuracy", {}))
    return dict(sorted(found.items(), key=lambda item: measures_of(result)[0].sign * item[1]))


def off_levels(result: Mapping[str, Any]) -> list[str]:
    """A sentence for the sites at which the model's answers are too low, and one for too high."""
    said = result.get("off_level", {})
    by_side = {side: sorted(site for site in said if said[site] == side) for side in ("low", "high")}
    remedy = "check how the outcome is recorded there, and predict there with --local"
    return [
        f"The model's answers are too {side} at {listed(sites)}, beyond chance: {remedy}."
        for side, sites in by_side.items()
        if sites
    ]


def by_site(task: str, scores: Mapping[str, float | None]) -> dict[str, dict[str, float]]:
    """The entry of a result that `site_scores` reads."""
    key = "site_accuracy" if task == "classification" else "site_scores"
    return {key: {site: score for site, score in scores.items() if score is not None}}


def compared(task: str) -> tuple[Measure, ...]:
    """The scores in a comparison's table."""
    return (ACCURACY, BALANCED) if task == "classification" else MEASURES[task]


def own_metrics(scores: Mapping[str, Any]) -> dict[str, str]:
    """The job's own that have a value, as they are written."""
    return {name: amount(mean) for name, mean in scores.get("metrics", {}).items() if mean is not None}
