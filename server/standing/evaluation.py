"""Scoring a finished model on the sites' rows. The server sees a masked sum, and what sites choose to add."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from unskew.analyses.validation.run import validate
from unskew.analyses.validation.scheme import Scheme
from unskew.base.files import make_folder, write_atomically
from unskew.base.folders import FORMAT, RESULT, claimed, write_json
from unskew.base.text import listed
from unskew.errors import BadMessage, RunError
from unskew.kits.kit import Kit
from unskew.protos.parcels import MODEL
from unskew.protos.requests import Validate, Validated
from unskew.queries import ValidationScores
from unskew.secagg.coordinator import SumFailed
from unskew.secagg.encoding import MAX_CENSUS_REPLY
from unskew.server.run.accounts import Accounts
from unskew.server.run.federation import GridFederation
from unskew.server.run.run import Publish
from unskew.server.standing.active_run import ActiveRun
from unskew.server.training.validation import summed
from unskew.server.transport.grpc_grid import HubGrid
from unskew.server.transport.presence import Presence
from unskew.sums.federation import Roster
from unskew.sums.query import Context
from unskew.tasks import task_of
from unskew.tasks.measures import KEYS
from unskew.tasks.study import Study
from unskew.trained import parcel
from unskew.trained.card import CARD, STUDY, read_card

MARK = "evaluation.json"


def evaluate(
    active: ActiveRun, grid: HubGrid, kit: Kit, model: Path, out: Path, publish: Publish
) -> dict[str, Any]:
    """Returns the result, which is also in `out`. A restart asks again, and gets the same answers."""
    schema, files, accounts = read_card(model).schema, parcel.packed(model), Accounts()
    grid.limit_replies(max(MAX_CENSUS_REPLY, 16 * task_of(schema).tally_length))
    with claimed(out, MARK, {"id": secrets.token_hex(16), "model": parcel.digest(files)}, ["id"]) as mark:
        presence = Presence(grid, active.check, active.barred)
        federation = GridFederation(active.job, kit, mark["id"], presence, accounts)
        federation.context, request = Context(active.job, schema), Validate(run=mark["id"], files=files)
        federation.remind = lambda sites: federation.ask_all(sites, request)
        found, study = federation.with_retries(lambda: _ask(federation, request, active))
        head = {"format": FORMAT, "task": schema.task, "model": mark["model"], "classes": schema.classes}
        write_atomically(make_folder(out / MODEL) / CARD, (model / CARD).read_bytes())  # for the report
        write_json(out / STUDY, study.model_dump(mode="json"))
        publish(out, result := head | found | study.validation | accounts.totals())
        write_json(out / RESULT, result)
        return result


def _ask(federation: GridFederation, request: Validate, active: ActiveRun) -> tuple[dict[str, Any], Study]:
    own = dict(federation.each(dict.fromkeys(active.sites, request), _own_scores))
    if not own:
        raise RunError(f"No site could score the model. {federation.accounts.explain()}.")
    told = {site: scores for site, scores in own.items() if scores is not None}
    # The pooled scores, less those of all the others, would be the scores of the one that keeps its own.
    keepers = own.keys() - told.keys()
    roster, schema = sorted(told if len(keepers) == 1 else own), federation.context.schema
    pooled, tally = _pooled(federation, roster)
    if len(keepers) == 1 and told:
        why = f"{listed(keepers)} alone keeps its scores, and is left out, or subtraction would show them"
        if len(roster) < 3 and tally is None:
            pooled["scored_on"] = (
                f"nothing: {why}. That leaves too few sites for a private sum. For pooled scores, have it"
                " share its own too (--share-scores), or have another site keep its own"
            )
        else:
            pooled["scored_on"] = f"{pooled['scored_on'].rstrip('.')}; {why}"
    study = Study.of_tally(schema, pooled | task_of(schema).cutoff(), tally)
    if active.job.validation and tally is not None:
        study = study.model_copy(update={"validation": _validation(federation, roster)})
    return task_of(schema).unscored() | pooled | {"sites": sorted(own), "by_site": told}, study


def _validation(federation: GridFederation, roster: list[str]) -> dict[str, Any]:
    try:
        found = validate(partial(summed, federation, roster), Scheme.of_model(federation.context), "all")
    except SumFailed as error:
        return {"not_validated": str(error)}
    return found.model_dump(mode="json")


def _own_scores(site: str, reply: Validated) -> Mapping[str, float] | None:
    if reply.scores is not None and not reply.scores.keys() <= {*KEYS, "rows"}:
        raise BadMessage("its scores have unknown names")
    return reply.scores


def _pooled(federation: GridFederation, roster: Sequence[str]) -> tuple[dict[str, Any], NDArray[Any] | None]:
    """The scores, and the tally if there is one."""
    if len(roster) < 2:
        return {
            "scored_on": "nothing: too few sites for a private sum, so each has only its own scores"
        }, None
    try:
        scores, tally = federation.sum(ValidationScores(), Roster.whole(roster))
    except SumFailed as error:
        return {"scored_on": f"nothing, so each site has only its own scores. {error}"}, None
    return scores | {"scored_on": f"all the rows of {listed(roster)}"}, tally
