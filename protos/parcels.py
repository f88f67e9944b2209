"""Folders of files on their way between an operator and the server, and the names that may travel.

No name that passes these checks can lead out of the folder that it is joined to.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from unskew.base.files import make_folder, owner_only
from unskew.base.text import listed, printable
from unskew.errors import BadMessage, InputError
from unskew.protos.channel import WHOLE
from unskew.protos.standing_pb2 import Piece

MOST_FILES = 200_000
TEST, WEIGHTS, MODEL = "test", "weights", "model"  # the folders of a submission's files

_ID = r"[0-9a-f][0-9a-f-]{3,39}"
_BARRED = r"\x00-\x1f/\\" + ":" * (os.name == "nt")  # where a colon names a drive
_NAME = re.compile(rf"[^{_BARRED}]*[^{_BARRED}. ]")  # Windows drops a last dot or space


def is_id(text: str) -> bool:
    return bool(re.fullmatch(_ID, text))


def is_key(text: str) -> bool:
    """A job's id, or for one run of a comparison ID.NAME."""
    return bool(re.fullmatch(rf"{_ID}(\.[a-z0-9][a-z0-9_-]{{0,79}})?", text))


def id_of(key: str) -> str:
    return key.partition(".")[0]


def whole_id(name: str, ids: Iterable[str]) -> str:
    """The id that a job's number stands for. Any other name comes back as it is."""
    found = sorted({id_ for id_ in ids if name.isdigit() and id_.partition("-")[0] == name.zfill(4)})
    if len(found) > 1:
        raise InputError(f"Several jobs have the number {name}: {listed(found)}. Give the whole id.")
    return found[0] if found else name


def folder_of(out: Path, key: str) -> Path:
    """Of a run, at the server and at a site alike."""
    id_, _, name = key.partition(".")
    return out / id_ / "runs" / name if name else out / id_


def is_plain(path: str) -> bool:
    names = path.split("/")
    return len(names) <= 32 and all(_NAME.fullmatch(name) and len(name.encode()) <= 255 for name in names)


def pieces(files: Mapping[str, Path]) -> Iterator[Piece]:
    for name, path in files.items():
        with path.open("rb") as file:
            yield Piece(path=name, data=file.read(WHOLE))
            while data := file.read(WHOLE):
                yield Piece(data=data)
    yield Piece(last=True)


def unpack(arriving: Iterable[Piece], folder: Path, most_bytes: float) -> None:
    """Write the files into a new, empty folder. BadMessage unless all came, and within the limits."""
    count = 0
    file: IO[bytes] | None = None
    with ExitStack() as held:
        for piece in arriving:
            if file is not None and (piece.path or piece.last):
                file.flush()
                os.fsync(file.fileno())
                held.close()
            if piece.last:
                return
            if (most_bytes := most_bytes - len(piece.data)) < 0:
                raise BadMessage("the files are larger than was said")
            if piece.path:
                if (count := count + 1) > MOST_FILES:
                    raise BadMessage(f"there are over {MOST_FILES:,} files")
                file = held.enter_context(_created(folder, piece.path))
            if file is None:
                raise BadMessage("some data belongs to no file")
            file.write(piece.data)
    raise BadMessage("the files were cut short")


def _created(folder: Path, name: str) -> IO[bytes]:
    if not is_plain(name):
        raise BadMessage(f"'{printable(name)}' is not a plain relative path")
    try:
        make_folder((folder / name).parent)
        return open(folder / name, "xb", opener=owner_only)
    except (FileExistsError, NotADirectoryError):
        raise BadMessage(f"'{printable(name)}' clashes with an earlier file") from None
