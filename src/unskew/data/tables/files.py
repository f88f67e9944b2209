"""The file formats that hold tables, told apart by their first bytes."""

from __future__ import annotations

import bz2
import codecs
import difflib
import gzip
import io
import logging
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
from fastexcel import FastExcelError

from unskew.base.text import listed, printable
from unskew.data.names import name_key
from unskew.data.schema import trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.formats.delimited import Grid, read_delimited
from unskew.data.tables.formats.statistical import read_statistical, reader_of
from unskew.data.tables.formats.typed import grid_of
from unskew.data.tables.formats.workbook import read_workbook
from unskew.errors import InputError

log = logging.getLogger(__name__)

_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PACKED: dict[bytes, Callable[[bytes], bytes]] = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh\d1AY": lambda data: bz2.open(io.BytesIO(data)).read(),  # noqa: SIM115
    rb"\xfd7zXZ": lzma.decompress,
}
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\[\s*)?\{\s*"')
_NEXT_LINE = re.compile(rb"\}\s*\n\s*\{")
_NOT_FINITE = re.compile(rb'(?P<text>"(?:[^"\\]|\\.)*")|NaN|-?Infinity')
_DAMAGE = (
    *(pl.exceptions.PolarsError, pl.exceptions.PanicException, FastExcelError),
    *(EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError),
)


def read_grid(path: Path, spec: DataSpec, *, labelled: bool, codes: Collection[str] = ()) -> Grid:
    """`codes` are columns to be read without their value labels."""
    data, as_shown = path.read_bytes(), not spec.verbatim
    with damage_to(path):
        data = _unpacked(data, path)
        if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or path.suffix == ".parquet"):
            return grid_of(pl.read_parquet(data))
        if data.startswith(b"ARROW1\0"):
            return grid_of(pl.read_ipc(io.BytesIO(data)))
        if data.startswith(_WORKBOOK):
            return read_workbook(data, spec, str(path), labelled=labelled, as_shown=as_shown)
        if _JSON.match(data):
            return grid_of(_with_absent_keys(_json_rows(data, spec), spec, str(path)))
        if reader_of(data):
            return grid_of(read_statistical(data, path, spec, codes))
    if path.suffix.lower() in (".json", ".jsonl", ".xml", ".html", ".pdf"):
        raise InputError(
            f"{path} is not a table. Save it as CSV, xlsx, Parquet, or JSON with an object for each row.",
            public="its data file is of no known format",
        )
    grid = read_delimited(data, spec, str(path), labelled=labelled)
    if as_shown and b"=" in data and b'="' in data:  # how exports keep a spreadsheet off leading zeros
        return grid._replace(cells=grid.cells.select(pl.all().str.replace(r'^="([^"]*)"$', "${1}")))
    return grid


def _unpacked(data: bytes, path: Path) -> bytes:
    if data.startswith(_WORKBOOK[0]) and path.suffix.lower() == ".zip":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.", name)]
            if len(names) != 1:
                raise InputError(
                    f"{path} holds {len(names):,} files. Unpack it, and give one table, or a folder.",
                    public="its data is an archive of several files",
                )
            return archive.read(names[0])
    return next((unpack(data) for start, unpack in _PACKED.items() if re.match(start, data)), data)


def _json_rows(data: bytes, spec: DataSpec) -> pl.DataFrame:
    """From JSON lines, an array of rows, or an object that holds one or has a list for each column."""
    data = data.removeprefix(codecs.BOM_UTF8).replace(b"\r", b"\n")
    if b"NaN" in data or b"Infinity" in data:  # which Python writes, though they are not JSON
        data = _NOT_FINITE.sub(lambda found: found["text"] or b"null", data)
    read = pl.read_ndjson if _NEXT_LINE.search(data) and data.lstrip()[:1] == b"{" else pl.read_json
    frame = read(io.BytesIO(data), infer_schema_length=None)
    lists = [column for column in frame if isinstance(column.dtype, pl.List)] if frame.height == 1 else []
    if any(
        name_key(column.name) in trained_columns(spec) for column in frame if not column.dtype.is_nested()
    ):
        lists = []  # a trained model's one row
    if rows := [column[0] for column in lists if isinstance(column[0].dtype, pl.Struct)]:
        frame = rows[0].struct.unnest()
    elif len(lists) == frame.width:
        frame = pl.DataFrame({column.name: column[0] for column in lists})
    return pl.DataFrame([flat for column in frame for flat in _flattened(column)])


def _flattened(column: pl.Series) -> Iterator[pl.Series]:
    if not isinstance(column.dtype, pl.Struct):
        yield column
        return
    for field in column.struct.unnest():
        yield from _flattened(field.alias(f"{column.name}.{field.name}"))


def _with_absent_keys(frame: pl.DataFrame, spec: DataSpec, source: str) -> pl.DataFrame:
    """JSON leaves out what is missing, so a trained model's few rows may lack a key altogether."""
    own, known = set(map(name_key, frame.columns)), trained_columns(spec)
    own |= set(map(name_key, spec.derive))
    absent = [column.name for key, column in known.items() if key not in own]
    if len(absent) in (0, len(known)):
        return frame
    spare = own - known.keys() - spec.sources_of((*known, *spec.ignore, *spec.target_columns))
    if any(difflib.get_close_matches(name_key(name), spare, cutoff=0.8) for name in absent):
        return frame  # misspelt, and not missing
    log.warning("%s: no row has the key %s, which is taken as missing.", printable(source), listed(absent))
    return frame.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)


@contextmanager
def damage_to(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = printable(str(error).partition("\n")[0])
        raise InputError(
            f"{path} is damaged, locked with a password, or not a table: {cause}",
            public="its data file can't be read",
        ) from error
