"""A site's answers to the requests from which trees grow. Losing what it keeps costs one more download."""

from __future__ import annotations

import hashlib
from collections.abc import MutableMapping
from functools import partial

import numpy as np
import torch
from torch import nn

from unskew.client.training.briefing import Briefing
from unskew.client.training.worker import Worker
from unskew.client.visits import most_visits
from unskew.data.holdout import by_content, content_keys
from unskew.data.raw import RawData
from unskew.errors import BadMessage, Unbriefed
from unskew.secagg.secret import Secret
from unskew.strategies.parts.loops import Boosting
from unskew.strategies.rounds.boosting import BinCounts, Histograms, TreeSum, booster_for
from unskew.strategies.rounds.downlink import digest_of
from unskew.sums.share import Share
from unskew.trees.columns import columns_of
from unskew.trees.forest import SPLIT, Forest
from unskew.trees.queries import Counts, Leaves, Level, NoiseNeed, Question, Variety
from unskew.trees.search import GRID
from unskew.trees.sums import Draw, SiteSums


class Grower:
    def __init__(
        self,
        briefing: Briefing,
        raw: RawData,
        worker: Worker,
        store: MutableMapping[str, bytes],
        secret: Secret | None,
    ) -> None:
        """`raw` are the worker's rows, as they were read. Under the guard, a `secret` draws the samples."""
        job, samples = briefing.job, worker.samples
        if not isinstance(briefing.plan.method.loop, Boosting):
            raise BadMessage("the server asked for trees, which are no part of the job")
        self._briefing, self._store, self._rows = briefing, store, len(samples)
        validates = by_content(content_keys(raw), job.data.validation, job.seed)
        columns, loss = columns_of(briefing.schema), worker.loss_for(None)
        keys, self.people = raw.fingerprints(), raw.people()
        # Nothing that is drawn for these rows cancels against what is drawn for any others.
        self.secret = secret and secret.branch(f"trees {hashlib.sha256(keys.tobytes()).hexdigest()}")
        seed, people = (self.secret.seed("samples"), self.people) if self.secret else (job.seed, None)
        self._new_sums = partial(
            SiteSums, samples.take, samples.y, keys, validates, columns, loss, seed, people
        )
        self._sums = self._new_sums(most_visits(self.people, briefing.plan.facts.sites) if secret else None)
        self._held: tuple[Forest, bytes] | None = None
        self._asked: tuple[TreeSum, Question] | None = None

    def share(self, request: TreeSum) -> Share:
        self._asked = request, self._question(request)
        return Share(self._asked[1].answer(self._sums))

    def need(self, request: TreeSum) -> NoiseNeed:
        """Of the share that it has just given."""
        assert self._asked and self._asked[0] is request
        return self._asked[1].need(self._sums)

    def _question(self, request: TreeSum) -> Question:
        if isinstance(request, Histograms):
            return self.level(request)
        assert isinstance(request, BinCounts)
        if (cells := request.cells) is None:
            return Variety()
        _expect(cells.dtype == torch.int64 and cells.shape[1:] == (2,))
        _expect(bool(((cells >= 0) & (cells < GRID)).all()))
        inputs = sum(column.width for column in columns_of(self._briefing.schema))
        return Counts(cells.numpy(), request.length, inputs)

    def level(self, request: Histograms) -> Level:
        forest, splits, nodes = self._forest(request), request.splits, request.nodes
        shapes = [(forest.grown, 2**level - 1, SPLIT) for level in range(forest.depth + 1)]
        _expect(
            splits.dtype == torch.float32 and splits.shape in shapes and len(request.reaches) == forest.grown
        )
        _expect(
            len(set(nodes)) == len(nodes) and max(nodes, default=0) < forest.grown * (splits.shape[1] + 1)
        )
        draw = Draw(tuple(map(tuple, request.reaches)), request.validating)
        kind = Leaves if splits.shape == shapes[-1] else Level
        return kind(forest, draw, splits.numpy(), np.array(nodes, np.int64))

    def _forest(self, request: Histograms) -> Forest:
        if self._held and self._held[1] == request.digest:
            return self._held[0]
        _expect(request.tail.dtype == torch.float32 and request.tail.ndim == 1)
        stored = (
            self._store.get("model", b"")[: 4 * request.known] + request.tail.numpy().astype("<f4").tobytes()
        )
        vector = torch.from_numpy(np.frombuffer(stored, "<f4", len(stored) // 4).astype(np.float32))
        if digest_of(vector) != request.digest:
            raise Unbriefed
        if self._held and len(self._held[0].vector) == request.known:
            forest = self._held[0].with_values(request.tail)
        else:
            forest = Forest.read(vector)
        loop = self._briefing.plan.method.loop
        _expect(
            isinstance(loop, Boosting)
            and (forest.depth, len(forest.start)) == (loop.depth, self._briefing.task.width)
        )
        self._store["model"], self._held = stored, (forest, request.digest)
        return forest

    def alone(self) -> nn.Module:
        """The trees of this site's rows alone."""
        plan = self._briefing.plan
        booster = booster_for(plan, self._briefing.schema, self._rows)
        sums = self._new_sums()
        forest, course = booster.begin(total := lambda query: query.answer(sums))
        while not course.finished:
            forest, course = booster.round(forest, course, total, len(forest) + 1 == plan.rounds)
        return self._briefing.model.write(forest.vector)


def _expect(fits: bool) -> None:
    if not fits:
        raise BadMessage("the server asked for a sum that is no part of growing these trees")
