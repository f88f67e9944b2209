"""Scans that come without a table, and tables that turn out to list files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from unskew.base.text import natural_key
from unskew.data.limits import IMAGE_SUFFIXES
from unskew.data.scans.formats import DICOM_SUFFIXES, VOLUME_SUFFIXES, series_in
from unskew.data.sources.parquet_folder import holds_parquet
from unskew.data.sources.tables import folder_of, read_table
from unskew.data.spec import DataSpec
from unskew.data.tables.formats.typed import grid_of
from unskew.data.tables.table import Table
from unskew.data.tables.tidying import cells_from, table_from
from unskew.errors import InputError

_SUFFIXES = (*IMAGE_SUFFIXES, *VOLUME_SUFFIXES, ".npy")
_TRIED = 8  # cells of a column


def read_scans(path: Path, spec: DataSpec, *, labelled: bool) -> Table:
    """From a table of paths, or from one scan or a folder of them."""
    from unskew.data.scans.rows import with_files  # and so torch, which `init` can often do without

    if holds_parquet(path) if path.is_dir() else not is_scan(path):
        return with_files(read_table(path, spec, labelled=labelled), folder_of(path, spec))
    cells = cells_from(grid_of(_listed(path, spec, labelled)), spec, str(path), labelled=labelled)
    return with_files(table_from(cells, spec, labelled=labelled), Path())


def is_scan(path: Path) -> bool:
    """A file of a known kind, or a folder with DICOM files in it."""
    if path.is_dir():
        return any(_is_dicom(file) for file in _entries(path)[:_TRIED])
    return path.is_file() and (path.name.lower().endswith(_SUFFIXES) or _is_dicom(path))


def _listed(root: Path, spec: DataSpec, labelled: bool) -> pl.DataFrame:
    """The table that a scan or a folder stands for. Top folders are classes, and those in them people."""
    if len(spec.files) > 1 or (labelled and not spec.has_classes):
        raise InputError(
            f"{root} is not a table, and this job needs one: a row for each case, with its paths.",
            public="its data is not a table",
        )
    found = list(_scans(root.absolute(), frozenset())) if root.is_dir() else [root.absolute()]
    places = [path.relative_to(root.absolute()).parts for path in found]
    if not found or (labelled and min(map(len, places)) < 2):
        raise InputError(
            f"{root} has no scans{' in a folder for each class' * labelled}. Give a table of their paths.",
            public="its data has no rows",
        )
    rows = pl.DataFrame({spec.files[0]: list(map(str, found))})
    if labelled:
        rows = rows.with_columns(pl.Series(spec.label_column or "label", [place[0] for place in places]))
    if labelled and spec.group is not False:
        people = [place[1] if len(place) > 2 else "/".join(place) for place in places]
        rows = rows.with_columns(pl.Series(spec.group or "patient", people))
    return rows


def holds_medical_scans(root: Path) -> bool:
    """Whether a folder's first scan is one that is read only with `data.files`."""
    first = next(_scans(root, frozenset()), None)
    return first is not None and not first.name.lower().endswith(tuple(IMAGE_SUFFIXES))


def columns_of_files(cells: pl.DataFrame, folder: Path) -> list[str]:
    """Those whose first cells all name scans, as seen from `folder`."""

    def names_scans(column: pl.Series) -> bool:
        tried = [cell.strip().replace("\\", "/") for cell in column.drop_nulls().head(_TRIED) if cell.strip()]
        try:
            return bool(tried) and all(is_scan(folder / cell) for cell in tried)
        except (OSError, ValueError):  # text that can be no file's name
            return False

    return [column.name for column in cells if column.dtype == pl.String and names_scans(column)]


def _is_dicom(path: Path) -> bool:
    """Scanners often give their files no suffix."""
    if not path.is_file() or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        return path.name.lower().endswith(DICOM_SUFFIXES) or file.read(132)[128:] == b"DICM"


def _entries(folder: Path) -> list[Path]:
    shown = (entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    return sorted(shown, key=lambda entry: natural_key(entry.name))


def _scans(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """A folder of DICOM files is one scan, if they are all of one series; else each file is."""
    if (real := folder.resolve()) in above:
        return
    if is_scan(folder) and len(series_in(str(folder))) == 1:
        yield folder
        return
    for entry in _entries(folder):
        yield from _scans(entry, above | {real}) if entry.is_dir() else [entry] * is_scan(entry)
