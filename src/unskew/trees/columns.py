"""A model's inputs as trees see them: numbers with their gaps, and whole categorical columns."""

from __future__ import annotations

import math
from typing import NamedTuple

from unskew.data.schema import NumberColumn, Schema
from unskew.trees.bins import MOST_BINS


class InputGroup(NamedTuple):
    """Some of the inputs: a number, followed by a flag if it has gaps; or a flag for each category."""

    is_number: bool
    flags: int

    @property
    def width(self) -> int:
        return self.is_number + self.flags


def columns_of(schema: Schema) -> list[InputGroup]:
    """Each input of an array or an image is a number of its own."""
    if not schema.columns:
        return [InputGroup(True, 0)] * math.prod(schema.input_shape)
    return [
        group
        for column in schema.columns
        for group in (
            [InputGroup(True, column.width - 1)] if isinstance(column, NumberColumn) else _parts(column.width)
        )
    ]


def _parts(categories: int) -> list[InputGroup]:
    """More categories than there are bins become several columns. Each has the others' rows in its bin 0."""
    count = math.ceil(categories / (MOST_BINS - 1))
    return [InputGroup(False, (categories + at) // count) for at in range(count)]
