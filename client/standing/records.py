"""What a standing site's folder and ledger say of its past: what it has spent, and what it has sent."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from unskew.client.ledger import Entry, Ledger, Unreadable, total
from unskew.client.policy import Policy
from unskew.errors import InputError
from unskew.job import Job
from unskew.protos.parcels import is_key

LOG = "audit.jsonl"


@dataclass(frozen=True)
class SpentBudget:
    """For each row, or for each value of the policy's `group`."""

    entries: tuple[Entry, ...]
    limit: float | None
    group: str | None

    @classmethod
    def under(cls, policy: Policy) -> SpentBudget:
        rules = policy.rules
        try:
            entries = Ledger(Path(rules.ledger)).entries() if policy.file else []
        except Unreadable as fault:
            raise InputError(f"The ledger {rules.ledger} {fault}. Restore it from a backup.") from None
        return cls(tuple(entries), rules.epsilon, rules.group)

    @property
    def epsilon(self) -> float:
        return total(self.entries, self.group).epsilon

    def cost_of(self, job: Job) -> float:
        return Entry.of(job, "").cost(self.group).epsilon


@dataclass
class Sent:
    """One audit log, added up by the kind of message."""

    messages: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)
    first: str = ""
    last: str = ""
    torn: int = 0  # lines that cannot be read

    @classmethod
    def by(cls, folder: Path) -> Sent:
        sent = cls()
        with suppress(FileNotFoundError), (folder / LOG).open("rb") as lines:
            for line in lines:
                sent._add(line)
        return sent

    def _add(self, line: bytes) -> None:
        try:
            entry = json.loads(line)
            kind, size, time = str(entry["kind"]), int(entry["bytes"]), str(entry["time"])
        except (ValueError, KeyError, TypeError):
            self.torn += 1
            return
        self.messages[kind] += 1
        self.sizes[kind] += size
        self.first, self.last = self.first or time, time


def runs_in(out: Path) -> list[str]:
    """The keys of the runs of which the site has sent anything, the latest first."""
    return [key for _, key in sorted(_logs(out), reverse=True) if is_key(key)]


def _logs(out: Path) -> Iterator[tuple[float, str]]:
    for path in out.glob(f"*/{LOG}"):
        yield path.stat().st_mtime, path.parent.name
    for path in out.glob(f"*/runs/*/{LOG}"):
        yield path.stat().st_mtime, f"{path.parents[2].name}.{path.parent.name}"
