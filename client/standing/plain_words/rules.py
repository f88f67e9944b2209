"""The words for a site's own rules."""

from __future__ import annotations

from collections.abc import Iterator

from unskew.base.text import listed, printable
from unskew.client.policy import Policy


def rules(policy: Policy) -> Iterator[str]:
    """A site's own, which hold for every job."""
    kept = policy.rules
    yield (
        "Each job waits for approval." if kept.approve else "A job that keeps to these rules starts unasked."
    )
    yield f"This site adds its part to a masked sum only if {policy.min_sites} sites or more are in it."
    yield (
        "Its updates leave only under a mask, so that the server can read only their sum with other sites'."
        if kept.masked
        else "A job may have it send its updates without a mask. The job's page then says so."
    )
    yield (
        "A job may turn off the guard, which keeps records from being rebuilt. The job's page then says so."
        if policy.unguarded
        else "Every job has the guard, which keeps records from being rebuilt."
    )
    if kept.epsilon is None:
        yield "A job need not use differential privacy."
    else:
        yield (
            f"Every job must use differential privacy. Together they may spend ε = {kept.epsilon:g} and"
            f" δ = {kept.delta:g} for each {printable(kept.group or 'row')}."
        )
    yield f"Columns that no job may use: {listed(kept.never, len(kept.never)) or 'none are named'}."
    allowed = list(dict.fromkeys(policy.allow))
    yield f"Code that a job may run, and models that it may fetch: {listed(allowed, len(allowed)) or 'none'}."
