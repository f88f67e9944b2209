"""Which models a job allows, and the methods by which they would train."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from unskew.job.keys import JobKeys
from unskew.strategies import auto
from unskew.strategies.auto.trees import boosting
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import Boosting
from unskew.strategies.parts.objectives import Balanced

if TYPE_CHECKING:
    from unskew.data.schema import Schema

CHOICES = ("linear", "mlp", "cnn", "scattering", "trees")  # what `auto` may become


def check_model(job: JobKeys) -> None:
    if job.model.name != "trees" and isinstance(job.method.loop, Boosting):
        raise ValueError('the boosting loop grows trees; set model.name = "trees".')
    if job.model.name == "trees" and (found := next(against_trees(job), None)):
        raise ValueError(
            f"trees cannot have {found[0]}: {found[1]}. Remove it, or choose another model.name."
        )


def against_trees(job: JobKeys) -> Iterator[tuple[str, str]]:
    """Each key that rules trees out, and why."""
    method, model = job.method, job.model
    if method.tolerate or not method.defence.is_mean:
        key = "method.tolerate" if method.tolerate else "a robust method.rule or method.pre"
        yield key, "the sites' histograms are added, and no rule could tell a false one from a skewed one"
    if job.privacy.blind_server:
        yield "privacy.blind_server", "the server finds the bins, and so learns how each column is spread"
    if method.name != "auto" and not method.loop.is_reference:
        yield f"method.name = {method.name}", "that method trains networks, and auto grows trees"
    elif not method.loop.is_reference and not isinstance(method.loop, Boosting):
        for key in ("loop", "optimizer", "corrections", "curriculum", "weighting"):
            if key in method.given():
                yield f"method.{key}", "it is a part of training a network"
    for part in method.objective:
        if not isinstance(part, Balanced):
            yield f"the {part.name} objective", "their sums are exact under any skew, and need only balanced"
    keys = {
        "method.refit": (method.refit, "they have no last layer"),
        "method.max_bytes": (method.max_bytes, "their bytes are known only once they have grown"),
        "train.sites_per_round": (job.train.sites_per_round, "every site is in every sum"),
        "model.weights": (model.weights, "they always start afresh"),
        "model.loss": (model.loss, "they grow by the second derivative of the task's own loss"),
        "model.lora": (model.lora, "they have no layers to adapt"),
        "model.freeze": (model.freeze != "none", "they have no backbone"),
    }
    yield from ((key, why) for key, (is_set, why) in keys.items() if is_set)


def why_no_trials(job: JobKeys) -> str | None:
    """What keeps the model `auto` from trying models."""
    if job.privacy.epsilon is not None:
        return "trials would spend privacy.epsilon"
    if job.model.weights or job.model.freeze != "none":
        return "the job starts from model.weights" if job.model.weights else "the job sets model.freeze"
    if job.model.lora or job.model.loss:
        return f"the job sets model.{'lora' if job.model.lora else 'loss'}"
    if job.method.tolerate or not job.method.defence.is_mean:
        return "a site that lies could bend the sum of the validation rows' losses"
    if job.method.max_bytes:
        return "trials would spend method.max_bytes"
    return "rounds = 0 trains nothing" if job.rounds == 0 else None


def small_model(job: JobKeys, schema: Schema) -> str | None:
    """What the model `auto` takes under `privacy.epsilon`, whose noise drowns many weights."""
    if job.privacy.epsilon and schema.kind == "table":
        return "linear"
    is_plain_image = schema.kind == "image" and not schema.augment and job.model.norm == "none"
    return "scattering" if job.guarantee and is_plain_image else None


def tries_models(job: JobKeys) -> bool:
    return job.model.name == "auto" and not why_no_trials(job)


def why_no_trees(job: JobKeys) -> str | None:
    """What in the job keeps `auto` from trying trees."""
    if job.method.name != "auto" and not job.method.loop.is_reference:
        return f"{job.method.name} trains networks"
    if keys := [key for key in ("lr", "batch_size", "compression", "optimizer") if key in job.train.given()]:
        return f"train.{keys[0]} is given, and suits networks"
    return next((f"they cannot have {key}" for key, _ in against_trees(job)), None)


def possible_methods(job: JobKeys) -> list[Method]:
    """The recipes that the job may turn out to run, as far as they differ in what they disclose."""
    if job.analysis:
        return []
    if job.model.name == "trees":
        return [boosting(job.method)]
    trees = [boosting(job.method)] if tries_models(job) and not why_no_trees(job) else []
    return auto.candidates(job.method) + trees
