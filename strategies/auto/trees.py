"""The recipe for trees, which is the same whatever the skew."""

from __future__ import annotations

from dataclasses import replace

from unskew.strategies.auto.choice import Case, Choice, balancing
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import Boosting, ReferenceBoosting
from unskew.strategies.parts.objectives import OBJECTIVES
from unskew.strategies.parts.optimizers import Optimizer


def boosting(method: Method) -> Method:
    """The job's method, with the loop that grows trees."""
    if isinstance(method.loop, Boosting):
        return method
    loop = ReferenceBoosting() if method.loop.is_reference else Boosting()
    return method.model_copy(update={"loop": loop, "optimizer": Optimizer()})


def choose(case: Case) -> Choice:
    choice = Choice(boosting(case.method))
    if case.method.name != "auto":
        return choice
    if case.why_unmasked:
        seen = f"Since {case.why_unmasked}, there are no masks: the server sees each site's own histograms."
    else:
        seen = "The sums are masked: the server sees no single site's histograms."
    choice = choice.but("Splits follow sums over all sites, so the trees are those of pooled rows.").but(seen)
    balance, notes = balancing(case.facts)
    if not balance or "objective" in case.method.given():
        return choice
    lifted = choice.method.model_copy(update={"objective": (OBJECTIVES.parse(balance["objective"]),)})
    return replace(choice, method=lifted, reasons=(*choice.reasons, *notes))
