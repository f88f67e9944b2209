"""A comparison from start to end: tune, run every seed, and write what was found."""

from __future__ import annotations

import logging
import statistics
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from unskew.base.folders import FORMAT, write_json
from unskew.base.text import printable
from unskew.base.wording import joined
from unskew.comparison.design import Cell, Design
from unskew.comparison.entries import YARDSTICKS, Contender, Sweep, entries_of
from unskew.comparison.folder import comparison_folder, default_folder
from unskew.comparison.pool import Pool, Trial, TrialOutcome, default_workers
from unskew.comparison.summary import case_of, worst_rows
from unskew.comparison.tuning import search
from unskew.errors import InputError, RunError
from unskew.job import Job
from unskew.reports.page import leave_report
from unskew.reports.standings import ComparisonSummary, MethodRuns, SweptRankings, Tuning
from unskew.tasks.measures import compared, judged_by

log = logging.getLogger(__name__)

FIGURES = ("rows", "rounds", "passes", "bytes_up", "bytes_down", "seconds")  # of a run's result
UNEQUAL_PASSES = 1.1  # a ratio; a last round overshoots the budget a little


def compare(
    job: Job,
    methods: str | Iterable[str],
    out: str | Path | None = None,
    *,
    seeds: int = 3,
    tune: bool = False,
    vary: str | None = None,
    yardsticks: Iterable[str] = YARDSTICKS,
    jobs: int | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Run each method on the job's splits and budget, into the folder `out`. Returns what compare.json holds.

    `methods` and `vary` are written as on the command line: ["fedavg", "fedbss:curriculum.ranking=random"]
    and "simulation.alpha=0.1,1". Runs that `out` already holds are kept, and unfinished ones resumed.
    """
    job.require_training("compare")
    design = Design.of(job, entries_of(methods, yardsticks), seeds, Sweep.parse(vary) if vary else None)
    if jobs is not None and jobs < 1:
        raise InputError("--jobs must be at least 1.")
    if tune and job.privacy.blind_server:
        raise InputError("--tune scores validation rows at the server; turn privacy.blind_server off for it.")
    out = Path(out) if out else default_folder(job)
    with comparison_folder(out, job) as mark:
        kept = {cell: own.with_defaults(mark["defaults"]) for cell, own in design.jobs.items()}
        design = replace(design, jobs=kept)
        for note in design.notes:
            log.info("%s", note)
        findings = _study(design, Pool(out, jobs or default_workers(), device, mark), tune)
        check_any_finished([ending for found in findings.values() for ending in found.endings])
        summary = summary_of(design, findings)
        write_json(out / "compare.json", summary)
        leave_report(out)
    return summary


@dataclass(frozen=True)
class CellRuns:
    endings: Sequence[TrialOutcome]  # one per seed
    tuning: Tuning | None


def _study(design: Design, pool: Pool, tune: bool) -> dict[Cell, CellRuns]:
    """A thread per cell only waits for the pool, so that one method's search holds up no other's runs."""
    with ThreadPoolExecutor(len(design.jobs)) as threads, closing(pool):
        futures = {
            (entry.label, value): threads.submit(_find, design, pool, entry, value, tune)
            for value in design.values
            for entry in design.entries
        }
        return {cell: future.result() for cell, future in futures.items()}


def _find(design: Design, pool: Pool, entry: Contender, value: str, tune: bool) -> CellRuns:
    sweep, job, tuning = design.sweep, design.jobs[entry.label, value], None
    if tune and not entry.sets("train.lr") and not (sweep and sweep.key == "train.lr"):
        # Nobody knows in advance which attack will come, so one rate must serve against all.
        tuned_on = design.values[0] if sweep and sweep.over_attacks else value
        tuning = search(partial(_validate, design, pool, (entry.label, tuned_on)), judged_by(design.task))
    if tuning and tuning.chosen != tuning.default:
        job = _at_rate(job, tuning.chosen)
    name = design.name((entry.label, value))
    trials = [Trial(job.with_overrides([f"seed={seed}"]), f"{name}, seed {seed}") for seed in design.seeds]
    return CellRuns(pool.run(trials), tuning)


def _validate(
    design: Design, pool: Pool, cell: Cell, rates: Sequence[float | None]
) -> list[tuple[float | None, float | None]]:
    trials = [
        Trial(_at_rate(design.jobs[cell], lr), f"{design.name(cell)}, tuning at lr {lr or 'default'}", True)
        for lr in rates
    ]
    return [(None if e.bad_input else e.lr, e.score(judged_by(design.task).key)) for e in pool.run(trials)]


def _at_rate(job: Job, lr: float | None) -> Job:
    return job if lr is None else job.with_overrides([f"train.lr={lr!r}"])


def check_any_finished(endings: Sequence[TrialOutcome]) -> None:
    if not any(ending.result for ending in endings):
        raise (InputError if endings[0].bad_input else RunError)(f"No run finished. {endings[0].error}")


def summary_of(design: Design, findings: Mapping[Cell, CellRuns]) -> dict[str, Any]:
    sweep, baseline = design.sweep, design.baseline
    rows = {
        value: {
            entry.label: _row(entry, findings[entry.label, value], design.task) for entry in design.entries
        }
        for value in design.values
    }
    cases = {value: case_of(own, baseline, design.task) for value, own in rows.items()}
    worst = (
        case_of(worst_rows(rows, judged_by(design.task)), baseline, design.task)
        if sweep and sweep.over_attacks
        else None
    )
    notes = [*design.notes, *(note for own in rows.values() for note in _caveats(own))]
    return ComparisonSummary(
        **dict(worst or cases[design.values[0]]),
        format=FORMAT,
        task=design.task,
        seeds=list(design.seeds),
        baseline=baseline,
        sweep=SweptRankings(key=sweep.key, worst_case=worst is not None, cases=cases) if sweep else None,
        notes=list(dict.fromkeys(notes)),
    ).model_dump(exclude_unset=True)


def _row(entry: Contender, found: CellRuns, task: str) -> MethodRuns:
    keys = (*(measure.key for measure in compared(task)), *FIGURES)
    figures: dict[str, Any] = {key: [ending.score(key) for ending in found.endings] for key in keys}
    return MethodRuns(
        method=entry.method,
        keys=list(entry.own),
        yardstick=entry.yardstick,
        guarded=any(ending.is_guarded for ending in found.endings),
        runs=[ending.folder for ending in found.endings],
        errors=[ending.error or None for ending in found.endings],
        lr=[ending.lr for ending in found.endings],
        tuning=found.tuning,
        **figures,
    )


def _caveats(rows: Mapping[str, MethodRuns]) -> Iterable[str]:
    passes = {
        printable(label): statistics.fmean(done)
        for label, row in rows.items()
        if not row.yardstick and (done := [count for count in row.passes if count is not None])
    }
    if passes and max(passes.values()) > UNEQUAL_PASSES * min(passes.values()):
        least, *_, most = sorted(passes, key=lambda label: passes[label])
        yield f"The budgets differ: {most} made {passes[most]:.3g} passes, and {least} {passes[least]:.3g}."
    rivals = {printable(label): row.guarded for label, row in rows.items() if not row.yardstick}
    if len(set(rivals.values())) > 1:
        yield (
            f"Only {joined([label for label in rivals if rivals[label]])} had the guard's noise. To"
            " compare like with like, set privacy.guard to true or false."
        )
    for label, row in rows.items():
        if (tuning := row.tuning) and tuning.at_edge and tuning.chosen:
            yield (
                f"The best rate for {printable(label)}, {tuning.chosen:g}, is at the end of the search;"
                " set train.lr to search around another."
            )
