"""Which code runs each loop."""

from __future__ import annotations

from collections.abc import Mapping

from unskew.strategies import loops
from unskew.strategies.aggregate import Tamper
from unskew.strategies.batches import MinibatchRounds
from unskew.strategies.epochs import ParallelRounds, RelayRounds
from unskew.strategies.gradients import GradientRounds
from unskew.strategies.plan import Plan
from unskew.strategies.rounds import Rounds
from unskew.strategies.state import Profile
from unskew.strategies.strata import StrataRounds
from unskew.strategies.stratify import StratifyRelayRounds, StratifyRounds

RUNNERS: dict[type[loops.Loop], type[Rounds]] = {
    loops.Epochs: ParallelRounds,
    loops.Relay: RelayRounds,
    loops.Gradient: GradientRounds,
    loops.Minibatch: MinibatchRounds,
    loops.Pooled: MinibatchRounds,
    loops.Alone: MinibatchRounds,
    loops.Stratified: StratifyRounds,
    loops.StratifiedRelay: StratifyRelayRounds,
    loops.Strata: StrataRounds,
}


def rounds_for(plan: Plan, members: Mapping[str, Profile], tamper: Tamper | None = None) -> Rounds:
    return RUNNERS[type(plan.method.loop)](plan, members, tamper)
