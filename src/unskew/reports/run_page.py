"""What goes on a run's page. All of it comes from the run folder, and so from what the server knows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from unskew.base.text import printable
from unskew.base.wording import duration, percent, size
from unskew.queries import disclosures
from unskew.reports.charts import curves, grids
from unskew.reports.charts.canvas import Pen
from unskew.reports.findings import Findings
from unskew.reports.model_card import model_card
from unskew.reports.outcome import sentences
from unskew.reports.record import ROLES, RunRecord
from unskew.tasks.measures import judged_by, measures_of, off_levels, own_metrics, site_scores, task_in

MANY_CLASSES = 30
_MODES = {
    "simulate": "Simulation",
    "validate": "Simulation, scored on validation rows",
    "processes": "Simulation with a process for each site",
    "ray": "Simulation on Ray",
    "serve": "Deployment",
}


def content(folder: Path, result: Mapping[str, Any] | None = None) -> dict[str, Any]:
    record = RunRecord.read(folder, result)
    mark, result = record.mark, record.result
    job = dict(record.job)
    if mark["mode"] == "serve":
        job.pop("simulation", None)
    main, judged = measures_of(mark)[0], judged_by(task_in(mark))
    pens = {judged.key: Pen(judged.title, "c1", (7, 3)), main.key: Pen(main.title)}
    series = [(pen, key, [record]) for key, pen in reversed(pens.items())]
    costs, found = (curves.ROUNDS, curves.BYTES), Findings.read(folder) if result else None
    return {
        "title": f"{mark.get('method', job['method']['name'])}: {folder.resolve().name}",
        "kind": _MODES.get(mark["mode"], "Run") + ("" if result else ", unfinished"),
        "sentences": [*off_levels(result or {}), *(found.alarms() if found else ()), *sentences(record)],
        "tiles": _tiles(record),
        "warnings": mark.get("warnings", ()),
        "found": found,
        "card": found and result and model_card(found, result, record.sites),
        "pens": [pen for pen, _, _ in series],
        "learning": [curves.learning(main, cost, series) for cost in costs],
        "training": curves.method_notes([(Pen(""), record)], training=True),
        "recall": _recall(result.get("recall", {})) if result else [],
        "confusion": result and grids.confusion(result),
        "blind": record.blind,
        "holdings": grids.holdings(record),
        "totals": _totals(mark),
        "participation": grids.participation(record),
        "sites": _sites(record),
        "causes": {site: cause for span in record.spans for site, cause in span.causes.items()},
        "reasons": mark.get("reasons", ()),
        "notes": [*curves.method_notes([(Pen(""), record)]), grids.weights(record)],
        "to_server": mark.get("disclosed", ()),
        "to_sites": disclosures.to_sites(task_in(mark)),
        "job_hash": mark.get("job_hash"),
        "job": tomli_w.dumps(job),
    }


def _tiles(record: RunRecord) -> dict[str, str]:
    if not (record.result or record.spans):
        return {}
    last = record.result or record.spans[-1].last
    scores = record.result or (record.scored or [{}])[-1]
    sent = last["bytes_up"] or last["bytes_down"]
    tiles = {
        **{
            m.title: scores.get(m.key) is not None and m.shown(scores[m.key])
            for m in measures_of(record.mark)
        },
        **own_metrics(scores),
        "rounds": sent and f"{last.get('rounds', last.get('round')):,}",
        "passes": f"{last['passes']:.3g}",
        "sent by the sites": sent and size(last["bytes_up"]),
        "sent to the sites": sent and size(last["bytes_down"]),
        "time": duration(last["seconds"]),
    }
    return {name: text for name, text in tiles.items() if text}


def _bars(
    values: Mapping[str, float], shown: Callable[[Any], str], most: float
) -> list[tuple[str, str, float]]:
    return [(printable(name), shown(value), value / most) for name, value in values.items()]


def _recall(recall: Mapping[str, float]) -> list[tuple[str, str, float]]:
    """Of many classes, the weakest come first."""
    bars = _bars(recall, percent, 1.0)
    return sorted(bars, key=lambda bar: bar[2]) if len(bars) > MANY_CLASSES else bars


def _totals(mark: Mapping[str, Any]) -> list[tuple[str, str, float]]:
    if not (counts := mark.get("counts")) or not mark["classes"]:
        return []
    return _bars(dict(zip(mark["classes"], counts, strict=True)), "{:,}".format, max(*counts, 1))


def _sites(record: RunRecord) -> dict[str, Any] | None:
    """A table, without the columns that would be empty."""
    sites, result = record.sites, record.result or {}
    if len(sites) < 2:
        return None
    columns = {"site": {site: printable(site) for site in sites}}
    for role, header in zip(ROLES, ("rounds counted", "rounds late", "rounds rejected"), strict=True):
        columns[header] = {site: f"{count:,}" for site, count in record.tally(role).items()}
    main = measures_of(record.mark)[0]
    columns[main.title] = {site: main.shown(score) for site, score in site_scores(result).items()}
    columns["target covered"] = {s: percent(share) for s, share in record.mark.get("coverage", {}).items()}
    kept = {header: cells for header, cells in columns.items() if cells}
    return {
        "headers": list(kept),
        "rows": [[cells.get(site, "") for cells in kept.values()] for site in sites],
    }
