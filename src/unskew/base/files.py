"""Writing files so that a crash or a full disk leaves the old content in place."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path, mode: int = 0o666, keep: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has filled it without error.

    The file that it replaces moves to `keep`, if that is given.
    """
    scratch = path.with_name(f".{path.name}.partial")
    scratch.unlink(missing_ok=True)
    os.close(os.open(scratch, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))
    permissions = scratch.stat().st_mode
    try:
        yield scratch
        scratch.chmod(permissions)  # some libraries write by replacing the file with a private one
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if keep and path.exists():
            path.replace(keep)
        scratch.replace(path)
        _sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    """Or a power cut could bring the old file back. Windows and some network drives cannot do this."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def append_line(path: Path, line: bytes) -> None:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True)
    with path.open("ab+") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a full disk cut the last line short
                line = b"\n" + line
        file.write(line + b"\n")
