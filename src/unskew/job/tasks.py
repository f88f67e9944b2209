"""What a job's task rules out, which rows calibrate its model, and what its sums disclose."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from unskew.data.spec import DEFAULT_COLLATE, DataSpec
from unskew.job.simulation import SimulationSpec
from unskew.strategies.method import Method

_RANK = 8  # of a language model's adapters
_UNCALIBRATED = ("regression", "segmentation", "generation", "custom")


def with_implied_keys(table: Any) -> Any:
    """A job's table with the keys that another section's keys call for, unless it has its own."""
    if not isinstance(table, dict):
        return table
    data, model = table.get("data", {}), table.get("model", {})
    if not (isinstance(data, dict) and isinstance(model, dict)):
        return table
    if model.get("step"):
        return table | {"data": {"task": "custom", "collate": DEFAULT_COLLATE} | data}
    if data.get("task") == "segmentation" and model.get("name", "auto") == "auto":
        return table | {"model": model | {"name": "unet"}}
    if data.get("task") == "generation":
        return table | {"model": {"lora": _RANK} | model}
    return table


def check_task(data: DataSpec, method: Method, simulation: SimulationSpec) -> None:
    if not data.has_classes and (found := next(_needing_classes(method, simulation), None)):
        raise ValueError(f"{found[0]} needs classes, and the task is {data.task_name}; {found[1]}.")


def _needing_classes(method: Method, simulation: SimulationSpec) -> Iterator[tuple[str, str]]:
    """Each with its remedy."""
    given = method.given()
    for slot, part in method.parts():
        if part.needs_classes and slot in given:
            yield f"method.{slot} = {part.name}", "remove it"
        elif part.needs_classes and method.name != "auto":  # auto picks other parts, once it has the census
            yield f"{method.name}'s {slot} {part.name}", "use another method, such as auto or fedavg"
    keys = {
        "method.refit": method.refit,
        "simulation.long_tail": simulation.long_tail < 1,
        "simulation.label_noise": simulation.label_noise,
        "simulation.false_counts": simulation.false_counts,
        f"simulation.attack = {simulation.attack.name}": simulation.attackers
        and simulation.attack.flips_labels,
    }
    yield from ((key, "remove it") for key, is_set in keys.items() if is_set)


def calibration_rows(
    data: DataSpec, method: Method, *, validates: bool, holds_back: bool
) -> Literal["validation", "held-back", "training"] | None:
    """Unlearnt rows are best. A test set is never used, nor a sum that liars can bend."""
    if method.has_liars or data.task_name in _UNCALIBRATED:
        return None
    return "validation" if validates else "held-back" if holds_back else "training"


class TaskDisclosure(NamedTuple):
    """What the server learns of a task's targets: from the census, at each evaluation, and for the report."""

    census: str
    scores: str
    report: str


DISCLOSED = {
    "classification": TaskDisclosure(
        "how many classes a site holds in effect, on average",
        "the pooled confusion matrix and score histograms of the held-back rows",
        "their summed squared error, and their hits by band of confidence",
    ),
    "regression": TaskDisclosure(
        "the pooled mean and variance of the target",
        "pooled sums of the held-back rows' errors and targets",
        "a histogram of their errors, and their summed error in each of 48 bands of the prediction; a band"
        " with one row shows that row's target",
    ),
    "survival": TaskDisclosure(
        "the pooled number of events, and their rate in up to 20 intervals of time",
        "pooled counts of the held-back rows by event, 96 bands of risk and 64 of time; many are 0 or 1",
        "the same counts once more",
    ),
    "segmentation": TaskDisclosure(
        "the number of rows, and the highest label in the masks",
        "the held-back scans' pooled loss, and their pooled Dice for each structure",
        "",
    ),
    "generation": TaskDisclosure(
        "the number of rows, and the responses' mean length to a power of two",
        "the held-back rows' pooled loss, and their number of tokens",
        "",
    ),
    "custom": TaskDisclosure("the number of rows", "the held-back rows' pooled loss", ""),
    "multi-label": TaskDisclosure(
        "the pooled count of each label",
        "for each label, the pooled confusion matrix and score histograms of the held-back rows",
        "the same counts once more",
    ),
}

_SMOOTH = "made of groups of five people or more"
_GUARDED = {
    "classification": {
        "scores": "the held-back rows' pooled hits and loss, their confusion matrix with noise, and score"
        f" histograms {_SMOOTH}",
    },
    "regression": {
        "census": "with noise, the pooled mean and variance of the target",
        "report": f"a histogram of their errors, and their summed error by prediction, both {_SMOOTH}",
    },
    "survival": {
        "census": "with noise, the pooled number of events, and their rate in up to 20 intervals of time",
        "scores": f"the held-back rows' pooled loss, and their histogram by event, risk and time, {_SMOOTH}",
    },
    "multi-label": {
        "census": "with noise, the pooled count of each label",
        "scores": "for each label, the held-back rows' pooled confusion matrix with noise, and score"
        f" histograms {_SMOOTH}",
    },
}


def disclosed_by(task: str, *, guarded: bool) -> TaskDisclosure:
    return DISCLOSED[task]._replace(**_GUARDED.get(task, {})) if guarded else DISCLOSED[task]
