"""Output folders: one owner at a time, and JSON files that carry their format."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from unskew.base import repeats
from unskew.base.files import make_folder, write_atomically
from unskew.base.text import listed
from unskew.errors import InputError

FORMAT = 1
RESULT = "result.json"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Indented, unless it is too long for a person to read: indenting is many times slower."""
    text = json.dumps(content, allow_nan=False)
    write_atomically(path, (json.dumps(content, indent=1) if len(text) < 200_000 else text) + "\n")


def read_json(path: Path, needs: Collection[str] = (), newest: int = FORMAT) -> dict[str, Any]:
    """`needs` names the keys without which the file is of no use."""
    try:
        content = json.loads(path.read_bytes())
        newer = content["format"] > newest
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"{path} is damaged, or not unskew's. Restore it, or choose another folder."
        ) from None
    if newer:
        raise InputError(f"{path} was written by a newer unskew. Upgrade to open it.")
    if lacking := [key for key in needs if content.get(key) is None]:
        raise InputError(
            f"{path} is damaged: it lacks {listed(lacking)}. Restore it, or choose another folder."
        )
    return dict(content)


@contextmanager
def claimed(
    folder: Path,
    mark: str,
    fresh: Mapping[str, Any],
    needs: Collection[str] = (),
    stub: Callable[[], Collection[str]] = tuple,
) -> Iterator[dict[str, Any]]:
    """Hold a folder that is empty or has the file `mark`. Yields that file, which starts as `fresh`.

    If bad input ends the first command in it, `stub()` names what to remove beside the mark, so that all is
    as it was found; or nothing, once there is anything worth keeping.
    """
    from filelock import FileLock, Timeout  # slow to import, and checking a job needs no lock

    try:
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        make_folder(folder)
        found = set(folder.iterdir())
        others = [path.name for path in found if path.name[0] != "." and path.name != "lost+found"]
        if others and mark not in others:
            raise InputError(
                f"{folder} holds other files ({listed(sorted(others), 3)}). Choose another --out."
            )
        lock = FileLock(folder / ".lock", mode=0o600, thread_local=False).acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another unskew process is using {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        if is_first := not (folder / mark).exists():
            write_json(folder / mark, {"format": FORMAT, **fresh})
        repeats.forget()
        try:
            yield read_json(folder / mark, needs, fresh.get("format", FORMAT))
        except InputError:
            if is_first and (own := stub()):
                _remove_own({folder / name for name in (mark, ".lock", *own)} - found, made)
            raise


def _remove_own(entries: Collection[Path], made: Sequence[Path]) -> None:
    """Whatever else has been put there meanwhile, such as a log, stays with its folder."""
    with suppress(OSError):
        for path in entries:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        for path in made:
            path.rmdir()
