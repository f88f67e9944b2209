"""What goes on an audit's page, for a data protection officer: the worst finding first."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unskew.base.text import printable
from unskew.base.wording import counted, percent
from unskew.reports.audit_result import AttackResult, AuditResult, Count, MembershipResult

_WHO = {"server": "the server", "site": "the largest site"}
_FEW_OTHERS = 100
_STRONG = 0.6  # an AUC of membership from which it is worth a warning


def content(folder: Path) -> dict[str, Any]:
    audit = AuditResult.read(folder)
    ranked = sorted(audit.attacks.values(), key=lambda attack: attack.severity, reverse=True)
    untried = [(one.title, one.how, one.why) for one in audit.not_tried.values()]
    return {
        "kind": "Privacy audit" + (f" of {printable(audit.title)}" if audit.title else ""),
        "title": headline(audit),
        "sentences": [*sentences(audit)],
        "verdict": audit.verdict,
        "tiles": _tiles(audit),
        "warnings": [*_warnings(audit)],
        "attacks": [(one.title, one.how, [cell(one, who) for who in _WHO]) for one in ranked],
        "untried": untried,
        "membership": [*_membership(audit)],
        "audit": audit,
        "job": "",
    }


def headline(audit: AuditResult) -> str:
    return {
        "leaks": "This job gives people's data away",
        "few": "A few rows can be rebuilt",
        "none": "No attack that was tried rebuilt a row beyond chance",
        "untried": "No attack on rows could be tried on this job",
    }[audit.verdict]


def _share(count: Count, unit: str) -> str:
    return f"{count.rebuilt:,} of {_counted(count.rows, unit)}"


def _counted(number: int, unit: str) -> str:
    return f"{number:,} people" if unit == "person" and number != 1 else counted(number, unit)


def sentences(audit: AuditResult) -> Iterator[str]:
    worst = max(audit.attacks.values(), key=lambda attack: attack.severity, default=None)
    if worst is None:
        yield "So this page is no evidence that the rows are safe."
    elif not worst.beats_chance:
        yield f"The job was run on your data, and attacked in {counted(len(audit.attacks), 'way')}."
        yield "On the rows that were trained on, none did better than luck can explain."
    else:
        yield (
            f"The worst finding is “{worst.title}”: {_WHO[worst.view]} recovered data of"
            f" {_share(worst, worst.unit)} that it went after. By chance, the same guesses fit"
            f" a row that no site used {counted(worst.by_chance, 'time')} in {worst.others:,}."
        )
        yield _remedy(audit)


def _remedy(audit: AuditResult) -> str:
    if not audit.guarded and audit.epsilon is None:
        return "The job runs without the guard. Before you sign, ask for the guard and a new audit."
    if audit.verdict == "few":
        return "That is at most one row in a hundred. If that is too many, ask for privacy.epsilon."
    return "Do not sign for it as it is. Ask for privacy.epsilon, or a smaller one, and for a new audit."


def cell(attack: AttackResult, who: str) -> tuple[str, str, str]:
    """Its state, its figure and a remark."""
    if (count := attack.views.get(who)) is None:
        return "untried", "Not tried", attack.not_tried[who]
    state = "leaks" if count.leaks else "few" if count.beats_chance else "none"
    return state, _share(count, attack.unit), f"By chance: {count.by_chance:,} of {count.others:,}"


def _tiles(audit: AuditResult) -> list[tuple[str, str]]:
    return [
        ("Rows trained on", f"{audit.rows:,}"),
        ("Sites", f"{audit.sites:,}"),
        ("Model and method", printable(f"{audit.model}, {audit.method}")),
        ("The guard", "on" if audit.guarded else "off"),
        ("Updates", "masked" if audit.masked else "seen singly"),
        ("Proof (ε)", "none" if audit.epsilon is None else f"{audit.epsilon:g}"),
    ]


def _warnings(audit: AuditResult) -> Iterator[str]:
    if not audit.attacks.keys() & {"gradient_matching", "histograms", "secret_gradient"}:
        yield "The strongest attacks could not be tried on this job, so a clean result says little."
    if audit.others < _FEW_OTHERS:
        yield f"Only {counted(audit.others, 'row')} show what chance does, so a small leak may pass for luck."
    if audit.effort < 1:
        yield f"The attacks had only {audit.effort:.0%} of their usual effort."
    if any(test.auc > max(_STRONG, test.by_chance) for test in audit.membership.values()):
        yield "The finished model shows fairly well who was in its training data; see below."


def _membership(audit: AuditResult) -> Iterator[str]:
    if not audit.membership:
        yield f"Not tried. {audit.membership_not_tried}"
        return
    test: MembershipResult = max(audit.membership.values(), key=lambda own: own.auc - own.by_chance)
    yield (
        "Someone who has the finished model and two people's records, of which only one was trained on, picks"
        f" the right one {percent(test.auc)} of the time. A coin gets 50%, and luck can reach"
        f" {percent(test.by_chance)} with this many rows."
    )
    yield "So this test tells them apart." if test.auc > test.by_chance else "So this test shows nothing."
    if audit.control == "test":
        yield "The other rows are the job's test set. If that differs in kind, the figure is too high."
