"""The sums over predictions. A fit's query carries them, or a trained model's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
from pydantic import ConfigDict, Field, TypeAdapter
from scipy import linalg

from unskew.analyses.disclosure.gates import UNDER_FIVE, UNDER_TWENTY
from unskew.analyses.results import StudyRecord
from unskew.analyses.spec import ValidationSpec
from unskew.analyses.study import ENOUGH, LEAST, Floats, Mask
from unskew.analyses.validation.predictions import Predictions
from unskew.analyses.validation.scheme import Scheme
from unskew.analyses.validation.scores import Ratio, ranking, refitted, transformed
from unskew.errors import BadMessage
from unskew.secagg.blind.thresholds import Thresholds

THRESHOLDS = np.append([0.01, 0.02, 0.03], np.arange(1, 20) / 20)  # of the risk


def disclosures(wanted: ValidationSpec) -> Iterator[str]:
    whose = "of everybody" + " and of each subgroup that has twenty people" * bool(wanted.subgroups)
    yield f"with noise, the pooled scores, calibration, and observed and expected outcomes {whose}"
    if wanted.new_site:
        yield (
            "weighted sums of the sites' own scores and calibration. With under about ten sites, these show"
            " each one's scores, but not whose they are"
        )


class GroupSizes(StudyRecord):
    """Blindly: whether everybody, and each subgroup, has twenty people and five of each outcome."""

    name: Literal["sizes"] = "sizes"

    def shape(self, scheme: Scheme) -> tuple[int, ...]:
        return (_thresholds(scheme).length,)

    def values(self, rows: Predictions) -> Floats:
        outcomes, seat = [True, *(rows.y == value for value in rows.scheme.outcomes)], rows.seat
        counts = [rows.people(group & outcome) for group in rows.columns["members"].T for outcome in outcomes]
        place = seat.roster.index(seat.name), len(seat.roster)
        return _thresholds(rows.scheme).share(counts, seat.shared(self.name), *place).astype(np.float64)

    @staticmethod
    def tickets(total: Floats, scheme: Scheme) -> tuple[int, ...]:
        return tuple(_thresholds(scheme).tickets(total.round().astype(np.int64)).tolist())


def _thresholds(scheme: Scheme) -> Thresholds:
    barred = [UNDER_TWENTY, *[UNDER_FIVE] * len(scheme.outcomes)] * scheme.groups
    return Thresholds.barring([(low, high * scheme.guarded) for low, high in barred])


class _OfGroups(StudyRecord):
    """Only of the groups for which the server has the `tickets` of `GroupSizes`."""

    tickets: tuple[int, ...]

    def passed(self, scheme: Scheme) -> Mask:
        return np.asarray(np.reshape(self.tickets, (scheme.groups, -1)).all(1))

    def groups(self, rows: Predictions) -> Iterator[tuple[int, Predictions]]:
        true = _thresholds(rows.scheme).true_tickets(rows.seat.shared("sizes")).tolist()
        pairs = zip(self.tickets, true, strict=False)
        if len(self.tickets) != len(true) or any(shown not in (0, right) for shown, right in pairs):
            raise BadMessage("the server has no proof that enough people stand behind a figure")
        groups = ((at, rows.of_group(at)) for at in np.flatnonzero(self.passed(rows.scheme)).tolist())
        return ((at, own) for at, own in groups if len(own))


class Performances(_OfGroups):
    """With noise: each group's rows, its score and its observed over expected. Then for everybody, of a
    model that tells two classes apart, the rows, outcomes and risks above each threshold.
    """

    name: Literal["performances"] = "performances"

    def shape(self, scheme: Scheme) -> tuple[int, ...]:
        return (11 * scheme.groups + 3 * len(THRESHOLDS) * (scheme.score == "auc"),)

    def values(self, rows: Predictions) -> Floats:
        (sums, noise), above = np.zeros((2, rows.scheme.groups, 11)), np.zeros((3, len(THRESHOLDS)))
        for at, own in self.groups(rows):
            sums[at] = len(own), *ranking(own), *Ratio.of(own, own.y, own.expected)
            noise[at] = 0.5 * np.abs(sums[at]) / len(own)  # half of what a row adds
            if rows.scheme.outcomes:
                sums[at, 1:6] *= _swell(own, sums[at])
                noise[at] = np.maximum(noise[at], _most_added(own))
            if at == 0:
                above = np.array([np.ones(len(own)), own.y, own.expected]) @ (
                    own.expected[:, None] > THRESHOLDS
                )
        size, passed = self.shape(rows.scheme)[0], self.passed(rows.scheme)
        noise[:, [0, 6]], spread = (
            np.maximum(noise[:, [0, 6]], passed[:, None]),
            np.full_like(above, passed[0]),
        )
        spread[2] *= np.append(THRESHOLDS[1:], 1)
        return rows.noised(np.append(sums, above)[:size], np.append(noise, spread)[:size])


def _swell(rows: Predictions, sums: Floats) -> float:
    """A factor for all five sums of a ranking. It hides an event in them, and leaves their ratio alone."""
    rarer = min(np.count_nonzero(rows.y == value) for value in rows.scheme.outcomes)
    return float(np.exp(rows.own_normal(sums, 1)[0] * rows.noise_part() / max(rarer, 2)))


def _most_added(rows: Predictions) -> Floats:
    """About what one event adds to each of a group's sums. For a rare outcome that is far above the mean."""
    is_count, risk = rows.scheme.score == "accuracy", 0.5 * float(rows.expected.max())
    return np.array([1, *([1] * 5 if is_count else [0.15, 0, 0, 0, 0]), 1, risk, 1, risk, 2 * risk**2])


class Line(StudyRecord):
    """A guess at a group's calibration: its intercept, and a line's `height` at `centre` and `slope`."""

    intercept: float
    height: float
    slope: float
    centre: float


class Calibrations(_OfGroups):
    """With noise, for each group that has a line: the score, the information, and the products of each
    person's score. The three coefficients are the line's, and one that the model lacks has zeros.
    """

    name: Literal["calibrations"] = "calibrations"
    lines: dict[int, Line]

    def shape(self, scheme: Scheme) -> tuple[int, ...]:
        return scheme.groups, 7, 3

    def values(self, rows: Predictions) -> Floats:
        sums, noise = np.zeros((2, *self.shape(rows.scheme)))
        for at, own in self.groups(rows):
            if at in self.lines:
                scores, information = _derivatives(own, self.lines[at])
                each = own.by_person(scores)
                sums[at] = np.vstack([scores.sum(0), information, each.T @ each])
                most, usual = np.abs(scores).max(0), np.sqrt(np.diag(information) / len(own))
                noise[at] = 0.5 * np.vstack([most, np.outer(usual, usual), np.outer(most, most)])
        return rows.noised(sums, noise)


def _derivatives(rows: Predictions, line: Line) -> tuple[Floats, Floats]:
    """Each row's score [rows, 3], and the information."""
    scheme, parts = rows.scheme, []
    if scheme.has_level:
        parts.append((rows.of_intercept(), [line.intercept]))
    if scheme.has_level and scheme.family != "cox":
        parts.append((rows.of_slope(line.centre), [line.height, line.slope]))
    else:
        parts.append((rows.of_slope(), [line.slope]))
    scores, information, used = np.zeros((len(rows), 3)), np.zeros((3, 3)), coefficients_of(scheme)
    with np.errstate(all="ignore"):
        scores[:, used] = np.hstack([own.row_scores(np.array(beta)) for own, beta in parts])
        blocks = (own.at(np.array(beta)).information for own, beta in parts)
        information[np.ix_(used, used)] = linalg.block_diag(*blocks)
    return np.nan_to_num(scores).clip(-1e4, 1e4), np.nan_to_num(information).clip(-1e12, 1e12)


def coefficients_of(scheme: Scheme) -> Mask:
    """Which of a line's intercept, height and slope the model has."""
    return np.array([scheme.has_level, scheme.has_level and scheme.family != "cox", True])


class SiteScores(StudyRecord):
    """For the score, the slope and the intercept: the sums over sites that REML needs at these variances."""

    name: Literal["site scores"] = "site scores"
    variances: tuple[float, float, float]

    def shape(self, scheme: Scheme) -> tuple[int, ...]:
        return 3, 7

    def values(self, rows: Predictions) -> Floats:
        if not rows.scheme.new_site:
            raise BadMessage("the server asked for the sites' own scores, which are no part of the job")
        sums = np.zeros(self.shape(rows.scheme))
        for row, found, between in zip(sums, _own_scores(rows), self.variances, strict=False):
            if found:
                y, w = found[0], 1 / max(found[1] + max(between, 0), 1e-7)
                row[:] = 1, w, w * y, w * y * y, w * w / 1e3, w * w * y / 1e3, w * w * y * y / 1e3
        return sums


def _own_scores(rows: Predictions) -> Iterator[tuple[float, float] | None]:
    """Each with its variance."""
    scheme, is_linear = rows.scheme, rows.scheme.family == "gaussian"
    if rows.people() >= ENOUGH and all(rows.people(rows.y == value) >= LEAST for value in scheme.outcomes):
        yield transformed(ranking(rows), bool(scheme.outcomes))
        yield refitted(rows, rows.of_slope(), 1.0, is_linear)
        yield refitted(rows, rows.of_intercept(), 0.0, is_linear) if scheme.has_level else None


Measure = Annotated[GroupSizes | Performances | Calibrations | SiteScores, Field(discriminator="name")]
MEASURE: TypeAdapter[Measure] = TypeAdapter(Measure, config=ConfigDict(defer_build=True))
