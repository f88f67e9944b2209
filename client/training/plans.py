"""A site's plan for a run. It settles that once, for itself, and keeps it."""

from __future__ import annotations

import json
from collections.abc import Mapping, MutableMapping
from typing import Any

from unskew.errors import BadMessage, InputError, Unbriefed
from unskew.job import Job
from unskew.job.settle import settle
from unskew.migrations.stores import awaits_plan, may_adopt
from unskew.strategies.plan import Plan
from unskew.strategies.state import Facts
from unskew.sums.query import stage_of

LATE = (
    "The server's run does not train as this version of unskew would, so only a site whose folder shows that"
    " run can take part. Give `join` the --out that it had, or have the server start a new run."
)


def plan_for(
    job: Job,
    brief: Mapping[str, Any],
    store: MutableMapping[str, bytes],
    told: Mapping[str, Any] | None,
    *,
    follows_server: bool,
) -> Plan:
    """`told` is the terms of the server's plan, if it has sent them to this process."""
    plan, trial = settle(job, Facts.from_json(brief["facts"])), bool(brief.get("trial"))
    stage = stage_of(job.model.name, trial=trial, without=brief.get("without", ()))
    if (key := f"{stage}plan for {job.model.name}") in store:
        return plan.updated(json.loads(store[key]))
    if follows_server or awaits_plan(store, brief.get("model"), trial):
        if told is None:
            raise Unbriefed
        try:
            begun = plan.with_terms(told)
        except (ValueError, KeyError, TypeError):
            raise BadMessage("the server's plan cannot be read") from None
        plan = begun if follows_server or may_adopt(store, job, plan, begun) else plan
    check_terms(plan, told)
    store[key] = json.dumps(plan.to_json()).encode()
    return plan


def check_terms(plan: Plan, told: Mapping[str, Any] | None) -> None:
    # The server's optimiser may depend on what sites are not told, such as its starting weights.
    if told is not None and _for_sites(told) != _for_sites(plan.terms):
        raise InputError(LATE, public="it would train otherwise than the run does")


def _for_sites(terms: Mapping[str, Any]) -> dict[str, Any]:
    method = terms.get("method")
    return {**terms, "method": method | {"optimizer": None} if isinstance(method, dict) else None}
