"""Which jobs the guard can cover, and what `auto` makes of keys that were meant for small steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from unskew.errors import InputError
from unskew.strategies import auto
from unskew.strategies.parts.loops import LOOPS, Loop, StratifiedRelay

if TYPE_CHECKING:
    from unskew.job.job import Job

UNGUARDED = "set privacy.guard = false, which each site must take with `join --unguarded`"


def check_new(job: Job) -> None:
    """Refuse a job that may not begin. A run that has begun goes on by its stored plan."""
    for key, remedy in auto.misfits(job.method, job.train):
        raise InputError(
            f"auto takes a few large steps, and {key} has no place in them. Remove it, or {remedy}."
        )
    check_guardable(job)


def check_guardable(job: Job) -> None:
    """Each site checks this for itself, whatever the server has."""
    for why in _obstacles(job) if job.is_guarded else ():
        problem = f"cannot make {job.method.name} safe: {why}"
        raise InputError(
            f"The guard {problem}. To run it unguarded, {UNGUARDED}.", public=f"its guard {problem}"
        )


def _obstacles(job: Job) -> Iterator[str]:
    method = job.method
    if isinstance(method.loop, StratifiedRelay):
        yield "each of its steps is on one row, which no noise can hide; stratify is its batch mode"
    if method.loop.is_plug_in and any(_is_own(method.loop, name) for name in ("rounds", "round_samples")):
        yield f"with rounds of its own, nothing says in how many updates {method.loop.name} has a person"
    if whole := method.replacement:
        yield f"under the {whole.name} objective, nothing says how much one person adds to an update"
    for part in method.corrections:
        if part.needs_loss:
            yield f"the {part.name} correction has each site send its own loss in every round"
    if method.curriculum.watches_loss:
        yield "an auto warm-up has each site send its own loss; make method.curriculum.warmup a number"


def _is_own(loop: Loop, name: str) -> bool:
    built_in = next((kind for kind in type(loop).__mro__ if kind in LOOPS.members.values()), Loop)
    return getattr(type(loop), name) is not getattr(built_in, name)


def as_published(job: Job) -> Job:
    """A simulation in one process trains a paper's method with no noise, so that comparisons stay fair."""
    is_own = job.method.name in ("auto", "summed") or "guard" in job.privacy.model_fields_set
    return job if is_own else job.with_defaults({"privacy.guard": False})
