"""From a job to audit.json and its page."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch

from unskew.audit.analysis import audit_analysis
from unskew.audit.attacks import ATTACKS
from unskew.audit.attacks.attack import RowAttack
from unskew.audit.finding import NotTried
from unskew.audit.membership import membership
from unskew.audit.observations import by_step
from unskew.audit.recording import Recording
from unskew.audit.rehearsal import Rehearsal
from unskew.audit.viewpoint import Viewpoint
from unskew.base.files import write_atomically
from unskew.base.folders import claimed, write_json
from unskew.errors import InputError
from unskew.job import Job
from unskew.reports.audit_result import (
    AUDIT,
    AttackResult,
    AuditResult,
    Count,
    MembershipResult,
    Untried,
    verdict_of,
)
from unskew.reports.page import REPORT, write_report

log = logging.getLogger(__name__)

VIEW = "view.safetensors"


def audit(
    job: Job, out: Path, *, effort: float = 1.0, runs: int = 1, keep_view: bool = False, device: str = "auto"
) -> AuditResult:
    """Simulate the job `runs` times, attack it, and write audit.json and report.html into `out`.

    The attacks' time goes with `effort`. `keep_view` also writes view.safetensors, which holds the rows.
    """
    if not (0 < effort < math.inf and runs >= 1):
        raise InputError("--effort must be more than 0, and --runs at least 1.")
    if keep_view or runs > 1:
        job.require_training("--keep-view" if keep_view else "--runs")
    with claimed(out, AUDIT, {}, stub=lambda: (REPORT,)):
        if job.analysis:
            result = audit_analysis(job, effort)
        else:
            views = views_of(job, effort, runs, device)
            result = summary(job, views, {attack: mounted(attack, views) for attack in ATTACKS})
        for stale in (VIEW, REPORT):
            (out / stale).unlink(missing_ok=True)
        write_json(out / AUDIT, result.model_dump(mode="json"))
        write_report(out)
        if keep_view:
            _keep(views["server"].run, out / VIEW)
    return result


def views_of(job: Job, effort: float = 1.0, runs: int = 1, device: str = "auto") -> dict[str, Viewpoint]:
    """The server's, and that of the site which knows the most rows."""
    rehearsal = Rehearsal.of(job, device)
    run, reruns = rehearsal.run, [rehearsal.rerun(number) for number in range(1, runs)]
    neighbours = rehearsal.neighbours(effort)
    return {
        who: Viewpoint(site, run, reruns, neighbours, effort)
        for who, site in (("server", None), ("site", run.largest))
    }


def mounted(attack: RowAttack, views: Mapping[str, Viewpoint]) -> AttackResult | Untried:
    counts, excuses = dict[str, Count](), dict[str, str]()
    for who, view in views.items():
        try:
            counts[who] = count = attack(view)
            log.info("%s, by the %s: %s of %s.", attack.title, who, f"{count.rebuilt:,}", f"{count.rows:,}")
        except NotTried as excuse:
            excuses[who] = str(excuse)
    if not counts:
        return Untried(title=attack.title, how=attack.how, why=excuses["server"])
    worst = max(counts, key=lambda who: counts[who].severity)
    words = {"title": attack.title, "how": attack.how, "unit": attack.unit, "view": worst}
    return AttackResult(**counts[worst].model_dump() | words, views=counts, not_tried=excuses)


def _memberships(views: Mapping[str, Viewpoint]) -> Iterator[tuple[str, MembershipResult | str]]:
    for who, view in views.items():
        try:
            yield who, membership(view)
        except NotTried as excuse:
            yield who, str(excuse)


def summary(
    job: Job, views: Mapping[str, Viewpoint], found: Mapping[RowAttack, AttackResult | Untried]
) -> AuditResult:
    server, tests = views["server"], dict(_memberships(views))
    run, tried = server.run, {a.name: own for a, own in found.items() if isinstance(own, AttackResult)}
    return AuditResult(
        verdict=verdict_of(list(tried.values())),
        rows=sum(len(own.samples) for own in run.final.sites.values()),
        others=len(run.others),
        control="test" if job.has_test else "held-back",
        attacks=tried,
        not_tried={attack.name: own for attack, own in found.items() if isinstance(own, Untried)},
        membership={who: test for who, test in tests.items() if not isinstance(test, str)},
        membership_not_tried=why if isinstance(why := tests["server"], str) else None,
        title=job.title,
        job_hash=job.hash,
        model=run.final.model,
        method=job.method.name,
        sites=len(run.rows),
        guarded=bool(run.privacy.get("guarded")),
        masked=bool(run.privacy.get("masked")),
        epsilon=job.privacy.epsilon,
        effort=server.effort,
        runs=1 + len(server.reruns),
    )


def _keep(run: Recording, path: Path) -> None:
    """Each step's model and mean gradient, with the rows that mark an attack on them."""
    if not (run.final.is_dense and (steps := by_step(run.final.sent))):
        log.warning("No %s was written: only the models linear and mlp have one, after some rounds.", VIEW)
        return
    population = run.final.population
    tensors = {
        "models": torch.stack([step.model for step in steps]),
        "sums": torch.stack([step.vector / step.weights.sum() for step in steps]),
        "rows": population.rows,
        "labels": population.labels,
        "others": population.others,
    }
    notes = {"format": "1", "shapes": json.dumps(run.final.shapes)}
    write_atomically(path, safetensors.torch.save({k: t.contiguous() for k, t in tensors.items()}, notes))
    log.warning("%s holds the rows themselves. Keep it as you keep the data.", path)
