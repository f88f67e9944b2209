"""Scoring the global model: on the server's test set, or by a private sum over the sites' held-back rows."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from unskew.data.samples import Samples
from unskew.dp.budget import Guarantee
from unskew.dp.noise import opened
from unskew.models.flat import FlatModel
from unskew.protos.requests import Tally
from unskew.secagg.coordinator import SumFailed
from unskew.server.run.exchange import GridExchange
from unskew.tasks.task import Task

log = logging.getLogger(__name__)


class Scorer:
    def __init__(
        self,
        exchange: GridExchange,
        model: FlatModel,
        task: Task,
        test: Samples | None,
        roster: Sequence[str],
        guarantee: Guarantee | None = None,
    ) -> None:
        """`roster` is the sites that hold rows back; it stays the same for the whole run."""
        self._exchange, self._model, self._task, self._roster = exchange, model, task, list(roster)
        self._guarantee = guarantee
        self.test = None if test is None else test.to(model.device)

    def __call__(
        self, params: Tensor, buffers: Tensor, mark: str, present: Collection[str]
    ) -> dict[str, Any]:
        if self.test is not None:
            return self._task.score(self._model.write(params, buffers), self.test) | {
                "scored_on": "the test set"
            }
        if not (sites := [site for site in self._roster if site in present]):
            return self._task.unscored() | {
                "scored_on": "nothing: there is no test set, and no site holds rows back"
            }
        try:
            return self._at_sites({"params": params, "buffers": buffers}, mark, sites)
        except SumFailed as error:
            log.warning("No scores. %s", error)
            return self._task.unscored() | {"scored_on": f"nothing: {error}"}

    def _at_sites(self, model: dict[str, Any], mark: str, sites: list[str]) -> dict[str, Any]:
        if self._guarantee:
            return self._with_noise(self._guarantee, Tally(mark=mark, short=False, **model), sites)
        if sites == self._roster:
            sites = list(self._exchange.ask_all(sites, Tally(mark=mark, short=False, **model)))
        if sites == self._roster:
            try:
                return self._by_class(f"scores/{mark}")
            except SumFailed as error:
                log.warning("%s", error)
                accounts = self._exchange.accounts
                sites = [site for site in sites if site not in accounts.late_now.union(accounts.rejected_now)]
        # Two confusion matrices over different rosters would give away the missing site's class counts.
        sites = list(self._exchange.ask_all(sites, Tally(mark=mark, short=True, **model)))
        total, sites_in = self._exchange.private_sum(f"hits/{mark}", sites, 2)
        if (found := self._task.short_scores(total)) is None:
            raise SumFailed(f"hits/{mark}", "the total is impossible, and the masks hide whose part is wrong")
        lacking = "by class" if self._task.name == "classification" else "in detail"
        where = (
            f"the held-back rows of {len(sites_in)} of {len(self._roster)} sites, so with no scores {lacking}"
        )
        return self._task.unscored() | found | {"scored_on": where}

    def _with_noise(self, guarantee: Guarantee, request: Tally, sites: list[str]) -> dict[str, Any]:
        sites, tally = list(self._exchange.ask_all(sites, request)), self._task.bounded_tally()
        total, roster = self._exchange.private_sum(f"scores/{request.mark}", sites, tally.length)
        found = tally.scores(*opened(total, "scores", guarantee, len(roster)))
        where = (
            "the sites' held-back rows, with noise"
            if found
            else "nothing: too few held-back rows for the noise"
        )
        return self._task.unscored() | found | {"scored_on": where}

    def _by_class(self, purpose: str) -> dict[str, Any]:
        task, length = self._task, self._task.routine_length
        with self._exchange.whole(purpose, self._roster):
            vector, _ = self._exchange.private_sum(purpose, self._roster, length + task.own.tally_length)
        if vector.min() < 0:
            raise SumFailed(purpose, "a count is negative, and the masks hide whose")
        return (
            task.scores(vector[:length])
            | task.own.scores(vector[length:])
            | {"scored_on": "the sites' held-back rows"}
        )
