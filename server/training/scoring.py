"""Scoring the global model: on the server's test set, or by a private sum over the sites' held-back rows."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from unskew.data.samples import Samples
from unskew.job.prospect import Prospect
from unskew.protos.requests import Ping
from unskew.queries import Hits, NoisyScores, Scores
from unskew.queries.scoring import TOO_FEW, expects_too_few
from unskew.secagg.roster import SumFailed
from unskew.server.run.federation import GridFederation
from unskew.sums.federation import Roster
from unskew.sums.query import TrainingContext

log = logging.getLogger(__name__)


class Scorer:
    def __init__(
        self,
        federation: GridFederation,
        context: TrainingContext,
        test: Samples | None,
        roster: Sequence[str],
    ) -> None:
        """`roster` is the sites that hold rows back; it stays the same for the whole run."""
        self._federation, self._context, self._roster = federation, context, list(roster)
        self.test = None if test is None else test.to(context.model.device)
        if test is None and roster and not context.trial and expects_too_few(context):
            log.warning("Expect no scores: %s.", TOO_FEW)

    def __call__(
        self, params: Tensor, buffers: Tensor, mark: str, present: Collection[str], *, interim: bool = False
    ) -> dict[str, Any]:
        """`interim` scores are done without if a site fails, and others are then had from the rest."""
        task = self._context.task
        if self.test is not None:
            module = self._context.model.write(params, buffers)
            return task.score(module, self.test) | {"scored_on": "the test set"}
        if not (sites := [site for site in self._roster if site in present]):
            return task.unscored() | {
                "scored_on": "nothing: there is no test set, and no site holds rows back"
            }
        try:
            found = self._at_sites({"params": params, "buffers": buffers, "mark": mark}, sites, interim)
        except SumFailed as error:
            log.warning("No scores. %s", error)
            return task.unscored() | {"scored_on": f"nothing: {error}"}
        return task.unscored() | {"scored_on": f"nothing: {TOO_FEW}"} if found.get("rows") == 0 else found

    def _at_sites(self, model: dict[str, Any], sites: list[str], interim: bool) -> dict[str, Any]:
        federation, accounts = self._federation, self._federation.accounts
        if NoisyScores.is_asked(Prospect(self._context.job)):  # there is budget for one attempt only
            return federation.sum(NoisyScores(**model), Roster(federation.ask_all(sites, Ping())))
        if sites == self._roster and interim and federation.expects_all:
            return federation.sum(Scores(**model), replace(Roster.whole(sites), dispensable=True))
        if sites == self._roster:
            try:
                return federation.sum(Scores(**model), Roster.whole(sites))
            except SumFailed as error:
                log.warning("%s", error)
                sites = [site for site in sites if site not in accounts.late_now.union(accounts.rejected_now)]
        return federation.sum(Hits(**model), Roster(sites))
