"""audit.json. It holds counts and the attacks' own words, and nothing from the data."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from unskew.base.folders import FORMAT, read_json
from unskew.errors import InputError

AUDIT = "audit.json"


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Count(_Entry):
    """`rebuilt` of the `rows` that were attacked, and `by_chance` of `others` that no site trained on."""

    rebuilt: int
    rows: int
    by_chance: int
    others: int
    excess: float  # the share of the rows beyond chance
    beats_chance: bool
    leaks: bool

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return self.leaks, self.beats_chance, self.excess * self.rows


class AttackResult(Count):
    """The counts are those of the worst `view`: "server" or "site"."""

    title: str
    how: str
    unit: str
    view: str
    views: dict[str, Count]
    not_tried: dict[str, str]  # why not, from each of the other views
    unguarded: Count | None = None  # of an analysis: the same attack without the guard


def verdict_of(counts: list[AttackResult]) -> Literal["leaks", "few", "none", "untried"]:
    if any(count.leaks for count in counts):
        return "leaks"
    return "few" if any(count.beats_chance for count in counts) else "none" if counts else "untried"


class Untried(_Entry):
    title: str
    how: str
    why: str


class MembershipResult(_Entry):
    """`auc` is how often a row that was trained on has a lower loss than one of its class that was not.

    `by_chance` is what one test in twenty reaches once the two kinds are shuffled.
    """

    auc: float
    by_chance: float
    rows: int
    others: int


class AuditResult(_Entry):
    format: int = FORMAT
    verdict: Literal["leaks", "few", "none", "untried"]
    rows: int
    others: int
    control: Literal["held-back", "test", "unguarded"]  # what the others are, or for an analysis the control
    attacks: dict[str, AttackResult]
    not_tried: dict[str, Untried]
    membership: dict[str, MembershipResult]  # by view
    membership_not_tried: str | None = None
    title: str | None = None
    job_hash: str
    model: str | None = None
    method: str | None = None
    analysis: str | None = None  # in place of those two
    overlap: bool = False
    sites: int
    guarded: bool
    masked: bool
    epsilon: float | None
    effort: float
    runs: int

    @classmethod
    def read(cls, folder: Path) -> Self:
        if "attacks" not in (content := read_json(folder / AUDIT)):
            raise InputError(f"The audit in {folder} has not finished. Run `unskew audit` again.")
        return cls.model_validate(content)
