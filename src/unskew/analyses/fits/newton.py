"""Newton's method, at a server that can solve with the pooled information but not read it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unskew.analyses.fits.blinds import solved
from unskew.analyses.fits.design import Regressor
from unskew.analyses.fits.sums import NewtonStep, Point
from unskew.analyses.statistic import Sites
from unskew.analyses.study import Floats, Mask, StudyContext
from unskew.base.text import listed
from unskew.errors import InputError

MOST_STEPS = 40
_NEAR = 0.02  # a move so short that the one after it may be nothing


def maximise(sites: Sites, first: NewtonStep, regressors: Sequence[Regressor]) -> tuple[Floats, Point]:
    """The maximum, and the last point, a hair from it. A coefficient that repeats earlier ones stays at 0."""
    point = sites.sum(first)
    live, beta = _start(point, regressors)
    is_indicator, is_linear = [own.is_indicator for own in regressors], sites.study.family == "gaussian"
    step, lagging, damped, gain = np.zeros(len(live)), live & False, 1.0, np.inf
    last: tuple[Floats, Point] | None = None
    for _ in range(MOST_STEPS):
        before, step = step, _solution(point, live, score := point.system[:, -1])
        is_nothing = np.linalg.norm(step[live] / point.query.units[live]) * np.linalg.norm(score) < 1e-15
        if point.covariance and (is_nothing or np.abs(step).max() < 1e-7):
            return beta + step, point
        # Towards infinity the steps stay as long as they were, while what they gain dwindles.
        runaway = (np.abs(step) > 0.3) & (np.abs(step) > 0.6 * np.abs(before)) & (gain < 0.15)
        if (runaway & lagging).any() and damped == 1:
            raise _separated([regressors[at] for at in np.flatnonzero(runaway).tolist()], sites.study)
        reach = 1.0 if is_linear else min(1.0, 4 / np.abs(step[is_indicator]).max(initial=1.0))
        move = _bent(step, point, *last) if last and damped == reach == 1 else damped * reach * step
        fields = {"beta": beta + move, "units": live / np.sqrt(point.diagonal.clip(min=1e-12))}
        fields["may_be_last"] = bool(is_linear or is_nothing or np.abs(move).max() < _NEAR)
        tried = sites.sum(first.model_copy(update=fields))
        if tried.declined or tried.deviance > point.deviance + 1e-9 * (1 + abs(point.deviance)):
            damped /= 3
        else:
            gain, last = point.deviance - tried.deviance, (move, point)
            beta, point, damped, lagging = beta + move, tried, 1.0, runaway
    raise _stopped(
        "it does not converge. One or two people may carry it at some site: look for values far from all"
        " others, or for terms that nearly separate the outcomes."
    )


def _start(point: Point, regressors: Sequence[Regressor]) -> tuple[Mask, Floats]:
    """Which coefficients can be estimated, and the same predictors by those alone."""
    if point.declined:
        raise _stopped(
            "a site could not take its first step. Check the terms for values far from all others."
        )
    live, beta = _independent(point), point.query.beta
    if not live[[bool(own.pieces) for own in regressors]].any():
        names = listed(own.name for own in regressors if own.pieces)
        raise _stopped(
            f"nothing can be estimated, since {names or 'each term'} is constant within every site."
        )
    return live, beta * live + _solution(point, live, point.system[:, :-1] @ (beta * ~live))


def _solution(point: Point, live: Mask, right: Floats) -> Floats:
    found = np.zeros(len(live))
    found[live] = solved(point.system[:, :-1][:, live], right)
    return found * point.query.units


def _bent(step: Floats, point: Point, moved: Floats, last: Point) -> Floats:
    """Newton's step, if each coefficient's information goes on changing exponentially, as since `last`.

    That saves an exchange or two, most of all for a rare level with a large effect.
    """
    share = np.divide(step, moved, out=np.zeros(len(step)), where=np.abs(step) < np.abs(moved))
    now, before = (own.diagonal.clip(min=1e-12) for own in (point, last))
    change = (np.log(now / before) * share).clip(-0.6, 0.6)
    return np.asarray(step * np.divide(np.log1p(change), change, out=np.ones(len(step)), where=change != 0))


def _independent(point: Point) -> Mask:
    """Which regressors are not, to within rounding, sums of earlier ones. Their columns are so alike."""
    rest, own = point.system[:, :-1].copy(), point.diagonal
    live, lengths = own > 1e-11 * max(own.max(initial=0), 1), np.linalg.norm(rest, axis=0)
    for index, column in enumerate(rest.T):
        length = np.linalg.norm(column)
        live[index] &= length > 1e-10 * lengths[index] + 1e-14 * lengths.max()
        if live[index]:
            rest -= np.outer(axis := column / length, axis @ rest)
    return live


def _separated(regressors: Sequence[Regressor], study: StudyContext) -> InputError:
    names = listed(own.name for own in regressors if own.pieces)
    return _stopped(
        f"there is separation. By {names}, {study.outcome} can be told for certain in some rows, so the"
        " estimate is infinite. Merge such levels in data.derive, or leave the term out."
    )


def _stopped(problem: str) -> InputError:
    return InputError(message := f"The fit has stopped: {problem}", public=message)
