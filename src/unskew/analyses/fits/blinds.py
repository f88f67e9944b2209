"""How the server solves with a pooled matrix that it must not see.

An entry of the information can be one person's: the only one who has two rare levels. At several steps, that
entry would give their whole row. So the sites multiply each system of equations by a random matrix, which
they all know and the server does not. That leaves its solution as it is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import linalg

from unskew.analyses.fits.design import Regressor
from unskew.analyses.fits.likelihoods import Derivatives
from unskew.analyses.study import CohortRows, Floats, Mask

_VEIL = 30.0  # on the entries of an inverse that are not to be read, where its diagonal is about 1
_BLUR = 0.03  # of a figure, as a share
_MADE_UP_ROWS = 60  # for each regressor, over all sites
_PEOPLE = 4.0  # whose worth of noise they put on an entry, at the most
_FLOOR = 2.0  # people, whose worth of noise is besides on each entry that joins two terms
_PAD = 1e4  # on each entry of a matrix that the server only passes on
_LEAST_APART = 0.2  # the least eigenvalue of a noised matrix, once each term's own block is the identity


class Frame(NamedTuple):
    """The `live` regressors, in `units` that give each about 1 of information.

    Of their covariance the server reads what is `shown` along the `axes`: each term's own block. An axis,
    times its length, turns the coefficients into one in the units of the data.
    """

    live: Mask
    units: Floats
    axes: Floats
    lengths: Floats
    shown: Mask

    @classmethod
    def of(cls, regressors: Sequence[Regressor], units: Floats) -> Frame:
        """A regressor whose unit is 0 repeats earlier ones."""
        kept = [own for own, unit in zip(regressors, units, strict=True) if unit]
        axes = np.diag([1 / own.scale for own in kept])
        if not kept[0].pieces:
            axes[1:, 0] = [-own.centre / own.scale for own in kept[1:]]
        lengths = np.linalg.norm(axes := axes * units[units > 0, None], axis=0)
        return cls(units > 0, units[units > 0], axes / lengths, lengths, _in_one_term(kept))

    def scaled(self, matrix: Floats) -> Floats:
        return np.asarray(matrix[np.ix_(self.live, self.live)] * np.outer(self.units, self.units))

    def corner(self, system: Floats) -> Floats:
        """At the server, from the total of `Blinds.corner`. Zero where it is not shown."""
        size = len(self.units)
        return np.asarray(self.axes.T @ solved(system[:, :-size], system[:, -size:])[-size:] * self.shown)


class Blinds(NamedTuple):
    """A site's, for the one query that `purpose` names. With two queries' alike, both could be undone."""

    cohort: CohortRows
    purpose: str

    def system(self, matrix: Floats, right: Floats) -> Floats:
        """Its total gives the solution for the pooled `matrix` and `right` sides."""
        return self._mixer("system", len(matrix)) @ np.column_stack([matrix, right])

    def corner(self, matrix: Floats, frame: Frame) -> Floats:
        """Its total gives what the frame shows of the last block of the pooled matrix's inverse."""
        size, axis = len(frame.units), frame.axes[:, 0]
        veil = _VEIL * self.cohort.study.guarded * self._normal("veil", len(matrix), size)
        veil[-size:] *= ~frame.shown
        veil[-size:, 0] -= axis * (axis @ veil[-size:, 0])
        right = matrix @ veil
        right[-size:] += frame.axes / len(self.cohort.seat.roster)
        return np.asarray(self._mixer("corner", len(matrix)) @ np.hstack([matrix, right]))

    def form(self, matrix: Floats, vectors: Floats) -> Floats:
        """Its total gives the pooled `vectors`' products under the pooled matrix's inverse."""
        mixer = self._mixer("form", len(matrix))
        return np.asarray(mixer @ np.column_stack([matrix @ mixer.T, vectors]))

    def blurred(self, values: Floats) -> Floats:
        """A little off. Beside a small fit's errors, the exact diagonal would give the whole matrix."""
        blur = _BLUR * self.cohort.study.guarded * self._normal("blur", 1, len(values))[0]
        return np.asarray(values * np.exp(blur))

    def pad(self, size: int) -> Floats:
        return _PAD * self.cohort.study.guarded * self._normal("pad", size, size)

    def _mixer(self, name: str, size: int) -> Floats:
        if not self.cohort.study.guarded:
            return np.eye(size)
        # One factor lasts for the run, so that averaging over the steps does not take it away.
        lasting = next(
            own for own in Blinds(self.cohort, "run")._drawn("mixer", size) if np.linalg.cond(own) < 10 * size
        )
        drawn = (own @ lasting for own in self._drawn(name, size))
        return next(own for own in drawn if np.linalg.cond(own) < 30 * size**1.5)

    def _drawn(self, name: str, size: int) -> Iterator[Floats]:
        return (self._normal(f"{name} {attempt}", size, size) / math.sqrt(size) for attempt in count())

    def _normal(self, name: str, rows: int, columns: int) -> Floats:
        return self.cohort.seat.shared(self.purpose).normal(name, rows * columns).reshape(rows, columns)


def solved(matrix: Floats, right: Floats) -> Floats:
    lengths = np.linalg.norm(matrix, axis=0).clip(min=1e-150)
    return np.asarray((linalg.lstsq(matrix / lengths, right, 1e-15)[0].T / lengths).T)


def form_of(total: Floats) -> Floats:
    """At the server, from the total of `Blinds.form`."""
    vectors = total[:, len(total) :]
    return vectors.T @ solved(total[:, : len(total)], vectors)


def sketch(own: Derivatives, x: Floats, rows: CohortRows, regressors: Sequence[Regressor]) -> Floats:
    """A site's information, with a part of it swapped for that of made-up rows.

    In a direction where it has little, that is all of it. Elsewhere it is what makes a few people's noise.
    The draws follow from the regressors `x`, so the same fit of the same rows gets the same again.
    """
    if not (rows.study.guarded and (information := own.information).any()):
        return own.information
    size, person, share = (
        len(information),
        float(own.weights.mean()),
        min(len(rows) / rows.study.about_rows, 1),
    )
    number = math.ceil(_MADE_UP_ROWS * size * share)
    drawn = rows.own_normal(x, (1 + size + number) * size).reshape(-1, size)
    on_means, on_entries, made_up = drawn[0], np.triu(drawn[1 : 1 + size], 1), drawn[1 + size :]
    means, part = _means(information, regressors), rows.noise_part()
    spread, axes = np.linalg.eigh(rest := information - np.outer(means, means))
    if not regressors[0].pieces:
        # A level that this site lacks must stay 0, or no other site would be alone with it.
        means = means + on_means * part * (np.diag(information) > 0) * 2 * math.sqrt(person / len(rows))
    root = axes * np.sqrt(spread.clip(0, _PEOPLE * person * share * math.sqrt(_MADE_UP_ROWS * size))) @ axes.T
    stray = made_up.T @ made_up / number - np.eye(size)
    apart = x - np.median(x, axis=0)
    reach = np.sqrt(np.square(apart).sum(0) / np.count_nonzero(apart, axis=0).clip(min=1))
    floor = _FLOOR * person * part * np.outer(reach, reach) * ~_in_one_term(regressors)
    return np.asarray(
        np.outer(means, means) + rest + root @ stray @ root + floor * (on_entries + on_entries.T)
    )


def steadied(sketches: Floats, regressors: Sequence[Regressor]) -> Floats:
    """A sum of sketches in which noise cannot make two terms seem to repeat each other."""
    means = _means(sketches, regressors)
    rest = sketches - np.outer(means, means)
    sizes, axes = np.linalg.eigh(rest * _in_one_term(regressors))
    is_real = sizes > 1e-11 * np.diag(sketches).max(initial=1)
    roots, axes = np.sqrt(sizes[is_real]), axes[:, is_real]
    spread, turn = np.linalg.eigh((axes / roots).T @ rest @ (axes / roots))
    root = axes * roots @ turn * np.sqrt(spread.clip(min=_LEAST_APART))
    return np.asarray(np.outer(means, means) + root @ root.T)


def _means(information: Floats, regressors: Sequence[Regressor]) -> Floats:
    """Times themselves, they are the part of the information that an intercept explains."""
    has_intercept = not regressors[0].pieces and information[0, 0] > 0
    return information[0] / math.sqrt(information[0, 0]) if has_intercept else np.zeros(len(information))


def _in_one_term(regressors: Sequence[Regressor]) -> Mask:
    terms = np.array([own.term for own in regressors])
    return np.asarray(terms[:, None] == terms)
