"""[validation] of a trained model. For a new site it is trained again without each, as a run of its own."""

from __future__ import annotations

import copy
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from unskew.analyses.results import Validation
from unskew.analyses.study import Floats, Seat
from unskew.analyses.validation.measures import Measure
from unskew.analyses.validation.predictions import Predictions, of_model
from unskew.analyses.validation.run import validate
from unskew.analyses.validation.scheme import MOST_FOLDS, Scheme
from unskew.base.text import listed, natural_key
from unskew.data.schema import Calibration
from unskew.errors import InputError, RunError
from unskew.queries import ModelMeasure, Predict
from unskew.secagg.secret import Secret
from unskew.server.run.run import Run
from unskew.server.training.setup import Pick
from unskew.server.training.study import Ending
from unskew.sums.federation import Federation, Roster
from unskew.sums.query import Context
from unskew.tasks import task_of

if TYPE_CHECKING:
    from unskew.server.training.loop import Training

log = logging.getLogger(__name__)


def check_validation(run: Run) -> None:
    """Before any training."""
    job, test = run.job, run.env.test
    if job.validation is None:
        return
    scheme = Scheme.of_model(Context(job, run.census.schema))
    if scheme.new_site and (len(run.census.sites) < 3 or run.env.net):
        problem = "validation.new_site needs three sites or more, and a model that the job itself builds"
        raise InputError(f"{problem}; remove it.", public=problem)
    if not (scheme.new_site or job.holds_back or test):
        problem = "[validation] needs rows that the model has not learnt"
        raise InputError(f"{problem}; set data.holdout, data.test or validation.new_site.", public=problem)
    if test and not scheme.new_site:
        for subgroup in scheme.subgroups:
            subgroup.of(test)


def validated(training: Training, calibration: Calibration | None) -> dict[str, Any]:
    """The keys that it adds to the result. The trained model is worth more than they are."""
    federation, sites = training.federation, training.run.census.sites
    scheme = Scheme.of_model(Context(training.job, training.schema))
    try:
        if scheme.new_site:
            _predict_left_out(training)
        elif training.env.test:
            return _on_test_set(training, replace(scheme, guarded=False), calibration).model_dump(mode="json")
        else:
            _predict(training, calibration)
        training.members.wait_for_quorum()
        found = validate(
            partial(summed, federation, sites), scheme, "left-out" if scheme.new_site else "held-back"
        )
    except RunError as error:
        log.warning("The model goes without its validation. %s", error)
        if scheme.new_site:  # the sites may still be briefed for a training without one of them
            with suppress(RunError):
                training.members.admit(sites)
        return {"not_validated": str(error)}
    return found.model_dump(mode="json")


def summed(federation: Federation, sites: list[str], measure: Measure) -> Floats:
    return federation.sum(ModelMeasure.of(measure), Roster.whole(sites))


def _on_test_set(training: Training, scheme: Scheme, calibration: Calibration | None) -> Validation:
    raw, samples, state = training.env.test, training.score.test, training.state
    assert raw is not None and samples is not None
    task = task_of(training.schema.calibrated(calibration))
    module = training.model.write(state.params, state.buffers)
    known = Secret(bytes(32))  # the server hides nothing from itself
    seat = Seat("server", "", ("server",), known, known, None)
    rows = Predictions.loaded(scheme, seat, of_model(scheme, task, module, [(raw, samples)]))
    return validate(lambda measure: measure.values(rows), scheme, "test")


def _predict(training: Training, calibration: Calibration | None) -> None:
    state, text = training.state, calibration.model_dump_json() if calibration else None
    training.members.wait_for_quorum()
    query = Predict(params=state.params, buffers=state.buffers, calibration=text)
    training.federation.sum(query, Roster.whole(training.run.census.sites))


def _predict_left_out(training: Training) -> None:
    """The sites end up briefed for the run's own model again."""
    sites, federation = sorted(training.run.census.sites, key=natural_key), training.federation
    context, least = federation.context, federation.least
    try:
        for number in range(folds := min(len(sites), MOST_FOLDS)):
            log.info("Training again without %s (%d of %d).", listed(sites[number::folds]), number + 1, folds)
            _train_without(training, tuple(sites[number::folds]), number)
    finally:
        federation.context, federation.remind, federation.least = context, training.members.admit, least
    federation.with_retries(training.members.found)


def _train_without(training: Training, absent: tuple[str, ...], number: int) -> None:
    lost = sum(own.size for site, own in training.members.profiles.items() if site in absent)
    pick = Pick(training.job.model.name, without=absent, rows=max(training.run.census.rows - lost, 1))
    with training.folder.of_trial(f"without-{number}") as folder:
        fold = copy.copy(training)  # with the same sites and accounts
        fold.folder, spent = folder, training.totals()
        fold.begin(pick)
        if spent["exchanges"] > fold.accounts.exchanges:  # its checkpoint is older than the run's
            fold.accounts.restore(spent)
        fold.train(lambda line: training.env.watch_trial(line | {"trial": f"without {listed(absent)}"}))
        fold.save()
        fold.settle_weights()
        fold.members.wait_for_quorum()
        ending = Ending(fold.federation, training.run.census.sites, fold.state, None, None)
        _predict(fold, fold.federation.with_retries(partial(ending.calibration, fold.schema)))
        fold.federation.end()
        fold.totals()
        training.clock = fold.clock
