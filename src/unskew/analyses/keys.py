"""What [analysis] and [validation] rule out in a job, and how an analysis has the data read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

from unskew.analyses.spec import ValidationSpec
from unskew.base.wording import joined
from unskew.data.names import name_key
from unskew.data.spec import DataSpec

if TYPE_CHECKING:
    from unskew.job.keys import JobKeys

Keys = TypeVar("Keys", bound="JobKeys")

VALIDATED_TASKS = ("classification", "regression", "survival")

_OF_TRAINING = {
    "": ("passes", "rounds", "evaluate_every", "model", "train"),
    "data": ("test", "holdout", "validation", "text", "files", "raw", "augment", "image_size", "bounds"),
    "simulation": ("attackers", "label_noise", "feature_noise"),
    "privacy": ("blind_server",),
}


def check_analysis(job: JobKeys) -> None:
    for problem in _problems(job):
        raise ValueError(problem)


def _problems(job: JobKeys) -> Iterator[str]:
    analysis, data, chosen = job.analysis, job.data, job.chosen()
    if job.validation and analysis and not analysis.is_fit:
        yield f"{analysis.name} makes no model to validate; remove [validation]."
    if job.validation and analysis is None:
        yield from _of_trained_model(job, job.validation)
    if analysis is None:
        return
    name = analysis.name
    if job.privacy.epsilon is not None:
        yield f"the analysis {name} is exact, so privacy.epsilon cannot cover it; remove one of the two."
    if job.privacy.secure_aggregation is False:
        yield f"the sums of {name} are always masked; remove privacy.secure_aggregation."
    if job.method.given() != {"name": "auto"}:
        yield f"{name} trains no network; remove [method]."
    for section, keys in _OF_TRAINING.items():
        for key in (key for key in keys if key in (chosen.get(section, {}) if section else chosen)):
            if (section, key) != ("data", "holdout") or data.holdout:
                path = f"{section}.{key}".lstrip(".")
                yield f"{name} trains no network and holds no rows back; remove {path}."
    if name != "describe":
        yield from _of_outcome(job, data)


def _of_trained_model(job: JobKeys, wanted: ValidationSpec) -> Iterator[str]:
    method, data = job.method, job.data
    if job.privacy.epsilon is not None:
        yield "the sums of [validation] have no charge, so privacy.epsilon cannot cover them; remove one."
    if data.task_name not in VALIDATED_TASKS:
        yield f"[validation] is for {joined(VALIDATED_TASKS)}, and the task is {data.task_name}; remove it."
    if wanted.subgroups and job.privacy.blind_server:
        yield "validation.subgroups would show a blind server names of levels; remove one of the two."
    if not wanted.new_site:
        return
    if method.name not in ("auto", "summed") or "loop" in method.given() or job.train.sites_per_round:
        yield (
            "validation.new_site leaves a site out of sums over all sites, so it needs the method auto or"
            " summed, without method.loop or train.sites_per_round."
        )
    if method.tolerate or not method.defence.is_mean:
        yield "a site that lies could bend the sums of validation.new_site; remove it, or the robust rule."


def _of_outcome(job: JobKeys, data: DataSpec) -> Iterator[str]:
    assert job.analysis
    analysis, name = job.analysis, job.analysis.name
    if not isinstance(data.label, str):
        yield f"{name} needs data.label, the one column of its outcome."
    if analysis.is_survival != (data.time is not None):
        yield (
            f"{name} needs data.time."
            if analysis.is_survival
            else "glm has no time; use cox, or remove data.time."
        )
    if data.task and data.task != (task := _task(job)):
        yield f"this {name} is of the task {task}, not {data.task}; remove data.task."
    if _task(job) == "regression" and (data.relabel or data.classes):
        yield f"a {analysis.family} outcome is a number; remove data.relabel and data.classes."
    taken = {name_key(own): own for own in (*data.target_columns, *data.ignore, data.group or "")}
    for column in (own for own in _named(job) if name_key(own) in taken):
        yield f"the analysis uses {column!r}, which is the outcome, or is in data.ignore or data.group."


def _task(job: JobKeys) -> str:
    assert job.analysis
    if job.analysis.is_survival:
        return "survival"
    is_number = job.analysis.family in ("gaussian", "poisson")
    return (
        "regression"
        if is_number or (not job.analysis.family and job.data.task == "regression")
        else "classification"
    )


def _named(job: JobKeys) -> tuple[str, ...]:
    assert job.analysis
    return (*job.analysis.columns, *(job.validation.columns if job.validation else ()))


def as_analysed(job: Keys) -> Keys:
    """With the keys that its analysis implies. They count as not given, so they change no hash."""
    if (analysis := job.analysis) is None:
        return job
    data, subgroups = job.data, job.validation.columns if job.validation else ()
    in_terms = set(map(name_key, analysis.columns if analysis.is_fit else ()))
    levelled = (
        *filter(None, [analysis.by]),
        *analysis.reference,
        *(n for n in subgroups if name_key(n) not in in_terms),
    )
    if analysis.name == "describe" and data.use and analysis.by:
        data = data.with_value("use", tuple({name_key(n): n for n in (*data.use, analysis.by)}.values()))
    keys: dict[str, object] = {
        "holdout": 0.0,
        "categorical": tuple(dict.fromkeys((*data.categorical, *levelled))),
    }
    if analysis.name != "describe":
        keys |= {"task": _task(job), "use": tuple({name_key(name): name for name in _named(job)}.values())}
    for key, value in keys.items():
        data = data.with_value(key, value)
    data = data.analysed_by(analysis.name)
    return job.with_value("data", data).with_value("model", job.model.with_value("name", "linear"))
