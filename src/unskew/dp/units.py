"""A site's rows, such that what becomes of one depends on no other.

Ordinary reading looks at a whole column to tell what a cell means, and keeps back a set share of each class.
One row could then move all the others, and no noise is made to cover that.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from unskew.base.text import listed
from unskew.data.limits import MAX_MAGNITUDE
from unskew.data.names import class_key, name_key
from unskew.data.raw import RawData
from unskew.data.schema import NumberColumn, Schema
from unskew.errors import BadMessage
from unskew.secagg.secret import Secret

if TYPE_CHECKING:
    from unskew.data.tables.table import Table

log = logging.getLogger(__name__)


def split(raw: RawData, share: float, secret: Secret) -> tuple[RawData, RawData]:
    """The rows to train on and those held back. A secret coin decides for each row, or each `data.group`."""
    if raw.kind == "table":
        from unskew.dp.cells import cell_by_cell

        raw = cell_by_cell(cast("Table", raw))
    owners = owners_of(raw)
    held = secret.coins("holdout", len(raw), share)[np.arange(len(raw)) if owners is None else owners]
    return (raw.take(~held), raw.take(held)) if share else (raw, raw.take([]))


def owners_of(raw: RawData) -> NDArray[np.intp] | None:
    """Each row's group, numbered from 0; None if the job names no `data.group`."""
    groups = raw.groups()
    return None if groups is None else np.unique(groups, return_inverse=True)[1]


def some_of_each(owners: NDArray[np.intp], most: int, secret: Secret) -> NDArray[np.intp]:
    """The positions of up to `most` rows of each group, drawn at random, and sorted by group."""
    order = np.lexsort((secret.words("within groups", len(owners)), owners))
    ranked = owners[order]
    return order[np.arange(len(order)) - np.searchsorted(ranked, ranked) < most]


def one_row_each(raw: RawData, unit: str, secret: Secret) -> NDArray[np.intp]:
    """One row for each unit. In the census and the scores, it stands for its group."""
    owners = owners_of(raw) if unit == "group" else None
    return np.arange(len(raw)) if owners is None else some_of_each(owners, 1, secret)


def fitted(raw: RawData, schema: Schema) -> RawData:
    """The rows as the schema can encode them. An error instead would tell the server of a single row."""
    if any(isinstance(column, NumberColumn) and (column.date or column.part) for column in schema.columns):
        raise BadMessage("the schema has dates, which a private job cannot have")
    known = set(map(class_key, schema.classes))
    rare = [name for name in raw.class_counts() if class_key(name) not in known]
    if known and raw.targets and rare:
        log.warning("Leaving out the rows of %s, which the job's classes lack.", listed(rare))
        raw = raw.take(np.array([class_key(name) in known for name in raw.targets.names])[raw.targets.codes])
    if raw.kind != "table":
        return raw
    table = cast("Table", raw)
    numbers = {name_key(column.name) for column in schema.columns if isinstance(column, NumberColumn)}
    values = {
        name: only_numbers(cells) if name_key(name) in numbers else cells
        for name, cells in table.stored.values.items()
    }
    return replace(table, stored=replace(table.stored, values=values, _coded={}))


def only_numbers(values: NDArray[Any]) -> NDArray[np.float64]:
    return np.where(np.abs(values) < MAX_MAGNITUDE, values, np.nan)
