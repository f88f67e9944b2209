"""From whatever a caller hands a trained model to raw rows, read as the sites read theirs."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from unskew.data.arrays import array_labels
from unskew.data.builtin import read_built_in
from unskew.data.memory import from_memory
from unskew.data.names import name_key
from unskew.data.raw import RawData
from unskew.data.read import read_data
from unskew.data.schema import NumberColumn, Schema, TrainedSpec
from unskew.data.spec import BUILT_IN, DataSpec
from unskew.data.tables.cells import is_number
from unskew.errors import InputError

log = logging.getLogger(__name__)


def reading_keys(data: DataSpec, schema: Schema) -> DataSpec:
    """The job's [data] keys, with what training settled filled in."""
    relabel = data.relabel
    if "*" in relabel:
        final = schema.target.final_spellings(relabel)
        is_coded = any(map(is_number, relabel))  # then 0 and 1 may be among the raw codes
        relabel = {name: name for name in final if not (is_coded and is_number(name))} | relabel
    keys: dict[str, Any] = dict(data) | {"label": data.label or schema.label, "relabel": relabel}
    numbers = [column for column in schema.file_columns if isinstance(column, NumberColumn)]
    remembers = not data.expressions  # the columns that they read are not the model's
    if remembers and data.date_order != "ymd" and {column.date for column in numbers} <= {None, "dmy", "mdy"}:
        keys["date_order"] = None
    used = {name_key(name) for name in (*(column.name for column in numbers), *data.expression_columns)}
    keys["dates"] = tuple(name for name in data.dates if name_key(name) in used)
    if remembers and {column.decimal for column in numbers if not column.date} == {data.decimal}:
        keys["decimal"] = None  # the columns remember it, and give way to a file that shows the other
    return TrainedSpec.model_construct(**keys, trained=schema)


def read_input(data: Any, spec: DataSpec, allow: Sequence[str], *, labelled: bool) -> RawData:
    if isinstance(data, RawData):
        return data
    if isinstance(data, str) and data in BUILT_IN:
        log.info("Using the test split of %s.", data)
        return read_built_in(data, spec, train=False, labelled=labelled)
    if isinstance(data, str | os.PathLike):
        return read_data(os.fspath(data), spec, labelled=labelled, allow=allow)
    return from_memory(data, spec, labelled=labelled)


def labelled_with(raw: RawData, labels: Any, spec: DataSpec) -> RawData:
    labels = labels.cpu() if isinstance(labels, Tensor) else labels
    targets = array_labels("The labels", np.asarray(labels), None, spec)
    if len(targets.codes) != len(raw):
        raise InputError(f"There are {len(raw):,} rows but {len(targets.codes):,} labels; give one for each.")
    return replace(raw, targets=targets)
