"""A comparison's folder. It belongs to one job and its data; methods, seeds and sweeps can be added."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unskew.base.files import write_atomically
from unskew.base.folders import FORMAT, RESULT, claimed, write_json
from unskew.errors import InputError
from unskew.job import Job
from unskew.job.release import Edition

MARK = "identity.json"


def default_folder(job: Job) -> Path:
    return Path("runs", f"compare-{_identity(job)[:8]}")


@contextmanager
def comparison_folder(path: Path, job: Job) -> Iterator[Edition]:
    """Yields the edition of its first run, which later ones keep, so that their scores can be averaged."""
    wanted = {"format": FORMAT, "job": _identity(job), "data": _fingerprint(job)}
    with claimed(path, MARK, wanted) as mark:
        begun = any([*path.glob(f"*/*/{RESULT}"), *path.glob("*/*/checkpoint")])
        if begun and mark | wanted != mark:
            if mark.get("job") == wanted["job"]:
                raise InputError(f"The data has changed since {path} was begun. Choose another --out.")
            raise InputError(
                f"{path} holds a comparison of another job (its job.toml says which). Choose another --out."
            )
        if not begun:
            write_json(path / MARK, mark := wanted | {"edition": vars(job.edition)})
        write_atomically(path / "job.toml", job.to_toml())
        yield Edition.of(mark)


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
