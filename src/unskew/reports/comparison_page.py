"""What goes on a comparison's page: compare.json, and the curves in the folders of its runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unskew.base.folders import RESULT, read_json
from unskew.base.text import printable
from unskew.base.wording import counted, joined, size
from unskew.reports.charts import curves, grids, rankings
from unskew.reports.charts.canvas import Chart, Pen
from unskew.reports.record import RunRecord
from unskew.reports.standings import ComparisonSummary, MethodRuns, Standing, failures, mean, standings, tried
from unskew.tasks.measures import Measure

Runs = Mapping[str, Sequence[RunRecord]]  # each method's finished runs, by seed


def content(folder: Path) -> dict[str, Any]:
    summary = ComparisonSummary.model_validate(read_json(folder / "compare.json"))
    tables, sweep, baseline = standings(summary), summary.sweep, summary.baseline
    main = tables[-1] if sweep and sweep.worst_case else tables[0]
    pens = rankings.pens_of(summary.methods)
    runs = {label: found for label, row in main.methods.items() if (found := _records(folder, row))}
    firsts = {label: own[0] for label, own in runs.items() if not main.methods[label].yardstick}
    shown = {label: firsts[label] for label in (*list(firsts)[:1], baseline) if label in firsts}
    rivals = sum(not row.yardstick for row in main.methods.values())
    return {
        "title": f"{counted(rivals, 'method')} over {counted(len(summary.seeds), 'seed')}",
        "kind": f"Comparison: {folder.resolve().name}",
        "sentences": _sentences(main, tables, baseline),
        "warnings": [*failures(summary), *summary.notes],
        "main": main,
        "others": [table for table in tables if table is not main],
        "pens": pens.values(),
        "swept": sweep and rankings.swept(sweep, pens, main.judged),
        "ranked": [
            rankings.final_scores(main.methods, pens, main.judged),
            rankings.differences(main.methods, pens, baseline, main.judged),
        ],
        "learning": _learning(main.methods, runs, pens, main.judged),
        "classes": [rankings.recalls(runs), *_confusions(shown)],
        "sites": _sites(shown),
        "reasons": {label: run.mark["reasons"] for label, run in firsts.items() if run.mark.get("reasons")},
        "notes": [
            *curves.method_notes([(pens[label], run) for label, run in firsts.items()]),
            *(grids.weights(run, f"Each site's weight in {printable(name)}") for name, run in firsts.items()),
        ],
        "tuning": _tuning(tables[: len(sweep.cases)] if sweep and not sweep.worst_case else [main]),
        "disclosed": _disclosed(firsts),
        "folders": [[printable(label), " ".join(row.runs)] for label, row in main.methods.items()],
        "job": (folder / "job.toml").read_text("utf-8"),
    }


def _records(folder: Path, row: MethodRuns) -> list[RunRecord]:
    return [RunRecord.read(folder / run) for run in row.runs if (folder / run / RESULT).exists()]


def _sentences(main: Standing, tables: Sequence[Standing], baseline: str) -> list[str]:
    if main.title and main is tables[0]:
        return [f"With {table.title}, {_in_short(table)}." for table in tables]
    lines = [_verdict(main)]
    scores = {label: mean(row.scores(main.judged)) for label, row in main.methods.items()}
    wording = {"pooled": "all the data in one place gives", "alone": "a site by itself gets on average"}
    if marks := [
        f"{text} {main.judged.shown(scores[name])}" for name, text in wording.items() if scores.get(name)
    ]:
        lines.append(f"For scale, {joined(marks)}.")
    labels = dict.fromkeys((next(iter(main.methods)), baseline))
    costs = [cost for label in labels if (cost := _cost(label, main.methods[label]))]
    return [*lines, f"In a run, {joined(costs)}."] if costs else lines


def _in_short(table: Standing) -> str:
    label, row = next(iter(table.methods.items()))
    if row.yardstick or None in row.scores(table.judged):
        return "no method finished every seed"
    name, score = printable(label), table.judged.shown(mean(row.scores(table.judged)))
    return f"{name} wins at {score}" if table.winner else f"{name} is first at {score}, with no clear winner"


def _verdict(table: Standing) -> str:
    title, verdict = (text[:1].lower() + text[1:] for text in (table.title, table.verdict))
    return f"With {title}, {verdict}" if title else table.verdict


def _cost(label: str, row: MethodRuns) -> str | None:
    up, down, rounds = (mean(own) or 0 for own in (row.bytes_up, row.bytes_down, row.rounds))
    return f"{label} sent {size(up + down)} in {counted(round(rounds), 'round')}" if up + down else None


def _learning(
    methods: Mapping[str, MethodRuns], runs: Runs, pens: Mapping[str, Pen], judged: Measure
) -> list[Chart | None]:
    series = [(pens[label], judged.key, own) for label, own in runs.items() if not methods[label].yardstick]
    levels = [
        (pens[label], level)
        for label, row in methods.items()
        if row.yardstick and (level := mean(row.scores(judged))) is not None
    ]
    costs = (curves.ROUNDS, curves.BYTES)
    return [curves.learning(judged, cost, series, levels) for cost in costs]


def _confusions(shown: Mapping[str, RunRecord]) -> list[Chart | None]:
    return [
        grids.confusion(run.result or {}, f"Confusions of {printable(name)}") for name, run in shown.items()
    ]


def _sites(shown: Mapping[str, RunRecord]) -> list[Chart | None]:
    return [
        chart
        for label, run in list(shown.items())[:1]
        for chart in (grids.holdings(run), grids.participation(run, f"Who took part in {printable(label)}"))
    ]


def _tuning(tables: Sequence[Standing]) -> list[list[str]]:
    return [
        [
            printable(f"{label}, {table.title}" if len(tables) > 1 else label),
            f"{t.chosen or '-'}",
            tried(t, table.judged),
        ]
        for table in tables
        for label, row in table.methods.items()
        if (t := row.tuning)
    ]


def _disclosed(firsts: Mapping[str, RunRecord]) -> list[list[str]]:
    """Each disclosure, and the methods that make it."""
    by_line: dict[str, list[str]] = {}
    for label, run in firsts.items():
        for line in run.mark.get("disclosed", ()):
            by_line.setdefault(line, []).append(label)
    return [[line, "all" if len(who) == len(firsts) else joined(who)] for line, who in by_line.items()]
