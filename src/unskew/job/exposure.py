"""Warnings of what a plan without the guard lets the server read."""

from __future__ import annotations

from collections.abc import Iterator

from unskew.base.wording import counted
from unskew.job.job import Job
from unskew.strategies.parts.loops import LEAST_ROWS, Boosting, Summed
from unskew.strategies.plan import Plan


def exposure(job: Job, plan: Plan, why_unmasked: str | None) -> Iterator[str]:
    """Warnings that the server can read rows, or sees single sites where masks were to be expected."""
    loop = plan.method.loop
    if loop.is_reference:
        if job.privacy.epsilon is not None:
            yield f"{job.method.name} is a reference with no noise: privacy.epsilon does not cover it."
        return
    if plan.guarded:
        return
    if job.model.train_embeddings:
        yield "With model.train_embeddings, the updates show the server which words the texts hold."
    rows = loop.rows_in_view(plan.facts, plan.train, plan.cohort_size, plan.secure)
    whose = "sums of gradients" if plan.secure else "each site's own gradients"
    readable = None
    if rows is not None and rows < LEAST_ROWS:
        readable = f"The server sees {whose} of about {counted(max(1, round(rows)), 'row')}"
    if isinstance(loop, Boosting):
        if why_unmasked:
            yield f"No masks, since {why_unmasked}: the server may read rows from a site's own histograms."
    elif isinstance(loop, Summed):
        if why_unmasked:
            yield f"No masks, since {why_unmasked}: the server sees each site's own gradient."
        if readable:
            yield f"{readable}. From fewer than {LEAST_ROWS}, some rows can be read."
    elif readable:
        better = "" if plan.method.tolerate else " The methods auto and summed send large masked sums."
        yield f"{readable}, and rows can be read from them.{better}"
