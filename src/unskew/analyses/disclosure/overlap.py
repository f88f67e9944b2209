"""Whom an analysis covers, and that no earlier one can be subtracted from it to leave one to four people.

A cohort that is so near an earlier one is refused. If only the rows that gaps or groups leave are, a few more
people are left out at random, until the difference is five or more.
"""

from __future__ import annotations

from itertools import combinations, groupby
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from pydantic import Field

from unskew.analyses.disclosure.gates import FEW, UNDER_FIVE, Gate, Passed, Range, ask, require
from unskew.analyses.disclosure.releases import Cover, Keys, Kind, Release, recall, remember, remembered
from unskew.analyses.results import Flow, StudyRecord
from unskew.analyses.statistic import Sites, Statistic
from unskew.analyses.study import CohortRows, Ints, Mask, StudyContext
from unskew.data.names import name_key
from unskew.data.raw import distinct, mixed
from unskew.data.tables.history import OUTSIDE
from unskew.data.tables.outcomes.targets import UNLABELLED
from unskew.data.tables.views.view import branch_names
from unskew.errors import BadMessage, InputError

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

T = TypeVar("T")

MOST_THINNINGS = 12
_GO_ON = (
    "To go on, take the same people as before, or a cohort that differs by five or more; or set"
    " analysis.overlap = true, which each site's operator must approve (`unskew approve`, `join --accept`)."
)
THINNED = (
    "The rows that were left after gaps differed from an earlier analysis's by one to four people, who could"
    " have been found by subtraction. So a few more were left out at random. For all of them, set"
    " analysis.overlap = true, which each site's operator must approve."
)


class Selection(StudyRecord):
    """The rows that have every term, or one of the `groups` of `by`; less those that `thinning` draws."""

    groups: tuple[int, ...] = ()
    thinning: int = Field(0, ge=0, le=MOST_THINNINGS)

    def mask(self, cohort: CohortRows) -> Mask:
        study, rows = cohort.study, np.ones(len(cohort), bool)
        if study.analysis.by:
            rows = np.isin(_grouped(cohort, self.groups), self.groups)
        for name in study.analysis.columns if study.analysis.is_fit else ():
            rows &= cohort.filled(name)
        if self.thinning:  # by a secret that no run changes, so that the same job gets the same people
            share = 5 * 1.3**self.thinning / 2 ** round(np.log2(study.about_rows))
            seed = np.uint64(cohort.seat.common.seed(f"thinning {self.thinning}"))
            rows &= mixed(_people(cohort) ^ seed) / 2.0**64 >= share
        return rows

    def of(self, cohort: CohortRows) -> CohortRows:
        return cohort.kept(self, lambda: cohort.take(self.mask(cohort)))

    def places(self, rows: CohortRows) -> Ints:
        """For the selected rows, each one's place in `groups`; 0 if there are none."""
        if not rows.study.analysis.by:
            return np.zeros(len(rows), np.int64)
        return rows.kept("places", lambda: np.searchsorted(self.groups, _grouped(rows, self.groups)))

    def covers(self, study: StudyContext, run: str = "") -> list[Cover]:
        analysis = study.analysis
        used = tuple(sorted(map(name_key, (*analysis.columns, *study.data.target_columns))))
        kinds: list[tuple[Kind, tuple[str, ...]]] = [("cohort", ()), ("labelled", ())]
        if analysis.name != "cox":  # whose sums are over risk sets, and none over people
            kinds += [("rows", () if analysis.name == "describe" else used)] * (1 + len(self.groups))
        if analysis.name == "describe":
            kinds += [("column", (name_key(column.name),)) for column in study.schema.columns]
        kinds += [("branch", ())] * len(_conditions(study))
        return [Cover(run, place, *kind) for place, kind in enumerate(kinds)]

    def release(self, cohort: CohortRows) -> Release:
        """In the order of `covers`. Rows without a label are in the cohort alone."""
        study, rows, table = cohort.study, self.mask(cohort), cohort.table
        members = [np.ones(len(cohort), bool)] * 2
        if study.analysis.name != "cox":
            codes = _grouped(cohort, self.groups) if study.analysis.by else None
            members += [rows, *(rows & (codes == group) for group in self.groups)]
        if study.analysis.name == "describe":
            members += [rows & cohort.filled(column.name) for column in study.schema.columns]
        members += [table.branches()[name] for name in _conditions(study)]
        unlabelled = np.zeros((len(members), len(extra := table.unlabelled_keys())), bool)
        unlabelled[0] = True
        keys, groups = distinct(np.append(table.row_keys(), extra)), table.groups()
        people = keys if groups is None else np.append(groups, keys[len(groups) :])
        return Release(keys, people, np.hstack([members, unlabelled]), study.data.where or "")


def _grouped(rows: CohortRows, named: Sequence[int]) -> Ints:
    """The codes of `by`, with the levels that are not `named` counted as other."""
    codes, other = rows.codes(by := rows.study.analysis.by or ""), len(rows.study.levels(by)) - 2
    return np.where(np.isin(codes, named) | (codes > other), codes, other)


def _conditions(study: StudyContext) -> list[str]:
    """The branches that a condition makes. Those of a product or of a gap only follow the gaps."""
    names = branch_names(study.data) if study.data.derive else ()
    return [name for name in names if not name.endswith((" is not 0", ": no value"))]


def _people(cohort: CohortRows) -> Keys:
    groups = cohort.table.groups()
    return distinct(cohort.table.row_keys()) if groups is None else groups


class Levels(Gate):
    """Which levels of `by` have five people."""

    kind = "query.levels"
    analyses = ("describe", "kaplan-meier")

    named: tuple[int, ...]

    def barred(self, study: StudyContext) -> list[Range]:
        return [UNDER_FIVE] * len(study.levels(study.analysis.by or ""))

    def counts(self, cohort: CohortRows) -> Ints:
        by = cohort.study.analysis.by or ""
        return cohort.people_by(_grouped(cohort, self.named), len(cohort.study.levels(by)))


class Overlap(Gate):
    """Its cells: who is outside the cohort, left out, selected, and in each group; then the `pairs`."""

    kind = "query.overlap"
    reveals = (
        "which earlier analyses each site was in, and whether this one's people differ from theirs by one"
        " to four"
    )

    selection: Selection
    earlier: tuple[Cover, ...]

    def pairs(self, study: StudyContext) -> list[tuple[Cover, Cover]]:
        ours = () if study.analysis.overlap else self.selection.covers(study)
        own = [pair for pair in combinations(ours, 2) if pair[0].kind == pair[1].kind == "branch"]
        return own + [(new, old) for old in self.earlier for new in ours if new.subtracts(old)]

    def barred(self, study: StudyContext) -> list[Range]:
        return [FEW, FEW, *[UNDER_FIVE] * (1 + len(self.selection.groups)), *[FEW] * len(self.pairs(study))]

    def counts(self, cohort: CohortRows) -> list[int]:
        selection, rows = self.selection, self.selection.of(cohort)
        left_out = cohort.people(~selection.mask(cohort)) + cohort.table.dropped().get(UNLABELLED, 0)
        groups = rows.people_by(selection.places(rows), max(len(selection.groups), 1))
        found = [
            cohort.table.dropped().get(OUTSIDE, 0),
            left_out,
            rows.people(),
            *groups[: len(selection.groups)],
        ]
        taken = [cohort.table.branches()[name] for name in _conditions(cohort.study)]
        found += [
            cohort.people(a ^ b) for a, b in combinations(taken * (not cohort.study.analysis.overlap), 2)
        ]
        earlier = [pair for pair in self.pairs(cohort.study) if pair[1].run]
        for run, pairs in groupby(earlier, lambda pair: pair[1].run):
            ours = cohort.kept(("release", selection), lambda: selection.release(cohort))
            found += ours.distances(recall(cohort.seat.memory or {}, run), list(pairs))
        return found


class Covered(Statistic[T], Generic[T]):
    """A sum over the selected rows, which leaves a site only once `admit` has passed it."""

    clearance: Passed[Overlap]

    @property
    def selection(self) -> Selection:
        return self.clearance.gate.selection

    def rows(self, cohort: CohortRows) -> CohortRows:
        return self.selection.of(cohort)


def admit(statistic: Covered[Any], cohort: CohortRows) -> None:
    """At a site: check the server's proof against all that the site remembers, and remember this run too.

    A run that ends at its gates has released no figure, and is forgotten.
    """
    gate, seat, study = statistic.clearance.gate, cohort.seat, cohort.study
    require(statistic.clearance.checked(cohort)[2:])
    if seat.memory is None or isinstance(statistic, Gate):
        return

    def once() -> bool:
        assert seat.memory is not None
        if study.guarded and {c for c in remembered(seat.memory) if c.run != seat.run} - set(gate.earlier):
            raise BadMessage("the server has not compared the analysis with all of this site's earlier ones")
        release = cohort.kept(("release", gate.selection), lambda: gate.selection.release(cohort))
        remember(seat.memory, gate.selection.covers(study, seat.run), release)
        return True

    cohort.kept("remembered", once)


def clear(
    sites: Sites, earlier: Sequence[Cover], asking: Callable[[Sites, Overlap], Passed[Overlap]] = ask
) -> Passed[Overlap]:
    """Settle whom the analysis covers, or refuse it."""
    study, groups = sites.study, _groups(sites)
    sized = 3 + len(groups)
    for thinning in range(MOST_THINNINGS + 1):
        selection = Selection(groups=groups, thinning=thinning)
        passed = asking(sites, gate := Overlap(selection=selection, earlier=tuple(earlier)))
        if passed.cells[2:].all():
            return passed
        if not (thinning or passed.cells[2]):
            raise _refusal("fewer than five people meet data.where and have every column that it needs")
        failed = [
            pair for pair, fine in zip(gate.pairs(study), passed.cells[sized:], strict=True) if not fine
        ]
        if any("branch" in (new.kind, old.kind) for new, old in failed):
            raise _refusal(
                "a condition in data.derive takes one to four people more or fewer than another one, or than"
                " an earlier analysis's cohort or group, and they could be found by subtracting the two",
                _GO_ON,
            )
        if any(new.kind == "cohort" for new, _ in failed):
            break
    raise _refusal(
        "its people differ from those of an earlier analysis by one to four, who could be found by"
        " subtracting the two",
        _GO_ON,
    )


def _groups(sites: Sites) -> tuple[int, ...]:
    if not (by := sites.study.analysis.by):
        return ()
    passed = ask(sites, Levels(named=tuple(range(len(sites.study.levels(by)))))).cells
    if sites.study.analysis.name == "describe" and not passed[:-2].all():  # the rare ones may add up
        passed = ask(sites, Levels(named=tuple(np.flatnonzero(passed).tolist()))).cells
    if not passed[:-2].any():
        raise _refusal(f"no level of {by!r} has five people", "Choose another analysis.by.")
    return tuple(np.flatnonzero(passed if sites.study.analysis.name == "describe" else passed[:-2]).tolist())


def _refusal(problem: str, remedy: str = "") -> InputError:
    message = f"The analysis is refused: {problem}. {remedy}".strip()
    return InputError(message, public=message)


class Heads(NamedTuple):
    flow: Flow
    people: int
    groups: Ints  # the rows of each


class CohortHeadcount(Covered[Heads]):
    """The rows outside the cohort and left out, unless few; the selected people; and their rows by group."""

    kind = "query.headcount"
    reveals = (
        "the pooled number of rows that are analysed, by group, and of those left out unless they are one"
        " to four"
    )
    is_whole = True

    def shape(self, study: StudyContext) -> tuple[int, ...]:
        return (3 + max(len(self.selection.groups), 1),)

    def values(self, cohort: CohortRows) -> Ints:
        rows, dropped = self.rows(cohort), cohort.table.dropped()
        others = [dropped.get(OUTSIDE, 0), len(cohort) - len(rows) + dropped.get(UNLABELLED, 0)]
        groups = np.bincount(self.selection.places(rows), minlength=self.shape(cohort.study)[0] - 3)
        return np.array([*self.clearance.checked(cohort)[:2] * others, rows.people(), *groups], np.int64)

    def meaning(self, total: Ints, study: StudyContext) -> Heads:
        outside, left_out = (
            int(n) if fine else None for n, fine in zip(total[:2], self.clearance.cells, strict=False)
        )
        rows, thinned = int(total[3:].sum()), self.selection.thinning > 0
        eligible = None if left_out is None else rows + left_out
        flow = Flow(outside=outside, eligible=eligible, left_out=left_out, thinned=thinned, analysed=rows)
        return Heads(flow, int(total[2]), total[3:])
