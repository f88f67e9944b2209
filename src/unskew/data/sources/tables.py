"""From a path to a table: that of a file, of a folder, or of a data set in a site's data file."""

from __future__ import annotations

from pathlib import Path

from unskew.data.sources.data_file import DataSet, chosen, data_sets
from unskew.data.sources.databases import POSTGRES, SQLITE, read_postgres, read_sqlite
from unskew.data.sources.parquet_folder import read_folder
from unskew.data.spec import DataSpec, is_address
from unskew.data.tables.files import damage_to, read_grid
from unskew.data.tables.formats.delimited import Grid
from unskew.data.tables.formats.typed import grid_of
from unskew.data.tables.history import Cells
from unskew.data.tables.table import Table
from unskew.data.tables.tidying import cells_from, table_from
from unskew.errors import InputError


def read_table(path: Path, spec: DataSpec, *, labelled: bool) -> Table:
    cells, spec = read_cells(path, spec, labelled=labelled)
    return table_from(cells, spec, labelled=labelled)


def folder_of(path: Path, spec: DataSpec) -> Path:
    """Where the paths in a table start: beside it, or for a database's beside the site's data file."""
    source = chosen(path, spec.dataset)[1].source if is_data_file(path) else str(path)
    return (path if is_address(source) else Path(source)).parent


def read_cells(path: Path, spec: DataSpec, *, labelled: bool) -> tuple[Cells, DataSpec]:
    """The cells as the site offers them to every job, and the keys by which they are to be read."""
    if not is_data_file(path):
        grid = _grid(DataSet(source=str(path)), spec, str(path), labelled)
        return cells_from(grid, spec, str(path), labelled=labelled), spec
    name, data_set = chosen(path, spec.dataset)
    spec = data_set.reading(spec)
    cells = cells_from(_grid(data_set, spec, name, labelled), spec, name, labelled=labelled)
    for view in data_set.views():
        cells = view(cells, spec)
    return cells, spec


def is_data_file(path: Path) -> bool:
    return path.suffix.lower() == ".toml" and path.is_file()


def check_data_file(path: Path) -> None:
    """What can be known without a job, and without calling a database."""
    for name, data_set in data_sets(path).items():
        _check_source(data_set.source, f"{path} [{name}]")


def _check_source(source: str, name: str) -> None:
    if is_address(source) and not source.startswith(POSTGRES):
        raise InputError(
            f"{name}: the source should be a file, a folder, or like postgresql://user@host/database.",
            public="its data file has a mistake",
        )
    if not is_address(source) and not Path(source).exists():
        raise InputError(f"{name}: there is no file or folder {source}.", public="its data was not found")


def _grid(data_set: DataSet, spec: DataSpec, name: str, labelled: bool) -> Grid:
    _check_source(data_set.source, name)
    if is_address(data_set.source):
        return read_postgres(data_set.source, data_set.query, name)
    if (path := Path(data_set.source)).is_file():
        with path.open("rb") as file:
            if file.read(len(SQLITE)) == SQLITE:
                return read_sqlite(path, data_set.query, name)
    if data_set.query:
        raise InputError(
            f"{name}: `query` is for a database, and {path} is none. Use `where` to choose rows.",
            public="its data file has a mistake",
        )
    if not path.is_dir():
        return read_grid(path, spec, labelled=labelled, codes=data_set.codes)
    with damage_to(path):
        return grid_of(read_folder(path))
