"""Bytes by key, on disk, for what must be remembered between restarts."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Collection, Iterator, MutableMapping
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote, unquote

from unskew.base.files import make_folder, write_atomically
from unskew.errors import InputError

log = logging.getLogger(__name__)

_SUFFIX = ".kept"  # such a file starts with a checksum


class FolderStore(MutableMapping[str, bytes]):
    """A private file per key, each replaced atomically. A damaged one is an InputError."""

    def __init__(self, folder: Path, expendable: Collection[str] = ()) -> None:
        """The keys in `expendable` can be made again, so a damaged one is dropped with a warning."""
        make_folder(folder)
        self._folder, self._expendable = folder, expendable

    def _path(self, key: str) -> Path:
        return _path_in(self._folder, key)

    def __getitem__(self, key: str) -> bytes:
        try:
            return self._checked(key, self._path(key).read_bytes())
        except FileNotFoundError:
            raise KeyError(key) from None

    def _checked(self, key: str, stored: bytes) -> bytes:
        if stored[:4] == _checksum(key, value := stored[4:]):
            return value
        path = self._path(key)
        if key not in self._expendable:
            raise InputError(
                f"{path} is damaged. Restore it, or start afresh with another --out.",
                public="its stored state is damaged",
            )
        log.warning("%s is damaged, and will be made again.", path)
        del self[key]
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._path(key).exists()

    def __setitem__(self, key: str, value: bytes) -> None:
        write_atomically(self._path(key), _checksum(key, value) + value)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self._path(key).unlink()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(unquote(path.stem) for path in self._folder.iterdir() if path.suffix == _SUFFIX))

    def __len__(self) -> int:
        return sum(1 for _ in self)


@lru_cache(maxsize=256)
def _path_in(folder: Path, key: str) -> Path:
    return folder / f"{quote(key, safe='')}{_SUFFIX}"


def _checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4)
