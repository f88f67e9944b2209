"""From a source, as a job or a command names it, to its rows."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from pathlib import Path

from unskew.data.arrays import read_arrays
from unskew.data.builtin import read_built_in
from unskew.data.limits import IMAGE_SUFFIXES
from unskew.data.raw import RawData
from unskew.data.schema import TrainedSpec
from unskew.data.sources.parquet_folder import holds_parquet
from unskew.data.spec import ADDRESS_BELONGS, BUILT_IN, DataSpec, factory_of, is_address
from unskew.errors import InputError

_ARRAY_SUFFIXES = frozenset({".npz", ".npy"})


def read_data(
    source: str | Path, spec: DataSpec, *, labelled: bool = True, allow: Sequence[str] = ()
) -> RawData:
    """Read a built-in set's training split, a file, a folder of images, or a `module:factory` in `allow`.

    With `labelled` false every row is read, and labels are neither needed nor looked at.
    """
    return _honouring(spec, _read(source, spec, labelled, allow), labelled)


def _honouring(spec: DataSpec, raw: RawData, labelled: bool) -> RawData:
    """Refuse the keys that would have no effect on these rows, and whose absence would change the result."""
    if raw.kind == "table" or not labelled:
        return raw
    if keys := [key for key in ("derive", "where", "use") if getattr(spec, key)]:
        raise InputError(
            f"data.{keys[0]} is for tables, and {raw.name} is not one. Remove the key.",
            public=f"data.{keys[0]} is set, and its data is not a table",
        )
    if spec.group and raw.groups() is None and not isinstance(spec, TrainedSpec):
        raise InputError(
            f"data.group is set, but {raw.name} doesn't say whose each row is. Give an .npz file or a "
            "Dataset `groups`, with an entry for each row; or list images in a table, beside the group's "
            "column.",
            public="data.group is set, and its data has no groups",
        )
    return raw


def _read(source: str | Path, spec: DataSpec, labelled: bool, allow: Sequence[str]) -> RawData:
    if str(source) in BUILT_IN:
        return read_built_in(str(source), spec, train=True, labelled=labelled)
    refuse_address(str(source))
    try:
        path = Path(source).expanduser()
        if path.exists():
            return _read_path(path, spec, labelled)
    except OSError as error:
        raise InputError(
            f"Can't read {error.filename or source}: {error.strerror or error}.",
            public="its data can't be read",
        ) from error
    if factory_of(str(source)):
        from unskew.data.datasets import read_dataset

        return read_dataset(str(source), spec, labelled=labelled, allow=allow)
    raise InputError(f"There is no file or folder {source}. {_remedy(path)}", public="its data was not found")


def read_test(spec: DataSpec, *, allow: Sequence[str] = ()) -> RawData | None:
    """`data.test`, or else the test split of a built-in source."""
    source = spec.test or spec.source
    if isinstance(source, str) and source in BUILT_IN:
        return read_built_in(source, spec, train=False)
    return read_data(spec.test, spec, allow=allow) if spec.test else None


def refuse_address(source: str) -> None:
    if is_address(source):
        raise InputError(f"Give a file or a folder: {ADDRESS_BELONGS}.", public="its data was not found")


def check_source(source: str) -> None:
    """Refuse a site's data if no job could read it. Whether a table fits depends on the job's keys."""
    refuse_address(source)
    path = Path(source).expanduser()
    if source in BUILT_IN or (factory_of(source) and not path.exists()):
        return
    if not path.exists():
        raise InputError(f"{source} does not exist. Give this site's table, .npz file or image folder.")
    if path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(f"{source} is one image. Give a folder with a folder of images for each class.")
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{source} is empty. Give this site's table, .npz file or image folder.")
    if path.suffix.lower() == ".toml":
        from unskew.data.sources.tables import check_data_file

        check_data_file(path)
    elif not (is_table(path) or _holds_scans(path)):
        read_data(source, DataSpec(raw=path.is_file()), labelled=False)


def _holds_scans(path: Path) -> bool:
    from unskew.data.scans.listing import holds_medical_scans

    return path.is_dir() and holds_medical_scans(path)


def is_table(path: Path) -> bool:
    """Any file but an image or an array is taken for a table, whatever its name ends in."""
    if path.is_dir():
        return holds_parquet(path)
    return path.exists() and path.suffix.lower() not in IMAGE_SUFFIXES | _ARRAY_SUFFIXES


def _read_path(path: Path, spec: DataSpec, labelled: bool) -> RawData:
    if spec.files:
        from unskew.data.scans.listing import read_scans

        return read_scans(path, spec, labelled=labelled)
    if spec.text and not is_table(path):
        raise InputError(
            f"data.text names a column, and {path} is not a table. Put the texts in one, such as a CSV file.",
            public="data.text is set, and its data is not a table",
        )
    if path.suffix.lower() in _ARRAY_SUFFIXES and not path.is_dir():
        return read_arrays(path, spec, labelled=labelled)
    if spec.raw:
        raise InputError(
            f"data.raw is for .npz files and Datasets, and {path} is neither. Remove the key.",
            public="data.raw is set, and its data is not arrays",
        )
    if is_table(path):
        from unskew.data.sources.tables import read_table

        return read_table(path, spec, labelled=labelled)
    from unskew.data.images import read_images

    return read_images(path, spec, labelled=labelled)


def _remedy(path: Path) -> str:
    try:
        beside = [entry.name for entry in path.parent.iterdir()]
    except OSError:
        beside = []
    if nearest := difflib.get_close_matches(path.name, [*beside, *BUILT_IN], n=1, cutoff=0.75):
        return f"Did you mean {nearest[0]!r}?"
    return f"Give a table, an .npz file, a folder of images, or one of {', '.join(BUILT_IN)}."
