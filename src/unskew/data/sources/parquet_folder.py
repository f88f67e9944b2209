"""One table in many Parquet files, as Spark, Arrow and warehouses export it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from unskew.base.text import listed, natural_key
from unskew.errors import InputError

if TYPE_CHECKING:
    import polars as pl

_SUFFIXES = (".parquet", ".parq", ".pq")
_NOTES = (".md", ".txt", ".json", ".crc", ".log", ".avro")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def holds_parquet(folder: Path) -> bool:
    """Whether it has such files, and beside them only notes."""
    found = False
    for file in _files(folder):
        if file.suffix.lower() not in (*_SUFFIXES, *_NOTES) and file.stem.upper() not in (
            "README",
            "LICENSE",
        ):
            return False
        found |= file.suffix.lower() in _SUFFIXES
    return found


def read_folder(folder: Path) -> pl.DataFrame:
    """The files in their names' order. A folder named year=2024 gives its rows that column."""
    import polars as pl

    if any((folder / log).exists() for log in ("_delta_log", ".hoodie")) or any(
        folder.glob("metadata/*.avro")
    ):
        raise InputError(
            f"{folder} is a Delta, Hudi or Iceberg table, whose files also hold deleted rows. Export its "
            "current rows.",
            public="its data file is of no known format",
        )
    files = [file for file in _files(folder) if file.suffix.lower() in _SUFFIXES]
    files.sort(key=lambda file: natural_key(str(file)))
    if not files:
        raise InputError(f"{folder} has no Parquet files.", public="its data was not found")
    parts = [_part(file, folder) for file in files]
    for file, part in zip(files, parts, strict=True):
        if odd := set(part.columns) ^ set(parts[0].columns):
            raise InputError(
                f"{file} and {files[0]} differ in the columns {listed(sorted(odd))}. A folder must hold "
                "parts of one table.",
                public="its Parquet files differ in their columns",
            )
    return pl.concat(parts, how="diagonal_relaxed")


def _part(file: Path, folder: Path) -> pl.DataFrame:
    import polars as pl

    from unskew.data.tables.formats.typed import plain

    frame = pl.DataFrame([plain(column) for column in pl.read_parquet(file.read_bytes())])
    pairs = (name.partition("=") for name in file.parent.relative_to(folder).parts if "=" in name)
    values = {unquote(key): None if value == _NO_VALUE else unquote(value) for key, _, value in pairs}
    return frame.with_columns(
        pl.lit(value, pl.String).alias(key) for key, value in values.items() if key not in frame.columns
    )


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] not in "._"]
        yield from (Path(parent, name) for name in names if name[0] not in "._")
