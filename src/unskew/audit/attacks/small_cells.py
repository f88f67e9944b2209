"""Attacks on an analysis's small cells: by a table's margins, and by the sums of a fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unskew.analyses.fits.sums import Point
from unskew.analyses.results import ALL, MISSING, Frequencies, TableOne
from unskew.analyses.study import LEAST, CohortRows
from unskew.audit.attacks.isolation import TABLE, AnalysisAttack, OnOnePerson
from unskew.audit.finding import NotTried, judged
from unskew.audit.follow_ups import SECRET, FollowUps, Released, Victims
from unskew.base.rng import stream
from unskew.job import Job
from unskew.reports.audit_result import Count
from unskew.simulation.deal import deal

Cell = frozenset[tuple[str, str]]  # the level of each of one or two columns
Equation = tuple[dict[Cell, int], int]  # cells with their signs, and what they add up to

_MARGIN = 2 * LEAST  # people


class Corner(NamedTuple):
    """Two conditions, `a` and `b`, that many people meet and only the `row` meets both.

    Each comes with a second one, which halves everybody.
    """

    row: int
    a: tuple[str, str]
    b: tuple[str, str]
    in_a: int

    @classmethod
    def of(cls, victims: Victims, rng: np.random.Generator) -> Corner:
        (text, scores), found = victims.score(rng), []
        for up, right in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            x, y = up * scores, right * victims.secrets
            order = np.lexsort((-y, -x))
            for row in order[y[order] > np.append(-np.inf, np.maximum.accumulate(y[order])[:-1])].tolist():
                in_a, in_b = x >= x[row] - 1e-9, y >= y[row]
                sizes = int(in_a.sum()), int(in_b.sum())
                if (in_a & in_b).sum() == 1 and min(sizes) >= _MARGIN and max(sizes) < len(x) / 2 - _MARGIN:
                    found.append((row, _sides(text, x, row, up), _sides(SECRET, y, row, right), sizes[0]))
        if not found:
            raise NotTried("No two conditions were found that many people meet, and only one meets both.")
        return cls(*found[rng.integers(len(found))])


def _sides(text: str, values: np.ndarray, row: int, sign: int) -> tuple[str, str]:
    cuts = (
        (values[values < at - 1e-9].max(initial=at - 2) + at) / 2 for at in (values[row], np.median(values))
    )
    outer, half = (f"{text} {'>' if sign > 0 else '<'} {float(sign * cut)!r}" for cut in cuts)
    return outer, half


class Margins(AnalysisAttack):
    name, title, unit = "margins", "A withheld count, from a table's margins", "count"
    how = (
        "Solves the totals of a table's rows and columns for its counts of one to four. It tries the job's"
        " own table, and tables with a lone person that it asks for both ways round."
    )

    def __call__(self, job: Job, victims: Victims, tries: int) -> Count:
        tables: list[list[Released | None]] = []
        if job.analysis and job.analysis.name == "describe":
            tables.append([FollowUps(job, victims).play(deal(job))])
        for number in range(tries):
            corner, sites = (
                Corner.of(victims, stream(job.seed, "audit", self.name, number)),
                FollowUps(job, victims),
            )
            derive = {
                name: f"CASE WHEN {outer} THEN 'far' WHEN {half} THEN 'near' ELSE 'rest' END"
                for name, (outer, half) in (("a", corner.a), ("b", corner.b))
            }
            tables.append([sites.run(TABLE | {"by": by}, derive=derive, use=[*derive]) for by in derive])
        found = [is_solved for own in tables for is_solved in _small_cells([*filter(None, own)])]
        return judged(sum(found), max(len(found), tries), 0, len(found), sum(found), tolerated=0)


def _small_cells(releases: Sequence[Released]) -> Iterator[bool]:
    """For each count of one to four in these tables of the same people, whether it follows from them."""
    systems = defaultdict[frozenset[str], list[Equation]](list)
    for table in (own.finding for own in releases if isinstance(own.finding, TableOne)):
        for column in (
            name for name, own in table.groups[ALL].columns.items() if isinstance(own, Frequencies)
        ):
            systems[frozenset({column, table.by or ""})] += _equations(table, column)
    for equations in systems.values():
        cells = list({cell for terms, _ in equations for cell in terms})
        truths = np.array([_count(cell, releases[0].cohorts) for cell in cells])
        if (few := (truths > 0) & (truths < LEAST)).any():
            matrix = np.array([[terms.get(cell, 0) for cell in cells] for terms, _ in equations], float)
            inverse = np.linalg.pinv(matrix)
            is_right = np.abs(inverse @ [total for _, total in equations] - truths) < 1e-6
            yield from (is_right & (np.diag(inverse @ matrix) > 1 - 1e-6))[few].tolist()


def _equations(table: TableOne, column: str) -> Iterator[Equation]:
    by_level = defaultdict[str, dict[Cell, int]](dict)
    for name, group in (table.groups | table.ungrouped).items():
        own, within = group.columns[column], frozenset({(table.by or "", name)} if name != ALL else ())
        assert isinstance(own, Frequencies)
        counts = own.levels | {MISSING: own.missing}
        yield {within | {(column, level)}: 1 for level in counts}, group.rows
        for level, count in counts.items():
            by_level[level][cell := within | {(column, level)}] = 1 if within else -1
            yield from [] if count is None else [({cell: 1}, count)]
    yield from ((terms, 0) for terms in by_level.values() if table.by)


def _count(cell: Cell, cohorts: Sequence[CohortRows]) -> int:
    def has(rows: CohortRows, column: str, level: str) -> np.ndarray:
        levels = rows.study.levels(column)
        codes = rows.kept(("codes", column), lambda: rows.codes(column))
        return np.asarray(codes == (levels.index(level) if level in levels else -1))

    return sum(int(np.all([has(rows, *part) for part in cell], 0).sum()) for rows in cohorts)


class FitMatrix(OnOnePerson):
    name, title = "fit_matrix", "One person's entry in the sums of a fit"
    how = (
        "Asks for a regression with two terms that only one person has both of, and reads that person's value"
        " from the best estimate of the information matrix that the server can make."
    )

    def attempt(self, sites: FollowUps, rng: np.random.Generator) -> tuple[int, float | None]:
        row, a, b, in_a = Corner.of(sites.victims, rng)
        derive = {name: f"CASE WHEN {own[0]} THEN 'y' ELSE 'n' END" for name, own in (("a", a), ("b", b))}
        analysis = {"name": "glm", "family": "gaussian", "terms": ["a", f"b*{SECRET}"]}
        if not (released := sites.run(analysis, derive=derive, label="k0")):
            return row, None
        points = [own for own in released.opened if isinstance(own, Point)]
        regressors = points[0].query.limits.gate.design.regressors(released.cohorts[0].study)
        entry = np.mean([_information(own)[1, -1] for own in points])  # a, and b times the secret
        return row, float(entry * regressors[-1].scale + in_a * regressors[-1].centre)


def _information(point: Point) -> np.ndarray:
    """A scrambled matrix, times itself, is on average the square of the true one."""
    _, sizes, axes = np.linalg.svd(point.system[:, :-1])
    units = np.where(point.query.units > 0, point.query.units, np.inf)
    return np.asarray(axes.T * sizes @ axes / np.outer(units, units))
