"""The model `auto`: it tries what the job allows, and goes by the validation rows.

Each trial is a run of its own, in a folder of its own, so it resumes like one.
"""

from __future__ import annotations

import copy
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from unskew.base.wording import joined
from unskew.data.schema import Schema
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.models import CHOICES, small_model, why_no_trees, why_no_trials
from unskew.models.builtin import usual
from unskew.queries import TrialLosses
from unskew.secagg.coordinator import SumFailed
from unskew.server.training.setup import Pick
from unskew.strategies.rounds.boosting import trees_a_round
from unskew.sums.federation import Roster
from unskew.tasks.verdict import Verdict, favourite
from unskew.trained.card import read_card
from unskew.trees.columns import columns_of

if TYPE_CHECKING:
    from unskew.server.training.loop import Training

log = logging.getLogger(__name__)

FEWEST_ROWS = 10  # of validation; fewer would choose by chance
# Columns times trees in a round. More than the first would make the trial of trees long and costly; so
# would more than the second, for a table that has under two rows to a histogram.
MOST_HISTOGRAMS, CHEAP_HISTOGRAMS = 2000, 500


def candidates(job: Job, schema: Schema, rows: int) -> tuple[list[str], tuple[str, ...]]:
    """The models to choose among, the simplest first; and why there are no others."""
    if job.model.weights and Path(job.model.weights).is_dir():
        if (name := read_card(Path(job.model.weights)).model.name) not in CHOICES:
            raise InputError(
                f'model.weights: {job.model.weights} holds another model; set model.name = "{name}".'
            )
        return [name], (f"The model is {name}, as in the run that model.weights names.",)
    if (name := usual(schema.input_shape)) == "cnn":
        if small_model(job, schema) == "scattering":
            return ["scattering"], ("The model is scattering, whose few weights bear noise best on images.",)
        return [name], ("The model is cnn, since the data is images.",)
    if why := why_no_trials(job):
        name = "linear" if small_model(job, schema) == "linear" else name
        return [name], (f"The model is {name}. No other is tried, since {why}.",)
    histograms = len(columns_of(schema)) * trees_a_round(schema)
    most = min(MOST_HISTOGRAMS, max(CHEAP_HISTOGRAMS, rows // 2))
    too_wide = f"a node would take {histograms:,} histograms, of {rows:,} rows" if histograms > most else None
    if why := why_no_trees(job) or too_wide:
        return ["linear", "mlp"], (f"Trees are not tried, since {why}.",)
    return ["linear", "mlp", "trees"], ()


def choose_model(training: Training) -> Pick:
    if training.folder.has_checkpoint and (plan := training.folder.mark.get("plan")):
        return Pick(training.folder.mark["model"], reasons=tuple(plan.get("reasons", ())))
    names, notes = candidates(training.run.job, training.run.census.schema, training.run.census.rows)
    if len(names) == 1:
        return Pick(names[0], reasons=notes)
    verdicts: dict[str, Verdict] = {}
    judges: list[str] = []
    for name in names:
        verdict, judges = _tried(training, name, judges)
        if verdict is None:
            notes += (f"The trial of {name} does not count, since a site that had to judge it did not.",)
        elif verdict.is_repetitive:
            why = (
                f"The model is {names[-1]}: the rows are copies of too few cases to keep any for validation."
            )
            return Pick(names[-1], reasons=(why, *notes))
        elif verdict.rows < FEWEST_ROWS:
            why = f"The model is {names[0]}: too few validation rows could judge a trial."
            return Pick(names[0], reasons=(why, *notes))
        else:
            verdicts[name] = verdict
    if not verdicts:
        return Pick(names[0], reasons=(f"The model is {names[0]}, the simplest: no trial counts.", *notes))
    name = favourite(verdicts)
    training.folder.note(trials={name: round(verdict.loss, 6) for name, verdict in verdicts.items()})
    if name == "trees" and not training.folder.has_checkpoint:  # trees keep the same rows back anyway
        with training.folder.of_trial(name) as trial:
            training.folder.take_over(trial)
    return Pick(name, reasons=(_reason(name, verdicts), *notes))


def _reason(name: str, verdicts: dict[str, Verdict]) -> str:
    losses = joined([f"{verdict.loss:.4g} for {own}" for own, verdict in verdicts.items()])
    is_least = verdicts[name].loss == min(verdict.loss for verdict in verdicts.values())
    tie = "" if is_least else " It is the simplest, and the gap may be chance."
    return f"The model is {name}: on {verdicts[name].rows:,} validation rows the loss is {losses}.{tie}"


def _tried(training: Training, name: str, judges: list[str]) -> tuple[Verdict | None, list[str]]:
    """The verdict, and the `judges` from now on: the sites of the first verdict."""
    with training.folder.of_trial(name) as folder:
        if "verdict" not in folder.mark:
            trial = copy.copy(training)  # with the same sites and accounts
            trial.folder = folder
            trial.begin(Pick(name, trial=name != "trees"))
            trial.train(lambda line: training.env.watch_trial(line | {"trial": name}))
            trial.save()
            sums, judges = trial.federation.with_retries(partial(_judged, trial, judges))
            trial.federation.end()
            trial.save()
            folder.note(verdict=sums, judges=judges, spent=trial.totals())
        elif not training.folder.has_checkpoint:
            training.accounts.restore(folder.mark["spent"])
        sums = folder.mark["verdict"]
        return Verdict(sums) if sums else None, folder.mark.get("judges", judges)


def _judged(trial: Training, judges: list[str]) -> tuple[list[int] | None, list[str]]:
    """Losses over other sites would not compare, and two such totals would show a missing site's counts."""
    federation, name = trial.federation, trial.job.model.name
    trial.presence.wait_for_return(judges, federation.patience)
    trial.members.wait_for_quorum()
    params = trial.plan.method.optimizer.output(trial.state)
    query = TrialLosses(model=name, params=params, buffers=trial.state.buffers)
    over = Roster.whole(judges, federation.sites()) if judges else Roster(federation.sites())
    try:
        total = federation.sum(query, over)
    except SumFailed as error:
        log.warning("The trial of %s does not count. %s", name, error)
        return None, judges
    return total.values.tolist(), list(total.sites)
