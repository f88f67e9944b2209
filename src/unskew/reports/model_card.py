"""A model card (Mitchell et al. 2019): what a model is for, what it was made from, and its limits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unskew.base.text import listed, printable
from unskew.base.wording import counted
from unskew.data.targets.survival import EventTime
from unskew.reports.findings import Findings
from unskew.tasks import task_of
from unskew.tasks.measures import AUC, MEASURES, judged_by

FEW = 100  # rows or events, below which a score is little more than a hint
_MOST_NAMES = 40
_CALIBRATED = {
    None: "Training's lift for rare classes is taken out of the probabilities; they were not fitted further.",
    "validation": "Calibrated on validation rows, which were neither trained on nor scored.",
    "held-back": "Calibrated by two numbers fitted to the scored rows, which flatters it a little.",
    "training": "Calibrated on training rows, as the sites kept none back. That can't undo overfitting.",
}


def model_card(
    found: Findings, result: Mapping[str, Any], sites: Sequence[str] | int
) -> dict[str, list[str]]:
    """Headings with their lines. A site knows only the number of `sites`."""
    card = {
        "Predicts": [*_purpose(found)],
        "From": [*_inputs(found)],
        "Trained on": [*_data(found, sites)],
        "Model": [
            f"{printable(found.card.model.name)}, trained with {printable(result['method'])} in"
            f" {counted(result['rounds'], 'round')}.",
            *_probabilities(found),
        ],
        "Privacy": [*_privacy(result)],
        "Limits": [*_limits(found)],
    }
    return {heading: lines for heading, lines in card.items() if lines}


def _purpose(found: Findings) -> Iterator[str]:
    schema, names = found.card.schema, found.card.data.target_columns or [found.card.schema.label or ""]
    what = schema.target.describe()
    yield f"{listed(names, _MOST_NAMES)}: {what}." if names[0] else f"{what[0].upper()}{what[1:]}."


def _inputs(found: Findings) -> Iterator[str]:
    schema, data = found.card.schema, found.card.data
    if schema.files:
        spacing = " x ".join(f"{length:g}" for length in schema.files.spacing or ())
        size = f"inputs of shape {list(schema.input_shape)}" + (
            f", in voxels of {spacing} mm" if spacing else ""
        )
        yield f"The files in {listed(schema.files.names, _MOST_NAMES)}, as {size}."
    elif not schema.columns:
        yield f"{schema.kind.capitalize()}s, as inputs of shape {list(schema.input_shape)}."
    if not schema.columns:
        return
    used = [column.name for column in schema.file_columns]
    yield f"{counted(len(used), 'column')}: {listed(used, _MOST_NAMES)}."
    by_reason = defaultdict(list, {"the job ignores it": list(data.ignore)} if data.ignore else {})
    for name, reason in schema.left_out.items():
        by_reason[reason].append(name)
    yield from (
        f"Left out, as {printable(why)}: {listed(names, _MOST_NAMES)}." for why, names in by_reason.items()
    )


def _data(found: Findings, sites: Sequence[str] | int) -> Iterator[str]:
    schema, study = found.card.schema, found.study
    where = (
        counted(sites, "site")
        if isinstance(sites, int)
        else f"{counted(len(sites), 'site')} ({listed(sites, 20)})"
    )
    yield f"{counted(sum(schema.counts), 'row')} at {where}." if schema.counts else f"The rows of {where}."
    if schema.classes and schema.counts:
        counts = (f"{name} {count:,}" for name, count in zip(schema.classes, schema.counts, strict=True))
        yield f"By class: {listed(counts, 12)}."
    yield f"Scored on {printable(study.scored_on)}" + (
        f": {counted(study.rows, 'row')}." if study.rows else "."
    )


def _probabilities(found: Findings) -> Iterator[str]:
    schema = found.card.schema
    if schema.calibration and schema.task == "regression":
        yield "A curve from its output to the mean target was fitted on the training rows."
    elif schema.calibration:
        yield _CALIBRATED[schema.calibration.fitted_on]
    elif task_of(schema).shifts():
        yield "Its probabilities are as training left them, with no calibration."
    if (threshold := found.study.scores.get("threshold")) and len(schema.classes) == 2:
        yield f"It predicts {printable(schema.classes[1], 60)} from a probability of {threshold:.3g} up."


def _privacy(result: Mapping[str, Any]) -> Iterator[str]:
    privacy = result.get("privacy", {})
    if result["method"] == "pooled":
        yield "The rows were pooled, as a reference for the federated methods."
    elif privacy.get("masked"):
        yield "No row left a site. The server saw masked sums, and no single site's update."
    else:
        yield "No row left a site, but the server saw each site's updates, from which rows may be inferred."
    if epsilon := privacy.get("epsilon"):
        yield f"Differential privacy holds, with ε = {epsilon:.3g} and δ = {privacy['delta']:.3g}."
        if uncovered := privacy.get("not_covered"):
            yield f"ε does not cover {printable(uncovered)}, which may give away the rows they came from."
    else:
        yield "There is no differential privacy: the model may give away something of its training rows."


def _limits(found: Findings) -> Iterator[str]:
    schema, study = found.card.schema, found.study
    judged = AUC if len(schema.classes) == 2 else judged_by(schema.task)
    for measure in (m for m in MEASURES[schema.task] if m == judged or m.key == "brier"):
        ours, trivial = study.scores.get(measure.key), study.trivial.get(measure.key)
        if ours is not None and trivial is not None and measure.sign * ours <= measure.sign * trivial:
            yield f"Its {measure.title} is no better than the trivial predictor's."
    if not study.rows:
        yield "It has not been scored."
    elif (rarest := _rarest(found))[0] < FEW:
        yield f"The scores rest on only {counted(*rarest)}, so they are rough."
    if isinstance(schema.target, EventTime):
        yield (
            "It assumes that a row's hazard is a fixed multiple of the usual one, and that censoring says"
            f" nothing about risk. No training row was followed beyond {schema.target.ends[-1]:,.4g}."
        )
    if "held-back" in study.scored_on and not study.validation.get("new_site"):
        yield "It was scored at the sites that trained it. At another site, or later on, it may do worse."
    if not study.validation.get("subgroups"):
        yield "It was not checked within groups such as sex or age; `validation.subgroups` does that."
    yield "It finds associations, not causes, and cannot say what a treatment would change."


def _rarest(found: Findings) -> tuple[int, str]:
    tables = found.tables
    if groups := [table for name, table in tables.items() if name.startswith("risk group")]:
        return int(sum(group["events"].sum() for group in groups)), "event"
    if ranking := tables.get("ranking"):
        return min((int(ranking["true"][-1]), "positive row"), (int(ranking["false"][-1]), "negative row"))
    return found.study.rows, "row"
