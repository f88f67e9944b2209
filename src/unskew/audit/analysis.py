"""The audit of an analysis. Each attack is mounted again without the guard, where it has to succeed."""

from __future__ import annotations

import logging

from unskew.audit.attacks.isolation import AddedRow, AnalysisAttack, DerivedColumn, TwoCohorts
from unskew.audit.attacks.small_cells import FitMatrix, Margins
from unskew.audit.finding import NotTried
from unskew.audit.follow_ups import Victims
from unskew.audit.rehearsal import quietly
from unskew.job import Job
from unskew.reports.audit_result import AttackResult, AuditResult, Untried, verdict_of
from unskew.simulation.deal import Dealt, deal

log = logging.getLogger(__name__)

ATTACKS = (TwoCohorts(), DerivedColumn(), AddedRow(), Margins(), FitMatrix())

_TRIES = 3  # of each attack
_NO_CONTROL = (
    "On this data it fails even without the guard, so its failure under the guard would show nothing."
)


def audit_analysis(job: Job, effort: float) -> AuditResult:
    assert job.analysis
    dealt, tries = deal(job), max(1, round(_TRIES * effort))
    found = {attack.name: _mounted(attack, job, dealt, tries) for attack in ATTACKS}
    tried = {name: own for name, own in found.items() if isinstance(own, AttackResult)}
    rows = sum(map(len, dealt.sites.values()))
    return AuditResult(
        verdict=verdict_of(list(tried.values())),
        rows=rows,
        others=rows - 1,
        control="unguarded",
        attacks=tried,
        not_tried={name: own for name, own in found.items() if isinstance(own, Untried)},
        membership={},
        title=job.title,
        job_hash=job.hash,
        analysis=job.analysis.name,
        overlap=job.analysis.overlap,
        sites=len(dealt.sites),
        guarded=job.is_guarded,
        masked=len(dealt.sites) > 1,
        epsilon=None,
        effort=effort,
        runs=1,
    )


def _mounted(attack: AnalysisAttack, job: Job, dealt: Dealt, tries: int) -> AttackResult | Untried:
    try:
        with quietly():
            count = control = attack(job, victims := Victims.of(dealt), tries)
            if job.is_guarded:
                control = attack(job.with_overrides(["privacy.guard=false"]), victims, tries)
        if not (control.rebuilt or count.rebuilt):
            raise NotTried(_NO_CONTROL)
    except NotTried as excuse:
        return Untried(title=attack.title, how=attack.how, why=str(excuse))
    log.info("%s: %d of %d; without the guard, %d.", attack.title, count.rebuilt, count.rows, control.rebuilt)
    words = {"title": attack.title, "how": attack.how, "unit": attack.unit, "view": "server"}
    return AttackResult(
        **count.model_dump() | words, views={"server": count}, not_tried={}, unguarded=control
    )
