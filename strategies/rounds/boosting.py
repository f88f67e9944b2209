"""Rounds of boosting: each of the booster's queries becomes one masked sum."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch

from unskew.base.text import listed
from unskew.data.schema import Schema
from unskew.errors import BadMessage, InputError
from unskew.protos.requests import Grow, Survey, Trained, TreeSum
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.fixed_point import whole_numbers
from unskew.strategies.parts.loops import Boosting
from unskew.strategies.parts.objectives import Balanced, site_loss
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.base import Rounds
from unskew.strategies.rounds.downlink import digest_of
from unskew.strategies.rounds.exchange import Exchange
from unskew.strategies.rounds.summed import contribution_of
from unskew.strategies.rounds.uplink import checked
from unskew.strategies.state import Outcome, State
from unskew.tasks import task_of
from unskew.tasks.loss import Loss
from unskew.trees.bins import MOST_BINS
from unskew.trees.boosting import Booster, Course
from unskew.trees.columns import columns_of
from unskew.trees.forest import Forest
from unskew.trees.queries import Counts, Level, Query
from unskew.trees.sums import Ints

log = logging.getLogger(__name__)

T = TypeVar("T")

MOST_CELLS = 2**24  # of one level's histograms, at eight bytes each


def trees_a_round(schema: Schema) -> int:
    """Of two classes, only the difference between the outputs matters."""
    return 1 if len(schema.classes) == 2 else task_of(schema).width


def most_cells(schema: Schema, depth: int) -> int:
    return int(trees_a_round(schema) * len(columns_of(schema)) * MOST_BINS * max(1, 2 ** (depth - 2)))


def trivial_outputs(plan: Plan, schema: Schema) -> torch.Tensor:
    """The best outputs for a model that ignores its inputs, under the method's lift for rare classes."""
    task, prior = task_of(schema), torch.tensor(plan.facts.prior)
    lifts = [part for part in plan.method.objective if isinstance(part, Balanced)]
    shift = site_loss(lifts, prior, prior, Loss()).shift
    return task.start() if shift is None else task.start() - shift


def booster_for(plan: Plan, schema: Schema, rows: int) -> Booster:
    loop = plan.method.loop
    assert isinstance(loop, Boosting)
    if most_cells(schema, loop.depth) > MOST_CELLS:
        sizes = f"{len(columns_of(schema)):,} columns and {trees_a_round(schema):,} outputs"
        problem = f"{sizes} are too many for trees of depth {loop.depth}"
        raise InputError(f"{problem}; lower method.loop.depth, or choose another model.name.", public=problem)
    settings = loop.depth, plan.train.lr, loop.l2, loop.patience
    return Booster(columns_of(schema), rows, trivial_outputs(plan, schema), trees_a_round(schema), *settings)


class BoostingRounds(Rounds):
    """`state.params` is the forest's vector, and `state.values["course"]` the rest."""

    unused = (*Rounds.unused, "batch_size", "compression", "weight_decay", "optimizer")

    @cached_property
    def _booster(self) -> Booster:
        assert self.schema is not None
        return booster_for(self.plan, self.schema, self.plan.facts.rows)

    @cached_property
    def _held(self) -> dict[str, int]:
        """How much of the forest's vector each site has. After a restart, each is sent the whole once."""
        return {}

    def most_reply_bytes(self) -> int:
        assert self.schema is not None
        return 8 * most_cells(self.schema, self._booster.depth) + super().most_reply_bytes()

    def run(self, state: State, exchange: Exchange, progress: float) -> Outcome:
        sums = _Sums(exchange, self.plan.secure, self._held, self.broadcast(state))
        try:
            if "course" not in state.values:  # kept at once, so that a failed round does not count again
                _keep(state, *self._booster.begin(sums.total))
                self._warn_of_bare_outputs(state.values["course"]["open"])
            forest, course = Forest.read(state.params), Course(**state.values["course"])
            forest, course = self._booster.round(
                forest, course, sums.total, state.round + 1 == self.plan.rounds
            )
        except BadMessage as error:
            raise SumFailed(
                f"trees/{state.round + 1}", f"{error}, and the sum hides whose are wrong"
            ) from None
        _keep(state, forest, course)
        sizes = {site: self.members[site].size for site in sums.roster}
        return Outcome(sizes, {"trees": len(forest) * forest.grown})

    def _warn_of_bare_outputs(self, opened: Sequence[int]) -> None:
        assert self.schema is not None
        names = self.schema.classes if len(self.schema.classes) > 2 else ()
        if bare := [output for output in range(self._booster.grown) if output not in opened]:
            which = (
                listed(names[at] for at in bare) if names else f"{len(bare)} of {self._booster.grown} outputs"
            )
            log.warning("No trees grow for %s: the rows are so few that histograms would show them.", which)


def _keep(state: State, forest: Forest, course: Course) -> None:
    state.params, state.values["course"], state.values["finished"] = (
        forest.vector,
        asdict(course),
        course.finished,
    )


class _Sums:
    """The sums of one round. They have one roster, since a node's histogram is taken from its parent's."""

    def __init__(
        self, exchange: Exchange, masked: bool, held: dict[str, int], common: dict[str, Any]
    ) -> None:
        self._exchange, self._masked, self._held = exchange, masked, held
        self._common = {key: common[key] for key in ("round", "progress", "buffers")}
        self._steps = {Survey: itertools.count(), Grow: itertools.count()}
        self._digest: tuple[Forest, bytes] | None = None
        self.roster: Sequence[str] = ()

    def total(self, query: Query) -> Ints:
        request, sites = self._request(query), self.roster or self._exchange.sites()
        if not self._masked:
            read = partial(_part, query.size)
            parts = dict(self._ask(request, dict.fromkeys(sites), read))
            self._check_roster(request, list(parts))
            self.roster = list(parts)
            return np.asarray(sum(parts.values()))

        def contribute(rosters: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
            self._check_roster(request, list(rosters))
            return self._ask(request, rosters, contribution_of)

        words, self.roster = self._exchange.masked_step(
            request.purpose, sites, whole_numbers(query.size), contribute
        )
        return words.wide[: query.size].view(np.int64)

    def _check_roster(self, request: TreeSum, sites: Sequence[str]) -> None:
        if not sites or (self.roster and set(sites) != set(self.roster)):
            raise SumFailed(request.purpose, "a site left in the middle of a tree", tuple(self.roster))

    def _request(self, query: Query) -> TreeSum:
        if not isinstance(query, Level):
            cells, length = (
                (torch.from_numpy(query.cells), query.length) if isinstance(query, Counts) else (None, 1)
            )
            return Survey(**self._common, step=next(self._steps[Survey]), cells=cells, length=length)
        if self._digest is None or self._digest[0] is not query.forest:
            self._digest = query.forest, digest_of(query.forest.vector)
        return Grow(
            **self._common,
            step=next(self._steps[Grow]),
            digest=self._digest[1],
            known=0,
            tail=query.forest.vector,
            reaches=list(map(list, query.draw.reaches)),
            validating=query.draw.validating,
            splits=torch.from_numpy(query.splits),
            nodes=query.nodes.tolist(),
        )

    def _ask(
        self, request: TreeSum, rosters: Mapping[str, bytes | None], read: Callable[[str, Trained], T]
    ) -> Iterator[tuple[str, T]]:
        requests = {}
        for site, roster in rosters.items():
            own: dict[str, Any] = {"roster": roster}
            if isinstance(request, Grow) and (known := self._held.pop(site, 0)):
                own |= {"known": known, "tail": request.tail[known:]}
            requests[site] = request.model_copy(update=own)
        for site, answer in self._exchange.ask(requests, read, few=True):
            if isinstance(request, Grow):
                self._held[site] = len(request.tail)
            yield site, answer


def _part(size: int, site: str, reply: Trained) -> Ints:
    return np.asarray(checked(reply.sums, "sums", [size], torch.int64).numpy())
