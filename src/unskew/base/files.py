"""Writing files so that a crash or a full disk leaves the old content in place.

Whatever the umask, only their owner can open the files and folders that are made here.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

FILE_MODE, FOLDER_MODE = 0o600, 0o700
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def make_folder(path: Path) -> Path:
    """With its missing parents, to which `mkdir` gives the umask's mode. One that exists keeps its own."""
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir(FOLDER_MODE, exist_ok=True)
    path.mkdir(FOLDER_MODE, exist_ok=True)
    return path


def owner_only(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, FILE_MODE)


def move_file(source: Path, target: Path) -> None:
    """Put a file that was written in a scratch folder, perhaps by a library, in its place."""
    make_folder(target.parent)
    source.chmod(FILE_MODE)
    source.replace(target)


@contextmanager
def replacing(path: Path, keep: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has filled it without error.

    The file that it replaces moves to `keep`, if that is given.
    """
    scratch = path.with_name(f".{path.name}.partial")
    scratch.unlink(missing_ok=True)
    scratch.touch(FILE_MODE, exist_ok=False)
    try:
        yield scratch
        scratch.chmod(FILE_MODE)  # some libraries write by replacing the file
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


def write_atomically(path: Path, content: str | bytes) -> None:
    """As `replacing` would, in fewer calls: a site does this for every sum."""
    scratch = path.with_name(f".{path.name}.partial")
    scratch.unlink(missing_ok=True)
    try:
        with open(scratch, "xb", opener=owner_only) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise
    _sync(path.parent)


def append_line(path: Path, line: bytes) -> None:
    if not path.parent.is_dir():
        make_folder(path.parent)
    with open(path, "ab+", buffering=0, opener=owner_only) as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a power cut left the last line short
                line = b"\n" + line
        append_whole(file, line + b"\n")


def append_whole(file: IO[bytes], data: bytes) -> None:
    """To an unbuffered file: all of it, or on a full disk none."""
    length, left = file.seek(0, os.SEEK_END), memoryview(data)
    try:
        while left:
            left = left[file.write(left) :]
    except OSError:
        file.truncate(length)
        raise


def full_disk_behind(error: BaseException | None) -> OSError | None:
    """The lack of room that an error stems from, in whatever words it was passed on."""
    while error is not None:
        # safetensors gives no number, and names the cause
        if isinstance(error, OSError) and (error.errno in _NO_ROOM or _names_no_room(str(error))):
            return error
        error = error.__cause__ or error.__context__
    return None


def _names_no_room(text: str) -> bool:
    return any(os.strerror(number) in text for number in _NO_ROOM)
