"""Which jobs can be made private, and what to say about a budget. What is not listed here is refused."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from unskew.base.settings import Settings
from unskew.job.keys import JobKeys
from unskew.models.spec import PRETRAINED
from unskew.strategies.auto.dp_sgd import blur
from unskew.strategies.parts.loops import Noised, Summed
from unskew.strategies.parts.objectives import Balanced, Focal

if TYPE_CHECKING:
    from unskew.dp.budget import Guarantee
    from unskew.strategies.plan import Plan

WEAK, FEEBLE = 8.0, 0.1  # ε above which it promises little, and below which little can be learnt
_BLURRED = 0.08  # see `blur`; from here on, accuracy is well below what the data allows

WARM = {"not_covered": "the starting weights or their preprocessing"}  # in a result's `privacy`

_LEAST = 1500  # units times ε; with less, even the census finds little

_KEYS = {
    "data": "task source test holdout validation classes relabel label columns ignore categorical numeric"
    " missing group decimal encoding sheet raw image_size augment bounds text dataset derive where use"
    " differs first_year time_zone",
    "model": "name norm weights freeze loss metrics lora train_embeddings",
}
_TASKS = ("classification", "regression", "multi-label", "custom")
_MODELS = {
    "trees": "its bins and histograms have no charge",
}


def check(job: JobKeys) -> None:
    """ValueError with the reason, as a validator of the job raises it."""
    given = job.privacy.model_dump(exclude_defaults=True).keys() & {"delta", "colluders", "unit"}
    if job.privacy.epsilon is None and (given or isinstance(job.method.loop, Noised)):
        key = f"privacy.{min(given)}" if given else "the noised loop"
        raise ValueError(f"{key} protects nothing by itself; give privacy.epsilon too.")
    if job.guarantee is None:
        return
    if job.privacy.unit == "group" and not job.data.group:
        raise ValueError('privacy.unit = "group" needs data.group, the column that says whose each row is.')
    for problem in _obstacles(job):
        raise ValueError(f"privacy.epsilon cannot cover {problem}.")


def _obstacles(job: JobKeys) -> Iterator[str]:
    method = job.method
    if method.tolerate or not method.defence.is_mean:
        yield "method.tolerate or a robust rule: it compares single sites' updates, which noise would drown"
    for slot, part in method.parts():
        if part.is_plug_in and slot != "optimizer":
            yield f"{part.name}: of your own parts, only an optimizer is sure to see just the noisy sums"
    if method.refit:
        yield "method.refit: its sums are not bounded for each row; remove it"
    if not isinstance(method.loop, Summed):
        yield (
            f"the method {method.name}: its {method.loop.name} loop does not sample and clip each row; use"
            " auto or summed, with no keys for other loops"
        )
    for part in method.objective:
        if not isinstance(part, Balanced | Focal):
            yield f"the {part.name} objective: it makes a row's loss depend on the site's other rows"
    if job.train.given().get("clip", 1) < 1e-6:
        yield "train.clip = 0: it is the length that each row's gradient is cut to; leave it out"
    if job.model.norm == "batch":
        yield 'BatchNorm, which mixes rows; set model.norm = "group"'
    if job.data.task_name not in _TASKS:
        yield f"the task {job.data.task_name}: its sums in the census and its scores have no charge"
    if why := _MODELS.get(job.model.name):
        yield f"the model {job.model.name}: {why}; use linear or mlp"
    for section, known in _KEYS.items():
        for key in _changed(getattr(job, section)):
            if (section, key) == ("data", "dates"):
                yield "data.dates: their ranges have no charge; leave them out with --set 'data.dates=[]'"
            elif key not in known.split():
                yield f"{section}.{key}: what it sends has no charge; remove one of the two"


def _changed(section: Settings) -> list[str]:
    fields = type(section).model_fields
    return [key for key, value in section if value != fields[key].get_default(call_default_factory=True)]


def protection(job: JobKeys, plan: Plan, steps: int | None, *, warm: bool) -> dict[str, Any]:
    """A result's `privacy`, after this many charged steps."""
    terms = {"masked": plan.secure, "guarded": plan.guarded}
    if plan.budget is None:
        return terms
    return terms | plan.budget.summary(steps, scored=job.holds_back) | (WARM if warm else {})


def cautions(promise: Guarantee) -> Iterator[str]:
    """What a budget costs, or how little it protects, whatever the data."""
    if promise.epsilon > WEAK:
        odds = f"{math.exp(promise.epsilon):,.0f} times" if promise.epsilon < 20 else "all but without limit"
        yield (
            f"privacy.epsilon = {promise.epsilon:g} protects little: it lets the odds on a {promise.unit}"
            f" having been used move {odds}. 1 to {WEAK:g} is usual."
        )
    if promise.epsilon < FEEBLE:
        yield (
            f"privacy.epsilon = {promise.epsilon:g} will cost most of the accuracy, unless the sites hold"
            f" about {3e4 / promise.epsilon:,.0f} {promise.unit}s."
        )
    if promise.delta > 1e-4:
        yield f"privacy.delta = {promise.delta:g} may expose one {promise.unit} in {1 / promise.delta:,.0f}."


def warnings(job: JobKeys, plan: Plan, why_unmasked: str | None) -> Iterator[str]:
    budget = plan.budget
    assert budget is not None
    promise, facts = budget.guarantee, plan.facts
    yield from cautions(promise)
    if job.model.weights not in (None, PRETRAINED):
        yield (
            f"privacy.epsilon does not cover {WARM['not_covered']}: the model and model.json may give away"
            " the rows that model.weights was trained on."
        )
    if promise.delta * facts.rows >= 1 and promise.delta <= 1e-4:
        yield f"privacy.delta should be well below one over the {facts.rows:,} {promise.unit}s; lower it."
    if why_unmasked:
        yield f"No masks, since {why_unmasked}: each site adds all of the noise, which costs accuracy."
    if (short := max(blur(budget, facts) / _BLURRED, _LEAST / (promise.epsilon * facts.rows))) > 1:
        smaller = ', or train fewer weights (model.name = "linear")' if facts.n_params > 10_000 else ""
        yield (
            f"The data is too small for this budget: noise will drown much of what about {facts.rows:,}"
            f" {promise.unit}s can teach {facts.n_params:,} weights. It takes about {short:.2g} times the"
            f" {promise.unit}s or the privacy.epsilon{smaller}."
        )
