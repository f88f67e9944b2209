"""Large steps on the sum of the sites' gradients, which is the pooled gradient whatever the skew."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from unskew.errors import BadMessage
from unskew.protos.requests import Step, Trained
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.fixed_point import Format
from unskew.strategies.parts.loops import LEAST_ROWS, rows_in_step
from unskew.strategies.rounds.base import Rounds
from unskew.strategies.rounds.downlink import Downlink
from unskew.strategies.rounds.exchange import Exchange
from unskew.strategies.rounds.norms import ask_with_norms
from unskew.strategies.state import Cohort, Outcome, State

log = logging.getLogger(__name__)

T = TypeVar("T")

HEADROOM = 4.0  # a sum may be this many times the recent largest, before the step has to be asked again
PEAK_DECAY = 0.8
NARROW_FROM = 1024  # values; a smaller tensor's largest is too fickle, and it costs little in 64 bits


class SummedRounds(Rounds):
    @cached_property
    def _downlink(self) -> Downlink:
        return Downlink()

    def run(self, state: State, exchange: Exchange, progress: float) -> Outcome:
        sites = self._enough(state, exchange)
        gather = self._masked if self.uplink.hides else self._plain
        if (found := gather(state, exchange, sites)) is None:
            return Outcome({})
        cohort, terms = found
        self.train.condition(cohort.delta, state.params)
        self._move(state, cohort, progress)
        state.values["position"] = terms["position"] + terms["share"]
        return Outcome({site: self._count(site, terms) for site in cohort.sites})

    def _move(self, state: State, cohort: Cohort, progress: float) -> None:
        before = state.params.clone()
        rate = self.train.rate(progress + 0.5 / max(self.plan.rounds or 1, 1))
        self.aggregator.apply(state, cohort, rate, self.members)
        if self.train.compression == "none":
            self._downlink.forget()
        else:
            self._downlink.round_off(state, before)

    def _enough(self, state: State, exchange: Exchange) -> list[str]:
        """The round's cohort, and as many more sites as it takes to hide a row and a site among them."""
        sites, fewest = self.cohort(state, exchange), exchange.agree_keys() if self.uplink.hides else 1
        spare = self.rng("more", state.round).permutation(sorted(set(exchange.sites()) - set(sites))).tolist()
        while spare and (len(sites) < fewest or self._held(sites) < LEAST_ROWS):
            sites = [*sites, spare.pop()]
        return sorted(sites)

    def _held(self, sites: Sequence[str]) -> int:
        return sum(self.members[site].size for site in sites)

    def _terms(self, state: State, sites: Sequence[str]) -> dict[str, Any]:
        """Every site takes the same share of its rows, so each row is as likely as any to be in the step."""
        share = min(1.0, self.train.batch_size / min(self._held(sites), self.plan.facts.rows))
        terms: dict[str, Any] = {"share": share, "position": state.values.get("position", 0.0), "slices": 1}
        if self.plan.sync_batchnorm and self.train.micro_batch:
            most = max(self._count(site, terms) for site in sites)
            terms["slices"] = math.ceil(most / self.train.micro_batch)
        return terms | {"rows": sum(self._count(site, terms) for site in sites)}

    def _count(self, site: str, terms: Mapping[str, Any]) -> int:
        return rows_in_step(self.members[site].size, terms["share"], terms["slices"])

    def _ask(
        self,
        state: State,
        exchange: Exchange,
        rosters: Mapping[str, bytes | None],
        form: Format,
        read: Callable[[str, Trained], T],
    ) -> Iterator[tuple[str, T | None]]:
        terms, common = self._terms(state, list(rosters)), self.broadcast(state)
        del common["params"]
        common |= terms | {"units": list(form.units), "bits": form.bits}
        requests = {
            s: Step(**common, **self._downlink.fields(state, s), roster=r) for s, r in rosters.items()
        }
        answers = ask_with_norms(
            exchange, requests, read, few=True, masked=self.uplink.hides, slices=terms["slices"]
        )
        for site, answer in answers:
            self._downlink.confirmed(site, requests[site].digest)
            yield site, answer

    def _plain(
        self, state: State, exchange: Exchange, sites: list[str]
    ) -> tuple[Cohort, dict[str, Any]] | None:
        while sites:
            terms, waiting = self._terms(state, sites), []
            cohort = Cohort([], torch.zeros_like(state.params), torch.zeros_like(state.buffers))
            read, form = partial(self.uplink.receive, state), Format([0], [0.0], 16)
            for site, update in self._ask(state, exchange, dict.fromkeys(sites), form, read):
                if update is None:
                    waiting.append(site)
                    continue
                cohort.sites.append(site)
                cohort.delta += update.delta
                cohort.buffers += update.buffers
            if cohort.sites and not waiting:
                served = sum(self._count(site, terms) for site in cohort.sites) / terms["rows"]
                return Cohort(cohort.sites, cohort.delta / served, cohort.buffers / served), terms
            sites = waiting
        return None

    def _masked(self, state: State, exchange: Exchange, sites: list[str]) -> tuple[Cohort, dict[str, Any]]:
        purpose, sizes = f"step/{state.round + 1}", [*map(math.prod, state.shapes), len(state.buffers)]
        least = min(LEAST_ROWS, self._held(exchange.sites()))

        def contribute(form: Format, rosters: Mapping[str, bytes]) -> Iterator[tuple[str, bytes | None]]:
            if self._held(list(rosters)) < least and len(sites) < len(exchange.sites()):
                raise SumFailed(purpose, f"the sites that are left hold under {least} rows", tuple(sites))
            return self._ask(state, exchange, rosters, form, contribution_of)

        for form in self._formats(state, sizes, len(sites)):
            words, roster = exchange.masked_step(purpose, sites, form, partial(contribute, form))
            if (vector := form.decode(words)) is not None:
                break
            log.debug("The sum of round %d outgrew its scale; asking again with more room.", state.round + 1)
        else:
            raise SumFailed(purpose, "its checksum is wrong, and the masks hide whose part is")
        pieces, earlier = torch.from_numpy(vector).split(sizes), state.values.get("peaks", [0.0] * len(sizes))
        state.values["peaks"] = [
            max(float(piece.abs().max()), PEAK_DECAY * peak) if len(piece) else 0.0
            for piece, peak in zip(pieces, earlier, strict=True)
        ]
        gradient, buffers = torch.from_numpy(vector).split([len(state.params), len(state.buffers)])
        return Cohort(list(roster), gradient, buffers), self._terms(state, roster)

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


def contribution_of(site: str, reply: Trained) -> bytes:
    if reply.contribution is None:
        raise BadMessage("it sent no part of the masked sum")
    return reply.contribution
