"""Large steps on the sum of the sites' gradients, which is the pooled gradient whatever the skew."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import Field

from unskew.protos.requests import Fraction
from unskew.secagg.fixed_point import Format
from unskew.secagg.roster import SumFailed
from unskew.strategies.parts.loops import LEAST_ROWS, Summed, rows_in_step
from unskew.strategies.rounds.base import Rounds, training_notes
from unskew.strategies.rounds.downlink import Downlink, ModelQuery
from unskew.strategies.rounds.masked import MEAN_OF_UPDATES
from unskew.strategies.rounds.uplink import Compressed, Rounded
from unskew.strategies.state import Cohort, Outcome, State
from unskew.sums.federation import Federation, Roster
from unskew.sums.layouts import Layout, Overflow
from unskew.sums.query import Context, Total
from unskew.sums.share import Answer

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

log = logging.getLogger(__name__)

HEADROOM = 4.0  # a sum may be this many times the recent largest, before the step has to be asked again
PEAK_DECAY = 0.8
NARROW_FROM = 1024  # values; a smaller tensor's largest is too fickle, and it costs little in 64 bits


class Step(ModelQuery):
    """The gradient of a `fraction` of the site's rows and last their loss, over the step's `rows`."""

    kind, reveals = "train.step", MEAN_OF_UPDATES

    fraction: Fraction
    position: Annotated[float, Field(ge=0)]  # where the fraction starts, in passes over the site's rows
    rows: Annotated[int, Field(ge=1)]
    units: list[float]  # with `bits`, the format of a masked sum
    bits: int

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return any(isinstance(method.loop, Summed) for method in run.methods)

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        return [*[cls.reveals] * run.may_mask, "with each step's gradients, the training loss of their rows"]

    def layout(self, context: Context) -> Layout:
        plan, shapes = context.training.plan, context.training.model.shapes
        if not self.is_masked(context):
            return Compressed(plan, self.round, [plan.facts.n_params], figures=1)
        form = Format([*map(math.prod, shapes), plan.facts.n_buffers + 1], self.units, self.bits)
        return Rounded(form, plan.seed, self.round)

    def share(self, site: SiteData) -> Answer:
        return site.worker.step(self)


class SummedRounds(Rounds):
    @cached_property
    def _downlink(self) -> Downlink:
        return Downlink()

    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        try:
            return self._step(state, federation, progress)
        except SumFailed:
            if self._can_coast(state):
                self._coast(state, progress)
            raise

    def _can_coast(self, state: State) -> bool:
        return self.plan.method.optimizer.can_coast(state) and state.values.get("summed") == state.round

    def _coast(self, state: State, progress: float) -> None:
        """A late upload may yet complete the abandoned sum. So the next is of other rows at other weights, as
        if the site had left between two rounds.
        """
        nothing = Cohort([], torch.zeros_like(state.params), torch.zeros_like(state.buffers))
        self._move(state, nothing, progress)
        state.values["position"] += self._terms(state, list(self.members))["fraction"]

    def _step(self, state: State, federation: Federation, progress: float) -> Outcome:
        sites = self._enough(state, federation)
        sizes = [*map(math.prod, state.shapes), len(state.buffers) + 1]
        for form in self._formats(state, sizes, len(sites)):
            try:
                total, terms = self._sum(state, federation, sites, form)
                break
            except Overflow:
                log.debug("The sum of round %d outgrew its scale; asking again.", state.round + 1)
        else:
            cause = "its checksum is wrong, and the masks hide whose part is"
            raise SumFailed(f"step/{state.round + 1}", cause)
        counts = {site: self._count(site, terms) for site in total.sites}
        vector = torch.from_numpy(total.values) / (sum(counts.values()) / terms["rows"])
        self._note_peaks(state, vector.split(sizes))
        gradient, buffers, loss = vector.split([len(state.params), len(state.buffers), 1])
        notes = training_notes(self._rate(progress), train_loss=loss, gradient_norm=gradient.norm())
        self.train.condition(gradient, state.params)
        self._move(state, Cohort(list(total.sites), gradient, buffers), progress)
        state.values["position"] = terms["position"] + terms["fraction"]
        state.values["summed"] = state.round + 1
        return Outcome(counts, notes)

    def _sum(
        self, state: State, federation: Federation, sites: Sequence[str], form: Format
    ) -> tuple[Total, dict[str, Any]]:
        """The total, and the terms that its sites were last asked on."""
        terms, least = self._terms(state, sites), min(LEAST_ROWS, self._held(federation.sites()))

        def tailor(roster: Sequence[str]) -> dict[str, dict[str, Any]]:
            terms.update(self._terms(state, roster))
            return {site: terms | self._downlink.fields(state, site) for site in roster}

        def objection(left: Sequence[str]) -> str | None:
            too_few = self._held(left) < least and len(sites) < len(federation.sites())
            return f"the sites that are left hold under {least} rows" if too_few else None

        query = Step(**self.in_round(state), **terms, units=list(form.units), bits=form.bits)
        total = federation.sum(query, Roster(sites, objection, self._can_coast(state)), tailor)
        self._downlink.confirmed(total.sites)
        return total, terms

    def _rate(self, progress: float) -> float:
        return self.train.rate(progress + 0.5 / max(self.plan.rounds or 1, 1))

    def _move(self, state: State, cohort: Cohort, progress: float) -> None:
        before = state.params.clone()
        self.aggregator.apply(state, cohort, self._rate(progress), self.members)
        if self.train.compression == "none":
            self._downlink.forget()
        else:
            self._downlink.round_off(state, before)

    def _enough(self, state: State, federation: Federation) -> list[str]:
        """The round's cohort, and as many more sites as it takes to hide a row and a site among them."""
        sites, fewest = self.cohort(state, federation), federation.fewest()
        spare = (
            self.rng("more", state.round).permutation(sorted(set(federation.sites()) - set(sites))).tolist()
        )
        while spare and (len(sites) < fewest or self._held(sites) < LEAST_ROWS):
            sites = [*sites, spare.pop()]
        return sorted(sites)

    def _held(self, sites: Sequence[str]) -> int:
        return sum(self.members[site].size for site in sites)

    def _terms(self, state: State, sites: Sequence[str]) -> dict[str, Any]:
        """Every site takes the same share of its rows, so each row is as likely as any to be in the step."""
        fraction = min(1.0, self.train.batch_size / min(self._held(sites), self.plan.facts.rows))
        terms: dict[str, Any] = {
            "fraction": fraction,
            "position": state.values.get("position", 0.0),
            "slices": 1,
        }
        if self.plan.sync_batchnorm and self.train.micro_batch:
            most = max(self._count(site, terms) for site in sites)
            terms["slices"] = math.ceil(most / self.train.micro_batch)
        return terms | {"rows": sum(self._count(site, terms) for site in sites)}

    def _count(self, site: str, terms: Mapping[str, Any]) -> int:
        return rows_in_step(self.members[site].size, terms["fraction"], terms["slices"])

    def _note_peaks(self, state: State, pieces: Sequence[torch.Tensor]) -> None:
        state.values["peaks"] = [
            max(float(piece.abs().max()), PEAK_DECAY * peak) if len(piece) else 0.0
            for piece, peak in zip(pieces, state.values.get("peaks", [0.0] * len(pieces)), strict=True)
        ]

    def _formats(self, state: State, sizes: Sequence[int], sites: int) -> Iterator[Format]:
        """Narrow words, scaled by the earlier sums; then with more room; then 64 bits, as in round 1."""
        bits = 12 if sites <= 32 else 16  # each site's rounding adds noise
        if self.train.compression != "none" and (peaks := state.values.get("peaks")):
            for width, room in ((bits, HEADROOM), (16, 16 * HEADROOM)):
                units = [
                    float(f"{max(peak, 1e-9) * room / 2 ** (width - 1):.3g}") * (size >= NARROW_FROM)
                    for size, peak in zip(sizes, peaks, strict=True)
                ]
                yield Format(sizes, [*units[:-1], 0.0], width)
        yield Format(sizes, [0.0] * len(sizes), bits)
