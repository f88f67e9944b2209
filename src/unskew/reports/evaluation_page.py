"""What goes on the page of a finished model that was scored at standing sites, or at one of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unskew.base.folders import RESULT, read_json
from unskew.base.text import listed, printable
from unskew.base.wording import counted
from unskew.protos.parcels import MODEL
from unskew.reports.charts import grids
from unskew.reports.findings import Findings, TextTable
from unskew.tasks.measures import main_score, measures_of
from unskew.trained.card import CARD


def is_evaluation(folder: Path) -> bool:
    return (folder / MODEL / CARD).exists() and not (folder / CARD).exists()


def content(folder: Path, result: Mapping[str, Any] | None = None) -> dict[str, Any]:
    result = result or read_json(folder / RESULT)
    site, found = result.get("site"), Findings.read(folder, folder / MODEL)
    scores = {**result, **(result.get("here") or {})}
    return {
        "title": f"A finished model at {printable(site) if site else listed(result['sites'], 6)}",
        "kind": "One site's report. It was written here, and sent to nobody."
        if site
        else "External validation",
        "sentences": [*(found.alarms() if found else ()), *_sentences(scores)],
        "warnings": [],
        "found": found,
        "confusion": grids.confusion(scores) if "confusion" in scores else None,
        "by_site": _by_site(result),
        "model": result["model"],
        "job": "",
    }


def _sentences(scores: Mapping[str, Any]) -> Iterator[str]:
    if score := main_score(scores):
        where = scores.get("scored_on", "this site's rows").rstrip(".")
        yield f"It was scored on {printable(where, 1000)}: {counted(scores['rows'], 'row')}, with {score}."
    else:
        yield f"No scores are pooled{printable(scores.get('scored_on', ''), 1000).removeprefix('nothing')}."


def _by_site(result: Mapping[str, Any]) -> TextTable | None:
    if not (told := result.get("by_site")):
        return None
    measures = [m for m in measures_of(result) if any(m.key in own for own in told.values())]
    rows = [[printable(site), *(m.shown(own.get(m.key)) for m in measures)] for site, own in told.items()]
    note = "Of the sites that have chosen to share their own scores."
    return TextTable(["site", *(m.heading for m in measures)], rows, note=note)
