"""A site's values beside a schema's means and deviations, where nothing else is known of the others'."""

from __future__ import annotations

import math
from collections.abc import Iterator

from unskew.base.text import printable
from unskew.data.moments import Moments
from unskew.data.names import name_key
from unskew.data.raw import RawData
from unskew.data.schema import NumberColumn, Schema
from unskew.data.tables.table import Table

_PIXELS = 50.0  # times, between two deviations, for 1 against 255
_UNITS = 10.0  # times, between two means
_ENOUGH = 20


def other_white(schema: Schema, raw: RawData) -> int | None:
    """1 or 255, if the pixels of these arrays run to that, and the schema's to the other."""
    if raw.kind != "arrays" or schema.kind != "image" or raw.shape != schema.input_shape or not schema.mean:
        return None
    ours = raw.moments()[0]
    if schema.white == 1:
        return 255 if ours.std > _PIXELS * schema.std[0] else None
    return 1 if 0 < _PIXELS * ours.std < schema.std[0] and abs(ours.mean) + ours.std <= 2 else None


def unlike_totals(schema: Schema, raw: RawData) -> Iterator[str]:
    """The site takes its own part out of the totals, so only the odd one out finds anything."""
    if not isinstance(raw, Table) or not schema.counts or (part := len(raw) / sum(schema.counts)) > 0.6:
        return
    exempt = set(map(name_key, raw.spec.differs))
    for column in schema.file_columns:
        if isinstance(column, NumberColumn) and raw.find(column.name) and name_key(column.name) not in exempt:
            ours = Moments.of(raw.numbers(column.name, strict=False))
            if ours.n >= _ENOUGH and ours.mean > ours.std > 0 and _is_other_unit(ours, column, part):
                yield (
                    f"{printable(raw.name)}: column {printable(column.name)!r} seems to be in another unit "
                    f"than the other sites': its mean is {ours.mean:.4g} here, and {column.mean:.4g} over "
                    "all sites. If so, the model will be wrong: have the job cancelled, and convert the "
                    "column. Under privacy.epsilon only this site is told."
                )


def _is_other_unit(ours: Moments, column: NumberColumn, part: float) -> bool:
    mean = (column.mean - part * ours.mean) / (1 - part)
    square = (column.mean**2 + column.std**2 - part * (ours.mean**2 + ours.std**2)) / (1 - part)
    std = math.sqrt(max(square - mean**2, 0))
    if mean > _UNITS * ours.mean:
        return std / mean < 2 * ours.std / ours.mean
    return ours.mean > _UNITS * mean and ours.mean - column.mean > ours.std
