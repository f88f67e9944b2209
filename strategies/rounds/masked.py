"""The loops whose sites each send an update, under masks: a site keeps its update, and a mean follows."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Generic, TypeVar

import numpy as np
import torch
from pydantic import Field

from unskew.protos.requests import CYCLE
from unskew.secagg.encoding import check_range
from unskew.secagg.roster import SumFailed
from unskew.strategies.parts.label_schedule import Pools
from unskew.strategies.rounds.batches import BatchRounds, BatchSum, MinibatchRounds
from unskew.strategies.rounds.epochs import ParallelRounds
from unskew.strategies.rounds.gradients import GradientRounds
from unskew.strategies.rounds.stratify import StratifyRounds
from unskew.strategies.state import Cohort, State, Update
from unskew.sums.federation import Federation, Roster, Tailor
from unskew.sums.layouts import MeanLayout
from unskew.sums.query import Context, Query, Total
from unskew.sums.share import Share

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

T = TypeVar("T")

MEAN_OF_UPDATES = "the weighted mean of each round's updates, and no single update"


class WeightedMean(Query[T], Generic[T]):
    """A mean over the sites. Their weights are shared out anew among those of each roster."""

    per_site = frozenset({"weight"})

    weight: Annotated[float, Field(gt=0, le=1)] = 1.0

    def weighted(self, share: Share) -> Share:
        check_range(share.values)
        influence = share.influence and share.influence.times(self.weight)._replace(weight=self.weight)
        return Share(
            np.multiply(share.values.reshape(-1), self.weight, dtype=np.float64), influence=influence
        )


def by_weight(weights: Mapping[str, float]) -> Tailor:
    def tailor(roster: Sequence[str]) -> dict[str, dict[str, float]]:
        whole = math.fsum(weights[site] for site in roster)
        return {site: {"weight": weights[site] / whole} for site in roster}

    return tailor


class MeanUpdate(WeightedMean[Total]):
    """Of the updates that the sites have kept: so many parameter-sized `vectors`, and then the buffers."""

    kind, reveals, in_round = "train.update", MEAN_OF_UPDATES, True

    round: int
    vectors: int

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return run.may_mask and any(not method.loop.masks_unasked for method in run.methods)

    @property
    def purpose(self) -> str:
        return f"update/{self.round}"

    def layout(self, context: Context) -> MeanLayout:
        facts = context.training.plan.facts
        return MeanLayout(self.vectors * facts.n_params + facts.n_buffers)

    def share(self, site: SiteData) -> Share:
        return self.weighted(site.held_for(self.purpose))

    def read(self, total: Total, context: Context) -> Total:
        return total


def mean_update(
    state: State,
    federation: Federation,
    weights: Mapping[str, float],
    vectors: int = 1,
    *,
    dispensable: bool = False,
) -> tuple[list[str], list[torch.Tensor]]:
    """Who is in the mean, and its vectors. A site of weight zero would hide nobody, and is left out."""
    over = Roster([site for site, weight in weights.items() if weight], dispensable=dispensable)
    mean = federation.sum(MeanUpdate(round=state.round + 1, vectors=vectors), over, by_weight(weights))
    sizes = [*[len(state.params)] * vectors, len(state.buffers)]
    return list(mean.sites), list(torch.from_numpy(mean.values).float().split(sizes))


class MaskedParallelRounds(ParallelRounds):
    def combine(
        self, state: State, federation: Federation, updates: Iterable[Update], weights: Mapping[str, float]
    ) -> Cohort | None:
        if not (ready := list(updates)):
            return None
        shares = {update.site: weights[update.site] for update in ready}
        sites, (delta, *gradient, buffers) = self._mean(state, federation, shares)
        effort = sum(shares[u.site] * self.aggregator.effort(u.steps) for u in ready if u.site in sites)
        delta *= effort / sum(shares[site] for site in sites)
        return Cohort(sites, delta, buffers, gradient[0] if gradient else None)

    def _mean(
        self, state: State, federation: Federation, shares: Mapping[str, float]
    ) -> tuple[list[str], list[torch.Tensor]]:
        """A late upload may yet complete an abandoned mean. So the model then makes half of its last move
        again, and the next epochs have other weights and batches, as if the site had left between two rounds.
        """
        can_coast = state.values.get("summed") == state.round and "summed at" in state.tensors
        vectors = len(self.aggregator.factors(1, 1.0))
        try:
            mean = mean_update(state, federation, shares, vectors, dispensable=can_coast)
        except SumFailed:
            if can_coast:
                state.params = state.params.lerp(state.tensors["summed at"], -0.5)
            raise
        state.values["summed"], state.tensors["summed at"] = state.round + 1, state.params.clone()
        return mean


class MaskedGradientRounds(GradientRounds):
    def combine(
        self, state: State, federation: Federation, updates: Mapping[str, Update], beta: float
    ) -> tuple[Cohort | None, dict[str, float]]:
        """A running mean is linear, so that of the masked mean stands in for the mean of the sites' own."""
        sites, (gradient, buffers) = mean_update(state, federation, self.weights(list(updates)))
        return Cohort(sites, state.vector("mean momentum").lerp_(gradient, 1 - beta), buffers), {}


class _MaskedBatches(BatchRounds):
    def summed(self, state: State, federation: Federation, total: BatchSum) -> BatchSum:
        if not total.samples:
            return total
        sites, (gradient, buffers) = mean_update(state, federation, dict.fromkeys(total.samples, 1.0))
        counted = Counter({site: total.samples[site] for site in sites})
        return BatchSum(gradient * len(sites), buffers * counted.total(), counted)


class MaskedMinibatchRounds(_MaskedBatches, MinibatchRounds):
    def shares(self, state: State, sites: list[str]) -> dict[str, int]:
        """A masked sum needs three sites. Where the batch has fewer, others add a row each."""
        shares, order = super().shares(state, sites), self.rng("batch", state.round).permutation(len(sites))
        spare = [sites[i] for i in order[:3] if sites[i] not in shares]
        return shares | dict.fromkeys(spare[: max(0, 3 - len(shares))], 1)


class MaskedStratifyRounds(_MaskedBatches, StratifyRounds):
    def gather(
        self, state: State, federation: Federation, epoch: int, wanted: Counter[int]
    ) -> tuple[Pools, BatchSum]:
        """A masked sum needs three sites. Where the batch has fewer, others add a row each."""
        pools, total, present = self.pools(state, epoch), BatchSum.empty(state), set(federation.sites())
        if draws := self.reserved(state, federation, pools, wanted, present):
            spare = self.rng("company", state.round).permutation(sorted(present - draws.keys())).tolist()
            for site in spare[: max(0, 3 - len(draws))]:
                draws[site] = [[self.members[site].classes[0], state.round, 1, CYCLE]]
            self.add_gradients(state, federation, draws, total)
        return pools, self.summed(state, federation, total)
