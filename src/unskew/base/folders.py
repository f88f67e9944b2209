"""Output folders: one owner at a time, and JSON files that carry their format."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from unskew.base.files import write_atomically
from unskew.base.text import listed
from unskew.errors import InputError

FORMAT = 1
RESULT = "result.json"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        newer = content["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is damaged, or not unskew's. Restore it, or choose another folder."
        ) from None
    if newer:
        raise InputError(f"{path} was written by a newer unskew. Upgrade to open it.")
    return dict(content)


@contextmanager
def claimed(folder: Path, mark: str, fresh: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Hold a folder that is empty or has the file `mark`. Yields that file, which starts as `fresh`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = [path.name for path in folder.iterdir() if path.name[0] != "." and path.name != "lost+found"]
        if others and mark not in others:
            raise InputError(
                f"{folder} holds other files ({listed(sorted(others), 3)}). Choose another --out."
            )
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        if not _locked(lock):
            raise InputError(
                f"Another unskew process is using {folder}. Wait for it, or choose another --out."
            )
        if not (folder / mark).exists():
            write_json(folder / mark, {"format": FORMAT, **fresh})
        yield read_json(folder / mark)


def _locked(file: IO[str]) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # some network file systems have no locks
            pass
    return True
