"""From a job and the census's facts to a plan. The server and every site work it out alike."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from unskew.base.wording import size
from unskew.dp.budget import Guarantee
from unskew.errors import InputError
from unskew.job import epsilon
from unskew.job.exposure import exposure
from unskew.job.job import Job
from unskew.models.spec import PRETRAINED, ModelSpec
from unskew.strategies import auto
from unskew.strategies.auto import trees
from unskew.strategies.auto.choice import ALIGNED, balancing
from unskew.strategies.auto.dp_sgd import choose as choose_private
from unskew.strategies.auto.fine_tuning import (
    ADAPTERS,
    BACKBONE,
    GENERATION,
    HEAD,
    NOISY_ADAPTERS,
    NOISY_BACKBONE,
    NOISY_HEAD,
    FineTuning,
)
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import LEAST_ROWS, Alone, Boosting, StratifiedRelay, Summed, default_passes
from unskew.strategies.parts.objectives import Aligned
from unskew.strategies.parts.optimizers import AdamW
from unskew.strategies.plan import Plan
from unskew.strategies.presets import PRESETS
from unskew.strategies.state import Facts
from unskew.strategies.train import Train

SCORES_PER_RUN = 50
MOST_SCORES = 100  # of held-back rows in a guarded run; a site adds ever more noise to further ones
CENSUS_BYTES = 400_000  # for each site, at the least: two ciphertexts each way
PATCH_STEPS = 100  # the fewest of a segmentation, whose pass sees only a patch of each scan


def settle(job: Job, facts: Facts) -> Plan:
    if job.guarantee:
        return _private(job, job.guarantee, facts)
    tuning, passes = _tuning(job), job.passes
    if not passes and job.rounds is None:
        passes = usual_passes(job.model, facts.rows, tuning)
    secure = False if job.method.loop.is_reference else job.privacy.secure_aggregation
    case = auto.Case(job.method, job.train, facts, passes, job.rounds, secure, job.is_guarded)
    case = replace(case, steps=tuning.rounds if tuning else None)
    choice = auto.Choice(job.method, PRESETS[job.method.name].train)
    if job.model.name == "trees":
        case = replace(case, passes=job.passes)
        choice = trees.choose(case)
    elif job.method.name == "auto":
        choice = auto.choose(case)
    method, train, budget = choice.method, case.settled(choice), case.budget(choice)
    if train.optimizer == "adamw" and "optimizer" in method.loop.slots and not method.loop.steps_at_sites:
        method = _with_adamw(job, method, train)
    plan = Plan(method, train, facts, job.seed, *budget, secure=case.masks(choice), reasons=choice.reasons)
    plan = _gentler(job, _with_own_loss(job, replace(plan, guarded=job.is_guarded)))
    _check(plan)
    scores = 4 if isinstance(method.loop, Boosting) else SCORES_PER_RUN  # it has its validation rows
    if job.data.holdout > 0 and not job.has_test:  # each score then takes a sum
        scores = 5 if facts.sites > 16 or isinstance(method.loop, Summed) else scores
    if (
        tuning and tuning.backbone
    ) or job.model.segments:  # each score takes the scored rows through the whole model
        scores = 5
    every = job.evaluate_every or max(1, math.ceil(case.round_count(choice) / scores))
    if job.is_guarded and job.holds_back:
        every = max(every, math.ceil(case.round_count(choice) / MOST_SCORES))
    return replace(plan, evaluate_every=every, warnings=tuple(exposure(job, plan, case.why_unmasked)))


def _private(job: Job, guarantee: Guarantee, facts: Facts) -> Plan:
    if facts.batch_norm:
        problem = f"privacy.epsilon cannot cover the BatchNorm of {job.model.name}, which mixes rows"
        raise InputError(f'{problem}. Use GroupNorm (model.norm = "group"), or freeze it.', public=problem)
    case = auto.Case(
        job.method, job.train, facts, job.passes, job.rounds, job.privacy.secure_aggregation, job.is_guarded
    )
    choice, budget = choose_private(case, guarantee)
    method, train = choice.method, job.train.over(choice.train)
    if train.optimizer == "adamw":
        method = _with_adamw(job, method, train)
    every = job.evaluate_every or math.ceil(budget.steps / SCORES_PER_RUN)
    if job.holds_back:  # the held-back rows' budget is for the final model
        every = budget.steps + 1
    plan = Plan(method, train, facts, job.seed, None, budget.steps, every, case.masks(choice), choice.reasons)
    plan = _gentler(job, _with_own_loss(job, replace(plan, budget=budget, guarded=job.is_guarded)))
    return replace(plan, warnings=tuple(epsilon.warnings(job, plan, case.why_unmasked)))


def _with_own_loss(job: Job, plan: Plan) -> Plan:
    """It is minimised as it is, so auto's changes to the cross-entropy are taken back."""
    if not (job.model.loss and plan.method.objective):
        return plan
    reasons = [reason for reason in plan.reasons if reason not in (*balancing(plan.facts)[1], ALIGNED)]
    return replace(plan, method=plan.method.model_copy(update={"objective": ()}), reasons=tuple(reasons))


def fine_tuning(model: ModelSpec) -> FineTuning | None:
    if model.generates:
        return GENERATION
    if model.lora or not model.hub:
        return ADAPTERS if model.lora else None
    return BACKBONE if model.freeze == "none" else HEAD


def _tuning(job: Job) -> FineTuning | None:
    """That of its model, or the one for a classifier of texts under the guard's noise."""
    model, is_noisy = job.model, job.is_guarded and not job.guarantee and job.method.name == "auto"
    if not (is_noisy and job.data.text) or model.generates:
        return fine_tuning(model)
    return NOISY_ADAPTERS if model.lora else NOISY_BACKBONE if model.freeze == "none" else NOISY_HEAD


def usual_passes(model: ModelSpec, rows: int, tuning: FineTuning | None = None) -> float:
    if model.segments:
        return max(default_passes(rows), PATCH_STEPS * min(1, LEAST_ROWS / rows))
    return tuning.passes(rows) if (tuning := tuning or fine_tuning(model)) else default_passes(rows)


def _gentler(job: Job, plan: Plan) -> Plan:
    """With rates that suit pretrained weights."""
    if tuning := _tuning(job):
        return tuning.apply(plan, job.train)
    # Sites are not told of torchvision's weights, so only what the server alone uses may depend on them.
    is_pretrained = job.model.weights == PRETRAINED and job.model.freeze == "none"
    return replace(plan, method=BACKBONE.method(plan.method)) if is_pretrained else plan


def _with_adamw(job: Job, method: Method, train: Train) -> Method:
    if "optimizer" not in job.method.given():
        return method.model_copy(update={"optimizer": AdamW(weight_decay=train.weight_decay)})
    if not isinstance(method.optimizer, AdamW):
        raise InputError(
            f"In the {method.loop.name} loop only the server takes steps, so train.optimizer and"
            " method.optimizer name the same thing; remove one."
        )
    return method


def check_cohort(job: Job, sites: int) -> None:
    """Refuse, before any work, what this number of sites cannot do."""
    cohort = min(sites, job.train.sites_per_round or sites)
    if job.method.loop.is_reference or not job.method.is_loaded:  # the run checks again once it is
        return
    try:
        job.method.defence.check(cohort)
    except ValueError as error:
        raise InputError(
            f"method.tolerate = {job.method.tolerate} with {cohort} sites a round: {error}"
        ) from None
    if (limit := job.method.max_bytes) and limit < CENSUS_BYTES * sites:
        raise InputError(
            f"method.max_bytes is {size(limit)}, and the census of {sites} sites alone takes about"
            f" {size(CENSUS_BYTES * sites)}; raise it."
        )
    if job.secure and cohort < min(3, sites):
        raise InputError("privacy.secure_aggregation needs three sites a round; raise train.sites_per_round.")
    if (quorum := job.federation.quorum) and quorum > sites:
        raise InputError(f"federation.quorum = {quorum} is more than the {sites} sites; lower it.")


def _check(plan: Plan) -> None:
    method, n_classes = plan.method, plan.facts.n_classes
    for part in method.objective:
        if isinstance(part, Aligned) and isinstance(part.target, tuple) and len(part.target) != n_classes:
            raise InputError(
                f"method.objective.target has {len(part.target)} shares for {n_classes} classes;"
                " give one for each, in the classes' order."
            )
    if plan.facts.batch_norm and isinstance(method.loop, StratifiedRelay):
        raise InputError(
            'BatchNorm cannot train on single samples; use model.norm = "group", or stratify (batch mode).'
        )
    if plan.sync_batchnorm and plan.secure and not isinstance(method.loop, Summed):
        raise InputError(
            "BatchNorm across sites shows the server each site's layer statistics, which"
            ' privacy.secure_aggregation forbids; use model.norm = "group", or summed.'
        )


def filled_in(job: Job, plan: Plan) -> dict[str, Any]:
    """The job with every default written out."""
    budget = {"passes": plan.passes, "rounds": plan.rounds, "evaluate_every": plan.evaluate_every}
    whole = job.model_copy(update={"method": plan.method, "train": plan.train, **budget})
    if plan.secure or plan.method.loop.masks_unasked:
        privacy = job.privacy.model_copy(update={"secure_aggregation": plan.secure})
        whole = whole.model_copy(update={"privacy": privacy})
    table = whole.model_dump(mode="json", exclude_none=True)
    if "privacy.guard" in job.defaults and "guard" not in job.privacy.model_fields_set:
        del table["privacy"]["guard"]  # or a job made from this one would ask real sites to go without
    if job.model.hub:
        table["model"]["name"] = job.model.name_from_anywhere(job.folder)
    if job.model.has_own_size and not job.model.image_side:  # left out, it is the model's own
        del table["data"]["image_size"]
    # Alone, each site sizes the defaults for its own rows, so there is no one value to write.
    return table | {"train": job.train.given()} if isinstance(plan.method.loop, Alone) else table
