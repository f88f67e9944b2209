"""A comparison's folder. It belongs to one job and its data; methods, seeds and sweeps can be added."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from unskew import migrations
from unskew.base.files import write_atomically
from unskew.base.folders import RESULT, claimed, write_json
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.paths import paths_of, respelt

MARK = "identity.json"


def default_folder(job: Job) -> Path:
    """The one that this job began, by whichever paths; else a new one."""
    new = Path("runs", f"compare-{_identity(job)[:8]}")
    for path in sorted(new.parent.glob(f"compare-{'[0-9a-f]' * 8}"), key=lambda path: path != new):
        with suppress(OSError, InputError):
            mark = migrations.read("comparison", path / MARK, ["job"])
            if mark["job"] == _identity(respelt(job, mark["paths"], moved=False)):
                return path
    return new


@contextmanager
def comparison_folder(path: Path, job: Job) -> Iterator[dict[str, Any]]:
    """Yields its mark. Later runs keep the `defaults` and `paths` in it, so that scores can be averaged."""
    data = _fingerprint(job)
    fresh: dict[str, Any] = {"format": migrations.newest("comparison"), "job": _identity(job), "data": data}
    fresh |= {"defaults": job.defaults, "paths": paths_of(job.to_table())}

    def begun() -> bool:
        return any([*path.glob(f"*/*/{RESULT}"), *path.glob("*/*/checkpoint")])

    with claimed(
        path, MARK, fresh, ("job", "data"), lambda: () if begun() else ("job.toml", "runs", "tuning")
    ) as mark:
        mark = migrations.upgraded("comparison", mark, path / MARK) if begun() else fresh
        if mark["job"] != _identity(respelt(job, mark["paths"])):
            raise InputError(
                f"{path} holds a comparison of another job (its job.toml says which). Choose another --out."
            )
        if mark["data"] != data:
            raise InputError(f"The data has changed since {path} was begun. Choose another --out.")
        write_json(path / MARK, mark)
        write_atomically(path / "job.toml", job.to_toml())
        yield mark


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
