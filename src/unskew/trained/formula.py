"""A fitted regression as a network, so that its folder predicts, evaluates and exports like any other."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unskew.analyses.fits.design import Piece, Predictor, spline
from unskew.analyses.study import StudyContext
from unskew.analyses.terms import MOST_FACTORS
from unskew.data.names import name_key
from unskew.data.raw import RawData
from unskew.data.schema import CategoryColumn, NumberColumn, Schema
from unskew.data.tables.table import Table
from unskew.data.targets.regression import Quantity


class Formula(nn.Module):
    """Each regressor is a product of three pieces. A piece is affine in the inputs, or a spline of that."""

    mix: Tensor  # [inputs, regressors * 3]
    bias: Tensor
    knots: Tensor  # [4, regressors * 3]: where a piece starts, and the first and the last two knots
    is_curved: Tensor
    centres: Tensor  # [regressors]
    anchor: Tensor
    head: Tensor  # [2, outputs]: a factor and an offset, on the linear predictor or on its exponential
    is_count: Tensor  # whether it is the exponential
    is_relative: Tensor  # whether each site has an intercept or a hazard of its own

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.weights = nn.Parameter(state["weights"])
        for name in type(self).__annotations__:
            self.register_buffer(name, state[name])
        self._exponential = bool(self.is_count)

    @staticmethod
    def holds(state: Mapping[str, Tensor]) -> bool:
        return state.keys() == {"weights", *Formula.__annotations__}

    def forward(self, inputs: Tensor) -> Tensor:
        pieces = inputs.to(self.mix.dtype) @ self.mix + self.bias
        start, *knots = self.knots.unbind()
        pieces = torch.where(self.is_curved, spline(pieces, start, tuple(knots)), pieces)
        first, second, third = pieces.reshape(-1, len(self.weights), MOST_FACTORS).unbind(2)
        eta = ((first * second * third - self.centres) * self.weights).sum(1, keepdim=True) + self.anchor
        return (eta.exp() if self._exponential else eta) * self.head[0] + self.head[1]


def formula_of(predictor: Predictor, study: StudyContext) -> tuple[Formula, Schema]:
    """With the schema of just the columns that its terms read."""
    regressors, schema = predictor.design.regressors(study), _narrowed(study)
    slots = len(regressors) * MOST_FACTORS
    mix, bias = torch.zeros(schema.input_shape[0], slots).double(), torch.ones(slots).double()
    knots, is_curved = torch.tensor([0.0, 0.0, 1.0, 2.0]).double().repeat(slots, 1), torch.zeros(slots).bool()
    for index, regressor in enumerate(regressors):
        for slot, piece in enumerate(regressor.pieces, index * MOST_FACTORS):
            bias[slot] = _wire(piece, schema, mix[:, slot])
            if own := piece.knots:
                knots[slot], is_curved[slot] = knots.new_tensor([own[piece.first], own[0], *own[-2:]]), True
    head = [[0.0, 1.0], [0.0, 0.0]] if study.family == "binomial" else [[1.0], [0.0]]
    if study.family == "poisson" and isinstance(target := schema.target, Quantity):
        head = [[1 / target.std], [-target.mean / target.std]]
    state = {"mix": mix, "bias": bias, "knots": knots.T.contiguous(), "is_curved": is_curved} | {
        "centres": bias.new_tensor([own.centre for own in regressors]),
        "weights": bias.new_tensor(
            [beta / own.scale for beta, own in zip(predictor.beta, regressors, strict=True)]
        ),
        "anchor": bias.new_tensor(predictor.anchor),
        "head": bias.new_tensor(head),
        "is_count": torch.tensor(study.family == "poisson"),
        "is_relative": torch.tensor(study.family == "cox" or study.analysis.site_effects),
    }
    return Formula(state).eval(), schema


def with_gaps(schema: Schema, raw: RawData) -> NDArray[np.bool_]:
    """The rows that lack a value of some term."""
    assert isinstance(raw, Table)
    raw.require([column.name for column in schema.columns])
    gaps = np.zeros(len(raw), bool)
    for column in schema.columns:
        is_number = isinstance(column, NumberColumn)
        gaps |= np.isnan(raw.numbers(column.name, strict=False)) if is_number else raw.gaps(column.name)
    return gaps


def _narrowed(study: StudyContext) -> Schema:
    columns = [study.column(name) for name in study.analysis.columns]
    wanted = {name_key(name) for own in columns for name in (own.name, getattr(own, "part_of", None)) if name}
    kept = tuple(
        own.model_copy(update={"flag_missing": False}) if isinstance(own, NumberColumn) else own
        for own in study.schema.columns
        if name_key(own.name) in wanted
    )
    changes = {"columns": kept, "left_out": {}, "input_shape": (sum(own.width for own in kept),)}
    return study.schema.model_copy(update=changes)


def _wire(piece: Piece, schema: Schema, mix: Tensor) -> float:
    """Fill in the piece's weights on the inputs, and return its offset."""
    starts = accumulate((own.width for own in schema.columns), initial=0)
    start, column = next(
        pair for pair in zip(starts, schema.columns, strict=False) if pair[1].name == piece.column
    )
    if not isinstance(column, CategoryColumn):
        mix[start] = column.std
        return column.mean
    if piece.level is not None and piece.level < column.width:
        mix[start + piece.level] = 1
        return 0.0
    mix[start : start + column.width] = -1  # none of the named levels
    return 1.0
