"""Scoring the global model: on the server's test set, or by a private sum over the sites' held-back rows."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from unskew.data.samples import Samples
from unskew.models.flat import FlatModel
from unskew.privacy.coordinator import SumFailed
from unskew.protos.payload import Payload
from unskew.server.run.exchange import GridExchange
from unskew.strategies.rounds.exchange import Kind
from unskew.tasks.scores import scores, tally, tally_length, wilson

log = logging.getLogger(__name__)

UNSCORED: dict[str, Any] = {"accuracy": None, "balanced_accuracy": None, "recall": {}}


class Scorer:
    def __init__(
        self,
        exchange: GridExchange,
        model: FlatModel,
        classes: Sequence[str],
        test: Samples | None,
        roster: Sequence[str],
    ) -> None:
        """`roster` is the sites that hold rows back; it stays the same for the whole run."""
        self._exchange, self._model, self._classes, self._roster = exchange, model, classes, list(roster)
        self._test = None if test is None else test.to(model.device)

    def __call__(
        self, params: Tensor, buffers: Tensor, mark: str, present: Collection[str]
    ) -> dict[str, Any]:
        if self._test is not None:
            vector = tally(self._model.write(params, buffers), self._test, len(self._classes))
            return scores(vector, self._classes) | {"scored_on": "the test set"}
        if not (sites := [site for site in self._roster if site in present]):
            return UNSCORED | {"scored_on": "nothing: there is no test set, and no site holds rows back"}
        try:
            return self._at_sites({"params": params, "buffers": buffers}, mark, sites)
        except SumFailed as error:
            log.warning("No scores. %s", error)
            return UNSCORED | {"scored_on": f"nothing: {error}"}

    def _at_sites(self, model: dict[str, Tensor], mark: str, sites: list[str]) -> dict[str, Any]:
        if sites == self._roster:
            sites = self._exchange.prepare(Kind.TALLY, sites, Payload({"mark": mark, "short": False}, model))
        if sites == self._roster:
            try:
                return self._by_class(f"scores/{mark}")
            except SumFailed as error:
                log.warning("%s", error)
                accounts = self._exchange.accounts
                sites = [site for site in sites if site not in accounts.late_now.union(accounts.rejected_now)]
        # Two confusion matrices over different rosters would give away the missing site's class counts.
        sites = self._exchange.prepare(Kind.TALLY, sites, Payload({"mark": mark, "short": True}, model))
        (hits, rows), sites_in = self._exchange.private_sum(f"hits/{mark}", sites, 2)
        if not 0 <= hits <= rows > 0:
            raise SumFailed(f"hits/{mark}", "the total is impossible, and the masks hide whose part is wrong")
        found = {
            "accuracy": float(hits / rows),
            "accuracy_interval": wilson(float(hits), float(rows)),
            "rows": int(rows),
        }
        where = (
            f"the held-back rows of {len(sites_in)} of {len(self._roster)} sites, so with no scores by class"
        )
        return UNSCORED | found | {"scored_on": where}

    def _by_class(self, purpose: str) -> dict[str, Any]:
        with self._exchange.whole(purpose, self._roster):
            vector, _ = self._exchange.private_sum(purpose, self._roster, tally_length(len(self._classes)))
        if vector.min() < 0:
            raise SumFailed(purpose, "a count is negative, and the masks hide whose")
        return scores(vector, self._classes) | {"scored_on": "the sites' held-back rows"}
