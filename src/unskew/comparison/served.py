"""A comparison on real sites. A standing server makes the runs; this says which, and what they show."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from unskew.base.files import write_atomically
from unskew.base.folders import RESULT, write_json
from unskew.base.wording import joined
from unskew.comparison.design import Design
from unskew.comparison.entries import entries_of
from unskew.comparison.pool import TrialOutcome
from unskew.comparison.run import CellRuns, check_any_finished, summary_of
from unskew.job import Job
from unskew.reports.page import leave_report
from unskew.reports.record import RunRecord


class ServedComparison:
    """It has no pooled or lone reference: the rows are in no one place."""

    def __init__(self, job: Job, methods: Sequence[str], seeds: int) -> None:
        self._design = design = Design.of(job, entries_of(methods, ()), seeds, None)
        self._names: dict[str, list[str]] = {}  # of each method's runs
        self.runs: dict[str, Job] = {}
        for seed in design.seeds:
            for entry in design.entries:
                name = f"{len(self.runs) + 1}-{re.sub('[^a-z0-9]', '-', entry.method)}"
                self.runs[name] = design.jobs[entry.label, ""].with_overrides([f"seed={seed}"])
                self._names.setdefault(entry.label, []).append(name)

    def conclude(self, folder: Path, errors: Mapping[str, str]) -> str:
        findings = {
            (label, ""): CellRuns(
                [_ending(folder, f"runs/{name}", errors.get(name, "")) for name in names], None
            )
            for label, names in self._names.items()
        }
        check_any_finished([ending for found in findings.values() for ending in found.endings])
        summary = summary_of(self._design, findings)
        write_atomically(folder / "job.toml", self._design.job.to_toml())
        write_json(folder / "compare.json", summary)
        leave_report(folder)
        failed: dict[str, list[str]] = {}  # the methods, by cause
        for label, names in self._names.items():
            for cause in dict.fromkeys(errors[name] for name in names if name in errors):
                failed.setdefault(cause, []).append(label)
        causes = (f"With {joined(labels)}: {cause}" for cause, labels in failed.items())
        return " ".join([summary["verdict"], *causes])


def _ending(folder: Path, run: str, error: str) -> TrialOutcome:
    if not (folder / run / RESULT).exists():
        return TrialOutcome(run, None, None, error)
    record = RunRecord.read(folder / run)
    return TrialOutcome(run, record.result, record.mark.get("plan", {}).get("train", {}).get("lr"))
