"""What goes on the page of an analysis's audit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from unskew.base.text import printable
from unskew.base.wording import counted
from unskew.reports.audit_result import AttackResult, AuditResult, Count

HEADERS = ("Attack", "As the job is", "Without the guard")


def content(audit: AuditResult) -> dict[str, Any]:
    ranked = sorted(audit.attacks.values(), key=lambda attack: attack.severity, reverse=True)
    return {
        "kind": "Privacy audit" + (f" of {printable(audit.title)}" if audit.title else ""),
        "title": headline(audit),
        "sentences": [*sentences(audit)],
        "verdict": audit.verdict,
        "tiles": [
            ("Rows in the cohort", f"{audit.rows:,}"),
            ("Sites", f"{audit.sites:,}"),
            ("Analysis", audit.analysis),
            ("The guard", "on" if audit.guarded else "off"),
            ("Near-identical cohorts", "allowed" if audit.overlap or not audit.guarded else "refused"),
        ],
        "warnings": [],
        "headers": HEADERS,
        "attacks": [(one.title, one.how, one.leaks, *cells(one)) for one in ranked],
        "untried": [(one.title, one.how, one.why) for one in audit.not_tried.values()],
        "audit": audit,
        "job": "",
    }


def headline(audit: AuditResult) -> str:
    if audit.verdict == "untried":
        return "No attack could be tried on this data"
    return (
        "No attack that was tried singled out a person"
        if audit.verdict == "none"
        else "People can be singled out"
    )


def sentences(audit: AuditResult) -> Iterator[str]:
    worst = max(audit.attacks.values(), key=lambda attack: attack.severity, default=None)
    if worst is None:
        yield "So this page is no evidence that the people are safe."
    elif not worst.beats_chance:
        yield f"Further jobs on this cohort went after single people in {counted(len(audit.attacks), 'way')}."
        yield "Each failed under the guard, and succeeded once the guard was turned off."
    else:
        yield f"The worst finding is “{worst.title}”, which recovered {cells(worst)[0]} that it went after."
        if not audit.guarded:
            yield "The job runs without the guard. Before you sign, ask for the guard and a new audit."
        elif audit.overlap:
            yield "The job sets analysis.overlap, which allows that. Approve it only if you mean to."
        else:
            yield "Do not sign for it as it is."


def cells(attack: AttackResult) -> tuple[str, str]:
    def shown(count: Count) -> str:
        is_people = attack.unit == "person" and count.rows != 1
        return f"{count.rebuilt:,} of " + (
            f"{count.rows:,} people" if is_people else counted(count.rows, attack.unit)
        )

    return shown(attack), shown(attack.unguarded or attack)
