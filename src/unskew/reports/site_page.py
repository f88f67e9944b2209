"""What goes on a site's page: the federation's findings, and what the model is worth on this site's rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unskew.base.text import printable
from unskew.base.wording import counted, percent
from unskew.queries import disclosures
from unskew.reports.charts import grids
from unskew.reports.findings import Findings, TextTable
from unskew.reports.model_card import model_card
from unskew.tasks.measures import AUC, Measure, amount, judged_by, measures_of, own_metrics, task_in
from unskew.trained.result import read_site_result


def content(folder: Path) -> dict[str, Any]:
    result, found = read_site_result(folder), Findings.read(folder)
    return {
        "title": f"The federation's model at {printable(result['site'])}",
        "kind": "One site's report. It was written here, and sent to nobody.",
        "sentences": [*_off_level(result), *(found.alarms() if found else ()), *_sentences(result)],
        "warnings": result.get("warnings", ()),
        "own": _own(result),
        "confusion": grids.confusion({**result, **(result["here"] or {})}, "Confusion matrix at this site"),
        "found": found,
        "card": found and model_card(found, result, result["sites"]),
        "to_server": result.get("disclosed", ()),
        "to_sites": disclosures.to_sites(task_in(result)),
        "job_hash": result.get("job_hash"),
        "job": result.get("job", ""),
    }


def _judged(result: Mapping[str, Any]) -> Measure:
    """AUC where there is one, since the two models have different thresholds."""
    has_auc = len(result.get("classes", ())) == 2 and result["here"].get("auc") is not None
    return AUC if has_auc else judged_by(task_in(result))


def _off_level(result: Mapping[str, Any]) -> Iterator[str]:
    if level := result.get("off_level"):
        shown = amount if task_in(result) == "regression" else percent
        predicted, observed = level["predicted"], level["observed"]
        yield (
            f"The model's answers are too {'low' if predicted < observed else 'high'} at this site, beyond"
            f" chance: {printable(level['of'])} is predicted as {shown(predicted)}, and was"
            f" {shown(observed)}."
        ) + " Predict with --local, which sets the level by this site's rows." * (
            task_in(result) != "multi-label"
        )


def _sentences(result: Mapping[str, Any]) -> Iterator[str]:
    if not (here := result["here"]):
        yield "This site kept no rows back, so it has no scores of its own; unskew evaluate scores any file."
        return
    judged = _judged(result)
    rows = counted(here["rows"], "row")
    if here[judged.key] is None:
        yield f"The {rows} that this site kept back are too few or too alike to give a {judged.title}."
        return
    score = judged.shown(here[judged.key])
    yield f"On the {rows} that this site kept back, the model's {judged.title} is {score}."
    if not (gain := result.get("gain", {}).get(judged.key)):
        return
    yield f"A model trained on this site's rows alone gets {judged.shown(result['alone'][judged.key])}."
    if result.get("head_start"):
        yield "The federation began from earlier weights and that model did not, so any gain may be theirs."
        return
    low, high = gain["interval"] or (-1, 1)
    if low > 0 or high < 0:
        yield f"So this site {'gains by the federation' if low > 0 else 'does better alone'}, beyond chance."
    else:
        yield "On these rows, any difference could be chance."


def _own(result: Mapping[str, Any]) -> TextTable | None:
    if not result["here"]:
        return None
    measures = [m for m in measures_of(result) if result["here"].get(m.key) is not None]
    scored = {
        "federated, all sites": result,
        "federated, here": result["here"],
        "alone, here": result.get("alone"),
        "trivial, here": result.get("trivial"),
    }
    columns = {title: [m.shown(own.get(m.key)) for m in measures] for title, own in scored.items() if own}
    if gains := result.get("gain"):
        columns["gain over alone (95%)"] = [_gain(gains.get(m.key), m) for m in measures]
    rows = [[measure.heading, *cells] for measure, *cells in zip(measures, *columns.values(), strict=True)]
    own = [own_metrics(scored.get(title) or {}) for title in columns]
    rows += [
        [printable(name), *(each.get(name, "-") for each in own)] for name in own_metrics(result["here"])
    ]
    note = (
        "“Here” is this site's held-back rows. A gain above zero favours the federation, whichever way the"
        " score runs; its interval comes from resampling those rows."
    )
    return TextTable(["", *columns], rows, note=note)


def _gain(gain: Mapping[str, Any] | None, measure: Measure) -> str:
    if gain is None:
        return "-"
    ends = " to ".join(map(measure.signed, gain["interval"] or ()))
    return measure.signed(gain["mean"]) + (f" ({ends})" if ends else "")
