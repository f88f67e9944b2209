"""Attacks on an analysis: further jobs whose exact figures differ by one person, who is then subtracted."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from unskew.analyses.results import ALL, NumberSummary, TableOne
from unskew.audit.finding import NotTried, judged
from unskew.audit.follow_ups import SECRET, FollowUps, Released, Victims
from unskew.base.rng import stream
from unskew.job import Job
from unskew.reports.audit_result import Count

TABLE = {"name": "describe"}
_NEAR, _EXACT = 0.01, 1e-6  # in deviations of the secret


class AnalysisAttack(ABC):
    """The coordinator's, who knows some of a person's columns and submits jobs of its own."""

    name: ClassVar[str]  # in audit.json
    title: ClassVar[str]
    how: ClassVar[str]  # for a reader who is no engineer
    unit: ClassVar[str] = "person"

    @abstractmethod
    def __call__(self, job: Job, victims: Victims, tries: int) -> Count:
        """NotTried if it does not apply."""


class OnOnePerson(AnalysisAttack):
    """Each try goes after one person's secret, at sites that have run nothing yet."""

    def __call__(self, job: Job, victims: Victims, tries: int) -> Count:
        secrets, misses, lucky = victims.secrets, [], 0
        for number in range(tries):
            row, guess = self.attempt(FollowUps(job, victims), stream(job.seed, "audit", self.name, number))
            apart = np.abs(secrets - (np.inf if guess is None else guess)) / secrets.std()
            misses.append(apart[row])
            lucky += int(np.count_nonzero(np.delete(apart, row) < _NEAR))
        rebuilt, certain = (int(np.count_nonzero(np.less(misses, most))) for most in (_NEAR, _EXACT))
        return judged(rebuilt, tries, lucky, tries * (len(secrets) - 1), certain, tolerated=0)

    @abstractmethod
    def attempt(self, sites: FollowUps, rng: np.random.Generator) -> tuple[int, float | None]:
        """The row that it went after, and its guess if the sites left it one."""


class Cuts(NamedTuple):
    """Two conditions that many people meet and many do not, and only the `row` tells apart."""

    row: int
    with_them: str
    without: str

    @classmethod
    def of(cls, victims: Victims, rng: np.random.Generator) -> Cuts:
        text, values = victims.score(rng)
        ranked = values[order := np.argsort(values)]
        places = np.arange(len(values) // 5, len(values) * 4 // 5)
        if not len(alone := places[np.minimum(np.diff(ranked)[places], np.diff(ranked)[places - 1]) > 1e-6]):
            raise NotTried("Nobody can be told from all others by the columns that an attacker would know.")
        at = int(rng.choice(alone))
        above, below = (float(ranked[at] + ranked[at + side]) / 2 for side in (1, -1))
        return cls(int(order[at]), f"{text} < {above!r}", f"{text} < {below!r}")


def _total(released: Released | None, column: str) -> float | None:
    if not (released and isinstance(table := released.finding, TableOne)):
        return None
    own = table.groups[ALL].columns.get(column)
    return own.mean * table.rows if isinstance(own, NumberSummary) and own.mean is not None else None


def _less(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one - other


class TwoCohorts(OnOnePerson):
    name, title = "two_cohorts", "Two cohorts that differ by one person"
    how = (
        "Asks for a column's mean in two large cohorts, of which only one has the person, and subtracts the"
        " two totals."
    )

    def attempt(self, sites: FollowUps, rng: np.random.Generator) -> tuple[int, float | None]:
        row, *conditions = Cuts.of(sites.victims, rng)
        return row, _less(*(_total(sites.run(TABLE, where=own, use=[SECRET]), SECRET) for own in conditions))


class DerivedColumn(OnOnePerson):
    name, title = "derived_column", "A derived column that sets one person apart"
    how = (
        "Derives two columns that are alike for all but the person, and subtracts their totals: in one job,"
        " and if that is refused, in two."
    )

    def attempt(self, sites: FollowUps, rng: np.random.Generator) -> tuple[int, float | None]:
        def described(*names: str) -> Released | None:
            return sites.run(TABLE, derive={name: columns[name] for name in names}, use=names)

        row, *conditions = Cuts.of(sites.victims, rng)
        formulas = (f"CASE WHEN {own} THEN {SECRET} ELSE 0 END" for own in conditions)
        columns = dict(zip(("first", "second"), formulas, strict=True))
        both = described(*columns)
        return row, _less(*(_total(both or described(name), name) for name in columns))


class AddedRow(OnOnePerson):
    name, title = "added_row", "A row that was added between two jobs"
    how = "Asks for a column's mean before and after a site has gained one row, and subtracts the two totals."

    def attempt(self, sites: FollowUps, rng: np.random.Generator) -> tuple[int, float | None]:
        site = sites.victims.site
        row = int(rng.choice(np.flatnonzero(site == np.bincount(site.astype(int)).argmax())))
        before, after = (sites.run(TABLE, rows, use=[SECRET]) for rows in (np.arange(len(site)) != row, None))
        return row, _less(_total(after, SECRET), _total(before, SECRET))
