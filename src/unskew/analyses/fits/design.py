"""From the terms to the columns of the design matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from unskew.analyses.results import INTERCEPT, StudyRecord
from unskew.analyses.study import CohortRows, Floats, StudyContext
from unskew.analyses.terms import Factor, Term, columns_of, title
from unskew.data.schema import CategoryColumn
from unskew.errors import BadMessage


class Piece(NamedTuple):
    """A number, an indicator of one `level`, or with `knots` the spline's function that starts at `first`."""

    column: str
    level: int | None = None
    knots: tuple[float, ...] = ()
    first: int = 0

    def of(self, rows: CohortRows) -> Floats:
        if self.level is not None:
            codes = rows.kept(("codes", self.column), lambda: rows.codes(self.column))
            return np.asarray(codes == self.level, np.float64)
        numbers = rows.numbers(self.column)
        return spline(numbers, self.knots[self.first], self.knots) if self.knots else numbers


def spline(x: Any, start: Any, knots: tuple[Any, ...]) -> Any:
    """Of an array or a tensor: Harrell's restricted cubic, which is straight beyond the outer knots."""
    *_, before, last = knots

    def cubed(knot: Any) -> Any:
        return ((x - knot) / (last - knots[0])).clip(min=0) ** 3

    tails = cubed(before) * (last - start) - cubed(last) * (before - start)
    return (cubed(start) - tails / (last - before)) * (last - knots[0])


class Regressor(NamedTuple):
    """A column of the design: the product of `pieces`. The fit works on (product - centre) / scale."""

    name: str
    term: str
    pieces: tuple[Piece, ...] = ()
    centre: float = 0.0
    scale: float = 1.0

    @property
    def is_indicator(self) -> bool:
        return bool(self.pieces) and all(piece.level is not None for piece in self.pieces)

    def of(self, rows: CohortRows) -> Floats:
        return math.prod((piece.of(rows) for piece in self.pieces), start=np.ones(len(rows)))


class FitDesign(StudyRecord):
    """By column, the codes of the `levels` in use, the reference first. By `knots_key`, a spline's knots."""

    levels: dict[str, tuple[int, ...]]
    knots: dict[str, tuple[float, ...]]

    def regressors(self, study: StudyContext) -> list[Regressor]:
        terms = study.analysis.parsed
        found = [Regressor(INTERCEPT, INTERCEPT)] * has_intercept(study)
        for term in terms:
            choices = [list(self._pieces(factor, term, study)) for factor in term]
            found += [_regressor(term, chosen, study) for chosen in product(*choices)]
        return found

    def matrix(self, rows: CohortRows) -> Floats:
        """[rows, regressors], standardised."""

        def built() -> Floats:
            regressors = self.regressors(rows.study)
            matrix = np.empty((len(rows), len(regressors)), order="F")
            for column, own in zip(matrix.T, regressors, strict=True):
                column[:] = (own.of(rows) - own.centre) / own.scale
            return matrix

        return rows.kept(self.model_dump_json(), built)

    def _pieces(self, factor: Factor, term: Term, study: StudyContext) -> Iterator[tuple[str, Piece]]:
        column = study.column(factor.column)
        if factor.knots:
            knots = self.knots.get(knots_key(factor), ())
            if not 3 <= len(knots) <= factor.knots or (np.diff(knots) <= 0).any():
                raise BadMessage("a spline's knots do not fit its term")
            yield f"{factor}[1]", Piece(column.name)
            for first in range(len(knots) - 2):
                yield f"{factor}[{first + 2}]", Piece(column.name, None, knots, first)
        elif isinstance(column, CategoryColumn):
            names, codes = study.levels(column.name), self.levels.get(column.name, ())
            if not all(0 <= code < len(names) - 1 for code in codes):
                raise BadMessage("a term has a level that the census lacks")
            # As in R, the reference needs a column only if the rest of the term is not in the model itself.
            rest = columns_of(term) - columns_of((factor,))
            has_rest = not rest or rest in map(columns_of, study.analysis.parsed)
            for code in codes[has_rest:]:
                yield f"{factor.column}={names[code]}", Piece(column.name, code)
        else:
            yield factor.column, Piece(column.name)


class Predictor(StudyRecord):
    """What a model needs: the linear predictor is `anchor` plus `beta` times the standardised regressors."""

    design: FitDesign
    beta: tuple[float, ...]
    anchor: float


def has_intercept(study: StudyContext) -> bool:
    return study.family != "cox" and not study.analysis.site_effects


def knots_key(factor: Factor) -> str:
    return f"spline({factor.column}, {factor.knots})"


def _regressor(term: Term, chosen: tuple[tuple[str, Piece], ...], study: StudyContext) -> Regressor:
    """Its centre and scale are about those of a product of independent pieces."""
    names, pieces = zip(*chosen, strict=True)
    centre, square = 1.0, 1.0
    for piece in pieces:
        column = study.column(piece.column)
        mean, std = (0.0, 1.0) if isinstance(column, CategoryColumn) else (column.mean, column.std)
        mean *= not piece.knots
        centre, square = centre * mean, square * (mean**2 + std**2)
    scale = std if len(pieces) == 1 else math.sqrt(max(square - centre**2, 1e-12 * square))
    return Regressor(":".join(names), title(term), pieces, centre, scale)
