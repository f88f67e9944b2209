"""Scoring a finished model on the sites' rows. The server sees a masked sum, and what sites choose to add."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unskew.base.folders import FORMAT, RESULT, claimed, write_json
from unskew.base.text import listed
from unskew.errors import BadMessage, RunError
from unskew.kits.kit import Kit
from unskew.protos.requests import Validate, Validated
from unskew.queries import ValidationScores
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.encoding import MAX_CENSUS_REPLY
from unskew.server.run.accounts import Accounts
from unskew.server.run.federation import GridFederation
from unskew.server.standing.active_run import ActiveRun
from unskew.server.transport.grpc_grid import HubGrid
from unskew.server.transport.presence import Presence
from unskew.sums.federation import Roster
from unskew.sums.query import Context
from unskew.tasks import task_of
from unskew.tasks.measures import KEYS
from unskew.tasks.task import Task
from unskew.trained import parcel
from unskew.trained.card import read_card

MARK = "evaluation.json"


def evaluate(active: ActiveRun, grid: HubGrid, kit: Kit, model: Path, out: Path) -> dict[str, Any]:
    """Returns the result, which is also in `out`. A restart asks again, and gets the same answers."""
    schema, files, accounts = read_card(model).schema, parcel.packed(model), Accounts()
    task = task_of(schema)
    grid.limit_replies(max(MAX_CENSUS_REPLY, 16 * task.tally_length))
    with claimed(out, MARK, {"id": secrets.token_hex(16), "model": parcel.digest(files)}, ["id"]) as mark:
        presence = Presence(grid, active.check, active.barred)
        federation = GridFederation(active.job, kit, mark["id"], presence, accounts)
        federation.context, request = Context(active.job, schema), Validate(run=mark["id"], files=files)
        federation.remind = lambda sites: federation.ask_all(sites, request)
        found = federation.with_retries(lambda: _ask(federation, task, request, active))
        head = {"format": FORMAT, "task": schema.task, "model": mark["model"], "classes": schema.classes}
        write_json(out / RESULT, result := head | found | accounts.totals())
        return result


def _ask(federation: GridFederation, task: Task, request: Validate, active: ActiveRun) -> dict[str, Any]:
    own = dict(federation.each(dict.fromkeys(active.sites, request), _own_scores))
    if not own:
        raise RunError(f"No site could score the model. {federation.accounts.explain()}.")
    told = {site: scores for site, scores in own.items() if scores is not None}
    # The pooled scores, less those of all the others, would be the scores of the one that keeps its own.
    keepers = own.keys() - told.keys()
    roster = sorted(told if len(keepers) == 1 else own)
    pooled = _pooled(federation, roster)
    if len(keepers) == 1 and told:
        why = f"{listed(keepers)} alone keeps its scores, and is left out, or subtraction would show them"
        if len(roster) < 3 and not pooled.keys() - {"scored_on"}:
            pooled["scored_on"] = (
                f"nothing: {why}. That leaves too few sites for a private sum. For pooled scores, have it"
                " share its own too (--share-scores), or have another site keep its own"
            )
        else:
            pooled["scored_on"] = f"{pooled['scored_on'].rstrip('.')}; {why}"
    return task.unscored() | pooled | {"sites": sorted(own), "by_site": told}


def _own_scores(site: str, reply: Validated) -> Mapping[str, float] | None:
    if reply.scores is not None and not reply.scores.keys() <= {*KEYS, "rows"}:
        raise BadMessage("its scores have unknown names")
    return reply.scores


def _pooled(federation: GridFederation, roster: Sequence[str]) -> dict[str, Any]:
    if len(roster) < 2:
        return {"scored_on": "nothing: too few sites for a private sum, so each has only its own scores"}
    try:
        scores = federation.sum(ValidationScores(), Roster.whole(roster))
    except SumFailed as error:
        return {"scored_on": f"nothing, so each site has only its own scores. {error}"}
    return scores | {"scored_on": f"all the rows of {listed(roster)}"}
