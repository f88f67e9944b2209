"""Which code runs each loop."""

from __future__ import annotations

from collections.abc import Mapping

from unskew.data.schema import Schema
from unskew.strategies.parts import loops
from unskew.strategies.plan import Plan
from unskew.strategies.rounds import masked
from unskew.strategies.rounds.aggregate import AttackHook
from unskew.strategies.rounds.base import Rounds
from unskew.strategies.rounds.batches import MinibatchRounds
from unskew.strategies.rounds.boosting import BoostingRounds
from unskew.strategies.rounds.epochs import ParallelRounds, RelayRounds
from unskew.strategies.rounds.gradients import GradientRounds
from unskew.strategies.rounds.noised import NoisedRounds
from unskew.strategies.rounds.strata import StrataRounds
from unskew.strategies.rounds.stratify import StratifyRelayRounds, StratifyRounds
from unskew.strategies.rounds.summed import SummedRounds
from unskew.strategies.state import Profile

RUNNERS: dict[type[loops.Loop], type[Rounds]] = {
    loops.Epochs: ParallelRounds,
    loops.Relay: RelayRounds,
    loops.Gradient: GradientRounds,
    loops.Minibatch: MinibatchRounds,
    loops.Summed: SummedRounds,
    loops.Noised: NoisedRounds,
    loops.Boosting: BoostingRounds,
    loops.ReferenceBoosting: BoostingRounds,
    loops.Pooled: MinibatchRounds,
    loops.Alone: MinibatchRounds,
    loops.Stratified: StratifyRounds,
    loops.StratifiedRelay: StratifyRelayRounds,
    loops.Strata: StrataRounds,
}
MASKED: dict[type[loops.Loop], type[Rounds]] = {
    loops.Epochs: masked.MaskedParallelRounds,
    loops.Gradient: masked.MaskedGradientRounds,
    loops.Minibatch: masked.MaskedMinibatchRounds,
    loops.Stratified: masked.MaskedStratifyRounds,
}


def rounds_for(
    plan: Plan, members: Mapping[str, Profile], attack: AttackHook | None = None, schema: Schema | None = None
) -> Rounds:
    loop, runners = plan.method.loop, RUNNERS | MASKED if plan.secure else RUNNERS
    usual = next(runners[kind] for kind in type(loop).__mro__ if kind in runners)
    return loop.rounds(usual)(plan, members, attack, schema)
