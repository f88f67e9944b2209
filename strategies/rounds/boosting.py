"""Rounds of boosting: each of the booster's queries becomes one masked sum."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from unskew.base.text import listed
from unskew.data.schema import Schema
from unskew.errors import BadMessage, InputError
from unskew.protos.requests import Count
from unskew.secagg.roster import SumFailed
from unskew.strategies.parts.loops import Boosting
from unskew.strategies.parts.objectives import Balanced, site_loss
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.base import Rounds
from unskew.strategies.rounds.downlink import digest_of
from unskew.strategies.rounds.masked import MEAN_OF_UPDATES
from unskew.strategies.state import Outcome, State
from unskew.sums.federation import Federation, Roster
from unskew.sums.layouts import Whole
from unskew.sums.query import Context, RoundQuery
from unskew.sums.share import Share
from unskew.tasks import task_of
from unskew.tasks.loss import Loss
from unskew.trees.bins import MOST_BINS
from unskew.trees.boosting import Booster, Course
from unskew.trees.columns import columns_of
from unskew.trees.forest import Forest
from unskew.trees.queries import Counts, Level, Question
from unskew.trees.sums import Ints

if TYPE_CHECKING:
    from unskew.client.site_data import SiteData
    from unskew.job.prospect import Prospect

log = logging.getLogger(__name__)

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
    settings = loop.depth, plan.train.lr, loop.l2, loop.patience, schema.task == "regression"
    return Booster(columns_of(schema), rows, trivial_outputs(plan, schema), trees_a_round(schema), *settings)


class TreeSum(RoundQuery):
    """One of the booster's questions, as it travels."""

    step: Annotated[int, Field(ge=0, le=100)]  # within the round
    size: Annotated[int, Field(ge=0, le=2 * MOST_CELLS)]

    @classmethod
    def is_asked(cls, run: Prospect) -> bool:
        return any(isinstance(method.loop, Boosting) for method in run.methods)

    @classmethod
    def lines(cls, run: Prospect) -> Iterable[str]:
        return [*[MEAN_OF_UPDATES] * run.may_mask, cls.reveals]

    @property
    def purpose(self) -> str:
        return f"{self.name()}-{self.step}/{self.round}"

    def layout(self, context: Context) -> Whole:
        return Whole(self.size, wraps=True)

    def share(self, site: SiteData) -> Share:
        return site.grower.share(self)


class BinCounts(TreeSum):
    """The counts in the quarters of these `cells`, which find the bins; with no cells, the rows' variety."""

    kind = "train.survey"
    reveals: ClassVar[str] = (
        "for trees: the count of each category, and of each number in the ranges that find its bins"
    )

    cells: Tensor | None = None
    length: Annotated[int, Field(ge=1, le=2**24)] = 1


class Histograms(TreeSum):
    """Of these `nodes`, which lie below these `splits`; or, below all levels, the leaves' sums.

    The trees so far have this `digest`: the first `known` values that the site has, and then `tail`.
    """

    kind, per_site = "train.grow", frozenset({"known", "tail"})
    reveals: ClassVar[str] = (
        "for trees: sums of rounded gradients by node, column and bin, sums of whole gradients by leaf, and"
        " the validation rows' loss in each round"
    )

    digest: bytes
    known: Count
    tail: Tensor
    reaches: list[Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=2, max_length=2)]]
    validating: bool
    splits: Tensor
    nodes: list[Count]

    @property
    def is_frequent(self) -> bool:
        return True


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

    def run(self, state: State, federation: Federation, progress: float) -> Outcome:
        try:
            return self._round(state, _Sums(federation, self._held, self.in_round(state)))
        except SumFailed:
            # A late upload may yet complete the abandoned sum. So the next is of another sample of the rows
            # at other outputs, as if the site had left between two rounds.
            if "course" in state.values:
                state.params = self._booster.coast(Forest.read(state.params)).vector
            raise

    def _round(self, state: State, sums: _Sums) -> Outcome:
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

    def __init__(self, federation: Federation, held: dict[str, int], common: dict[str, Any]) -> None:
        self._federation, self._held, self._common = federation, held, common
        self._steps = {BinCounts: itertools.count(), Histograms: itertools.count()}
        self._digest: tuple[Forest, bytes] | None = None
        self.roster: Sequence[str] = ()

    def total(self, question: Question) -> Ints:
        over = Roster.whole(self.roster) if self.roster else Roster(self._federation.sites())
        over = replace(over, dispensable=True)
        if not isinstance(question, Level):
            self._held.clear()  # other bins make another forest
            total = self._federation.sum(self._counts(question), over)
        else:
            vector = question.forest.vector

            def tailor(roster: Sequence[str]) -> dict[str, dict[str, Any]]:
                known = {site: self._held.pop(site, 0) for site in roster}
                return {site: {"known": n, "tail": vector[n:]} for site, n in known.items()}

            total = self._federation.sum(self._histograms(question), over, tailor)
            self._held |= dict.fromkeys(total.sites, len(vector))
        self.roster = total.sites
        return total.values

    def _counts(self, question: Question) -> BinCounts:
        query = BinCounts(**self._common, step=next(self._steps[BinCounts]), size=question.size)
        if not isinstance(question, Counts):
            return query
        return query.model_copy(update={"cells": torch.from_numpy(question.cells), "length": question.length})

    def _histograms(self, level: Level) -> Histograms:
        if self._digest is None or self._digest[0] is not level.forest:
            self._digest = level.forest, digest_of(level.forest.vector)
        return Histograms(
            **self._common,
            step=next(self._steps[Histograms]),
            size=level.size,
            digest=self._digest[1],
            known=0,
            tail=level.forest.vector,
            reaches=list(map(list, level.draw.reaches)),
            validating=level.draw.validating,
            splits=torch.from_numpy(level.splits),
            nodes=level.nodes.tolist(),
        )
