"""A job's method, training keys and budget with nothing left open."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from pydantic import TypeAdapter

from unskew.dp.budget import Budget
from unskew.strategies.method import Method
from unskew.strategies.parts.loops import Relay, Strata
from unskew.strategies.refit import MAX_INPUTS
from unskew.strategies.state import Facts
from unskew.strategies.train import Train

_TERMS = ("method", "train", "passes", "rounds", "secure", "budget", "guarded")


@dataclass(frozen=True)
class Plan:
    method: Method
    train: Train
    facts: Facts
    seed: int = 0
    passes: float | None = None  # one of passes and rounds is set
    rounds: int | None = None
    evaluate_every: int = 1
    secure: bool = False
    reasons: tuple[str, ...] = ()  # what `auto` saw and chose
    warnings: tuple[str, ...] = ()  # of what the server can read, for its operator and each site's
    budget: Budget | None = None  # under `privacy.epsilon`
    guarded: bool = False

    def to_json(self) -> dict[str, Any]:
        return dict(_codec().dump_python(self, mode="json"))

    def updated(self, stored: Mapping[str, Any]) -> Plan:
        """With the fields of an earlier `to_json` in place of its own."""
        own = self.to_json()
        plan = _codec().validate_python(fields := own | dict(stored), context=self.method.plug_ins)
        # JSON does not tell the loop of pooled trees from the federation's.
        return replace(plan, method=self.method) if fields["method"] == own["method"] else plan

    @cached_property
    def terms(self) -> dict[str, Any]:
        """What the server and the sites must have in common."""
        return {key: value for key, value in self.to_json().items() if key in _TERMS}

    def with_terms(self, terms: Mapping[str, Any]) -> Plan:
        return self.updated({key: terms[key] for key in _TERMS})

    @property
    def private_budget(self) -> Budget:
        assert self.budget is not None
        return self.budget

    @property
    def noised(self) -> bool:
        """Whether the guard's noise is under its gradients. `privacy.epsilon` brings its own."""
        return self.guarded and self.budget is None

    def exposures(self, drawn: float) -> float:
        """How many updates a person is in over the run, if each has this fraction of the site's people."""
        if self.method.curriculum.name != "all":  # it may take the same few, so that passes last longer too
            drawn = 1.0 if self.passes is None else 1 / drawn
        sites = 1 if isinstance(self.method.loop, Relay) else self.cohort_size
        return self.round_count() * drawn * sites / self.facts.sites

    @property
    def cohort_size(self) -> int:
        return min(self.train.sites_per_round or self.facts.sites, self.facts.sites)

    @property
    def validates(self) -> bool:
        """Whether the sites keep `data.validation` of their training rows out of training."""
        return self.method.refit

    @property
    def sync_batchnorm(self) -> bool:
        """Whether the sites of a step sum their BatchNorm statistics layer by layer."""
        shared = self.method.loop.shares_batch or any(part.shares_norm for part in self.method.corrections)
        return self.facts.batch_norm and shared

    def round_count(self) -> int:
        """Exact for a budget in rounds, and about right for one in passes."""
        if self.passes is None:
            return self.rounds or 0
        samples = self.method.loop.round_samples(self.facts, self.train, self.cohort_size)
        return math.ceil(self.passes * self.facts.rows / samples - 1e-9)

    def least_sites(self) -> int:
        """The fewest sites with which a round can do anything."""
        for count in range(1 + self.secure, self.cohort_size):
            with suppress(ValueError):
                self.method.defence.check(count)
                return count
        return self.cohort_size

    def most_reply_bytes(self) -> int:
        """A bound on any honest reply: its vectors at 8 bytes a value, and room for the sums."""
        loop, facts = self.method.loop, self.facts
        rows = 2 if self.secure else 1  # a masked update may hold a correction's gradient too
        if isinstance(loop, Strata):
            rows = min(loop.classes_per_round, facts.n_classes)
        update = (8 if self.secure else 4) * (rows * facts.n_params + facts.n_buffers)
        width = MAX_INPUTS + 1  # with the bias
        moments = 8 * width * (width + facts.n_classes) if self.method.refit else 0
        return max(update, moments) + 8 * facts.n_classes**2 + 2**22


@cache
def _codec() -> TypeAdapter[Plan]:
    return TypeAdapter(Plan)
