"""A comparison's folder. It belongs to one job and its data; methods, seeds and sweeps can be added."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from unskew.base.files import write_atomically
from unskew.base.folders import FORMAT, RESULT, claimed, read_json, write_json
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.paths import first_paths, paths_of, respelt
from unskew.job.release import Edition

MARK = "identity.json"


def default_folder(job: Job) -> Path:
    """The one that this job began, by whichever paths; else a new one."""
    new = Path("runs", f"compare-{_identity(job)[:8]}")
    for path in sorted(new.parent.glob(f"compare-{'[0-9a-f]' * 8}"), key=lambda path: path != new):
        with suppress(OSError, InputError):
            mark = read_json(path / MARK, ["job"])
            if mark["job"] == _identity(respelt(job, first_paths(path, mark), moved=False)):
                return path
    return new


@contextmanager
def comparison_folder(path: Path, job: Job) -> Iterator[tuple[Edition, list[str]]]:
    """Yields its first run's edition, which later ones keep so that scores can be averaged, and paths."""
    data = _fingerprint(job)
    fresh: dict[str, Any] = {
        "format": FORMAT,
        "job": _identity(job),
        "data": data,
        "edition": vars(job.edition),
    }
    fresh["paths"] = paths_of(job.to_table())

    def begun() -> bool:
        return any([*path.glob(f"*/*/{RESULT}"), *path.glob("*/*/checkpoint")])

    with claimed(
        path, MARK, fresh, ("job", "data"), lambda: () if begun() else ("job.toml", "runs", "tuning")
    ) as mark:
        mark = mark | {"paths": first_paths(path, mark)} if begun() else fresh
        if mark["job"] != _identity(respelt(job, mark["paths"])):
            raise InputError(
                f"{path} holds a comparison of another job (its job.toml says which). Choose another --out."
            )
        if mark["data"] != data:
            raise InputError(f"The data has changed since {path} was begun. Choose another --out.")
        write_json(path / MARK, mark)
        write_atomically(path / "job.toml", job.to_toml())
        yield Edition.of(mark), mark["paths"]


def _identity(job: Job) -> str:
    table = job.to_table()
    del table["method"]["name"]
    table.pop("federation", None)
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()[:32]


def _fingerprint(job: Job) -> str:
    """Of the contents of the job's data files, and of the names and sizes in its image folders."""
    source, digest = job.data.source, hashlib.sha256()
    names = [source] if isinstance(source, str) else list(source or ())
    for path in (Path(name) for name in [*names, job.data.test] if name and Path(name).is_absolute()):
        if path.is_file():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        elif path.is_dir():
            files = sorted(file for file in path.rglob("[!.]*") if file.is_file())
            digest.update(
                repr([(file.relative_to(path).parts, file.stat().st_size) for file in files]).encode()
            )
    return digest.hexdigest()[:32]
