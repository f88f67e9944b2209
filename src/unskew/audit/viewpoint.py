"""What one party has to work with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from unskew.audit.finding import NotTried
from unskew.audit.observations import Observation, at_server, at_site
from unskew.audit.recording import Recording, Trace
from unskew.base.rng import seed_for


class Neighbour(NamedTuple):
    """The start of the same run without one person, who has these `rows` of the first training's."""

    run: Recording
    site: str
    rows: torch.Tensor


@dataclass(frozen=True)
class Viewpoint:
    """The server's, or that of a `site`. `reruns` trained on the same rows with other seeds."""

    site: str | None
    run: Recording
    reruns: Sequence[Recording] = ()
    neighbours: Callable[[], Sequence[Neighbour]] = tuple
    effort: float = 1.0

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(seed_for(self.run.job.seed, "audit", purpose))

    def repeats(self, trace: Trace) -> list[Trace]:
        """The same training in each rerun. A trial's rows depend on the seed, so it has none."""
        again = (other for run in self.reruns for other in run.traces if trace.is_like(other))
        return [] if trace.is_trial else list(again)

    def seen_in(self, trace: Trace) -> list[Observation]:
        return at_site(trace.sent, self.site) if self.site else at_server(trace.sent)

    def gradients(self, trace: Trace) -> list[Observation]:
        """Of this training and its repeats, the earliest rounds first."""
        if not trace.starts_dense:
            raise NotTried(f"It needs a model that starts with a linear layer, and this is {trace.model}.")
        seen = self.seen_in(trace)
        seen += [trace.translated(one, other) for other in self.repeats(trace) for one in self.seen_in(other)]
        if not seen:
            raise NotTried("No gradient of another party's rows is seen.")
        return sorted(seen, key=lambda one: one.round)
