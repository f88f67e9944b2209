"""The model `auto`: it tries what the job allows, and goes by the validation rows."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from unskew.base.wording import joined
from unskew.data.schema import Schema
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.models import CHOICES, small_model, why_no_trees, why_no_trials
from unskew.models.builtin import usual
from unskew.server.training.setup import Pick
from unskew.server.training.trials import Trials
from unskew.strategies.rounds.boosting import trees_a_round
from unskew.tasks.verdict import Verdict, favourite
from unskew.trained.card import read_card
from unskew.trees.columns import columns_of

if TYPE_CHECKING:
    from unskew.server.training.loop import Training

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
    trials = Trials(training, names)
    name, reasons = _chosen(names, trials)
    if trials.verdicts and not trials.is_moot:
        training.folder.note(trials={name: round(own.loss, 6) for name, own in trials.verdicts.items()})
    if name == "trees" and not training.folder.has_checkpoint:  # trees keep the same rows back anyway
        with training.folder.of_trial(name) as trial:
            training.folder.take_over(trial)
    return Pick(name, reasons=(reasons[0], *notes, *reasons[1:]))


def _chosen(names: list[str], trials: Trials) -> tuple[str, list[str]]:
    verdicts = trials.verdicts
    if any(verdict.is_repetitive for verdict in verdicts.values()):
        why = "the rows are copies of too few cases to keep any for validation"
        return names[-1], [f"The model is {names[-1]}: {why}."]
    if trials.is_moot:
        return names[0], [f"The model is {names[0]}: too few validation rows could judge a trial."]
    notes = [
        f"The trial of {name} does not count, since a site that had to judge it did not."
        for name in names
        if name not in verdicts
    ]
    if not verdicts:
        return names[0], [f"The model is {names[0]}, the simplest: no trial counts.", *notes]
    notes += [
        f"The trial of {name} ended after round {last}: it had lost." for name, last in trials.dropped.items()
    ]
    return (name := favourite(verdicts)), [_reason(name, verdicts), *notes]


def _reason(name: str, verdicts: dict[str, Verdict]) -> str:
    least = min(verdict.loss for verdict in verdicts.values())  # noise may have taken all below 0
    losses = joined([f"{verdict.loss - min(least, 0):.4g} for {own}" for own, verdict in verdicts.items()])
    tie = "" if verdicts[name].loss == least else " It is the simplest, and the gap may be chance."
    return f"The model is {name}: on {verdicts[name].rows:,} validation rows the loss is {losses}.{tie}"
