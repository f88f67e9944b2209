"""What compare.json holds, and its tables as text. The terminal and the report show the same ones."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from unskew.base.text import printable
from unskew.base.wording import duration, size
from unskew.tasks.measures import ACCURACY, Measure, compared, judged_by

BySeed = list[int | float | None]  # None for a run that failed


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Difference(_Stored):
    mean: float
    interval: list[float] | None  # 95%


class Tuning(_Stored):
    default: float
    chosen: float | None
    at_edge: bool
    tried: list[dict[str, float | None]]  # each `lr`, with its score under that score's key


class MethodRuns(_Stored, extra="allow"):
    """One row of a table. Each of the task's scores is a further field, under its key."""

    __pydantic_extra__: dict[str, BySeed]

    method: str
    keys: list[str]
    yardstick: bool
    guarded: bool = False  # whether its sites added noise
    rows: BySeed
    rounds: BySeed
    passes: BySeed
    bytes_up: BySeed
    bytes_down: BySeed
    seconds: BySeed
    runs: list[str]
    errors: list[str | None]
    lr: BySeed
    tuning: Tuning | None
    difference: dict[str, Difference | None] = {}  # from the baseline
    worst_attack: str | None = None

    def scores(self, measure: Measure) -> BySeed:
        return self.__pydantic_extra__[measure.key]


class Ranking(_Stored):
    methods: dict[str, MethodRuns]
    winner: str | None
    verdict: str


class SweptRankings(_Stored):
    key: str
    worst_case: bool
    cases: dict[str, Ranking]  # by value


class ComparisonSummary(Ranking):
    """Its own ranking is that of a sweep's first value, or over attacks the worst case."""

    format: int
    task: str = "classification"
    seeds: list[int]
    baseline: str
    sweep: SweptRankings | None
    notes: list[str]


@dataclass(frozen=True)
class Standing:
    title: str
    headers: list[str]
    rows: list[list[str]]
    methods: Mapping[str, MethodRuns]  # in the order of `rows`
    verdict: str
    winner: str | None
    judged: Measure


def known(values: Sequence[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def mean(values: Sequence[float | None]) -> float | None:
    return statistics.fmean(found) if (found := known(values)) else None


def standings(summary: ComparisonSummary) -> list[Standing]:
    """One table, or one for each swept value and then, over attacks, the worst case."""
    sweep = summary.sweep
    cases = {f"{sweep.key} = {value}": case for value, case in sweep.cases.items()} if sweep else {}
    if not sweep or sweep.worst_case:
        cases["Each method under its worst attack" if sweep else ""] = summary
    return [
        _standing(printable(title), case, summary.baseline, summary.task) for title, case in cases.items()
    ]


def _standing(title: str, case: Ranking, baseline: str, task: str) -> Standing:
    judged = judged_by(task)

    def place(item: tuple[str, MethodRuns]) -> tuple[bool, bool, float]:
        scores = item[1].scores(judged)
        return item[1].yardstick, None in scores, -judged.sign * (mean(scores) or 0)

    methods = dict(sorted(case.methods.items(), key=place))
    cells = [_cells(label, row, baseline, task) for label, row in methods.items()]
    headers = [header for header in cells[0] if any(own[header] for own in cells)]
    rows = [[own[header] for header in headers] for own in cells]
    return Standing(title, headers, rows, methods, case.verdict, case.winner, judged)


def _cells(label: str, row: MethodRuns, baseline: str, task: str) -> dict[str, str]:
    rounds, passes, up, down, seconds = map(
        mean, (row.rounds, row.passes, row.bytes_up, row.bytes_down, row.seconds)
    )
    failed, federated = sum(map(bool, row.errors)), not row.yardstick
    judged = judged_by(task)
    return {
        "method": printable(label) + ("" if federated else " (reference)"),
        "guarded": "yes" * row.guarded,
        "worst attack": row.worst_attack or "",
        **{_short(m) + ", %" * (m.kind == "share"): spread(row.scores(m), m) for m in compared(task)},
        f"{_short(judged)} vs {printable(baseline, 24)} (95%)": _difference(
            row.difference[judged.key], judged
        ),
        "tuned lr": f"{row.tuning.chosen:g}" if row.tuning and row.tuning.chosen else "",
        "passes": "" if passes is None else f"{passes:.3g}",
        "rounds": f"{rounds:,.0f}" if federated and rounds is not None else "",
        "sent": size(up + down) if federated and up is not None and down is not None else "",
        "time": "" if seconds is None else duration(seconds),
        "failed": f"{failed} of {len(row.errors)}" if failed else "",
    }


def _short(measure: Measure) -> str:
    return measure.title.removesuffix(" accuracy")


def spread(scores: Sequence[float | None], measure: Measure = ACCURACY) -> str:
    """Mean and sample deviation; of a share, in points."""
    if not (found := known(scores)):
        return "-"
    deviation = f" ± {measure.bare(statistics.stdev(found))}" if len(found) > 1 else ""
    return measure.bare(statistics.fmean(found)) + deviation


def _difference(gap: Difference | None, measure: Measure) -> str:
    if gap is None:
        return ""
    ends = " to ".join(map(measure.signed, gap.interval or ()))
    return measure.signed(gap.mean) + (f" ({ends})" if ends else "")


def failures(summary: ComparisonSummary) -> list[str]:
    """A line for each method and cause, with the seeds that it struck."""
    sweep, seeds = summary.sweep, dict[tuple[str, str], list[str]]()
    cases = {f", {sweep.key}={v}": case for v, case in sweep.cases.items()} if sweep else {"": summary}
    for where, case in cases.items():
        for label, row in case.methods.items():
            for seed, error in zip(summary.seeds, row.errors, strict=True):
                if error:
                    seeds.setdefault((printable(label + where), error), []).append(str(seed))
    return [f"{name} failed on seed {', '.join(own)}: {error}" for (name, error), own in seeds.items()]


def tried(tuning: Tuning, judged: Measure) -> str:
    return ", ".join(
        f"{step['lr']:g}: {'failed' if (score := step[judged.key]) is None else judged.shown(score)}"
        for step in tuning.tried
    )
