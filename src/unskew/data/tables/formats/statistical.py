"""The files of Stata, SPSS and SAS. Their missing codes are gaps, and labelled numbers become words."""

from __future__ import annotations

import io
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import polars as pl

from unskew.base.text import printable
from unskew.data.names import class_key, name_key
from unskew.data.schema import NumberColumn, trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, NOT_KNOWN
from unskew.data.tables.formats.typed import cells_of, plain
from unskew.errors import InputError

_SIGNATURES = {
    "read_dta": re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00"),
    "read_sav": re.compile(rb"\$FL[23]@\(#\)"),
    "read_xport": re.compile(rb"HEADER RECORD\*{7}LIB"),
    "read_sas7bdat": re.compile(rb"\x00{12}\xc2\xea\x81\x60"),
}
_LABELLED = 0.9  # the share of a column's values that have a label, if they stand for categories


def reader_of(data: bytes) -> str | None:
    return next((reader for reader, start in _SIGNATURES.items() if start.match(data)), None)


def read_statistical(data: bytes, path: Path, spec: DataSpec, codes: Collection[str]) -> pl.DataFrame:
    """The columns in `codes` or in `data.numeric` keep their numbers."""
    try:
        import pyreadstat
    except ImportError:
        raise InputError(
            f"{path} is a file of Stata, SPSS or SAS. To read it: pip install 'unskew[stat-files]'",
            public="it has not installed pyreadstat",
        ) from None
    read, keys = getattr(pyreadstat, reader_of(data) or ""), {"output_format": "dict"}
    try:
        try:
            columns, about = read(io.BytesIO(data), **keys)
        except (
            UnicodeDecodeError,
            pyreadstat.ReadstatError,
        ):  # a file that names no encoding, or a wrong one
            columns, about = read(io.BytesIO(data), encoding=spec.encoding or "cp1252", **keys)
        labels = about.variable_value_labels
        if catalogue := _catalogue(path):
            formats = pyreadstat.read_sas7bcat(catalogue, output_format="dict")[1].value_labels
            labels = {name: formats.get(own, {}) for name, own in about.variable_to_label.items()}
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} is damaged, or needs data.encoding: {printable(str(error))}",
            public="its data file can't be read",
        ) from error
    numbers = {key for key, column in trained_columns(spec).items() if isinstance(column, NumberColumn)}
    numbers |= set(map(name_key, (*codes, *spec.numeric)))
    found = []
    for name, values in columns.items():
        cells = cells_of(values).alias(name)
        if about.readstat_variable_types.get(name) == "float" and cells.dtype.is_float():
            cells = plain(cells.cast(pl.Float32)).cast(pl.String).cast(pl.Float64)  # 0.1, not 0.100000001
        found.append(_labelled(cells, labels.get(name, {}), as_codes=name_key(name) in numbers))
    return pl.DataFrame(found)


def _catalogue(path: Path) -> Path | None:
    """SAS keeps its value labels in a file of their own."""
    beside = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    return next((file for file in beside if path.suffix.lower() == ".sas7bdat" and file.is_file()), None)


def _labelled(cells: pl.Series, labels: Mapping[Any, str], *, as_codes: bool) -> pl.Series:
    """A few labels among amounts, such as 999 for "not asked" or 10 for "worst", leave them numbers."""
    is_number = cells.dtype.is_numeric()
    labels = {code: label for code, label in labels.items() if isinstance(code, str) != is_number}
    if not labels:
        return cells
    codes = cells.cast(pl.Float64) if is_number else cells
    words = codes.replace_strict(
        pl.Series(list(labels), dtype=codes.dtype), list(labels.values()), default=None
    )
    unknown = words.is_in([label for label in labels.values() if class_key(label) in GAPS | NOT_KNOWN])
    unknown = unknown.fill_null(False)
    known = cells.count() - int(unknown.sum())
    if as_codes or not known or words.count() - unknown.sum() < _LABELLED * known:
        return cells.set(unknown, None)
    return words.fill_null(cells.cast(pl.String).str.strip_suffix(".0"))
