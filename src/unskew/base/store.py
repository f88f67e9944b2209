"""Bytes by key, on disk, for what must be remembered between restarts."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from unskew.base.files import make_folder, write_atomically
from unskew.errors import InputError

log = logging.getLogger(__name__)

# The suffix is the format. The first starts with a checksum; the second, which 0.1 wrote, is the bare value.
_CHECKED, _BARE = ".kept", ".bin"


class FolderStore(MutableMapping[str, bytes]):
    """A private file per key, each replaced atomically. A damaged one is an InputError."""

    def __init__(self, folder: Path, expendable: Collection[str] = ()) -> None:
        """The keys in `expendable` can be made again, so a damaged one is dropped with a warning."""
        make_folder(folder)
        self._folder, self._expendable = folder, expendable

    def _path(self, key: str, suffix: str) -> Path:
        return self._folder / f"{quote(key, safe='')}{suffix}"

    def __getitem__(self, key: str) -> bytes:
        with suppress(FileNotFoundError):
            return self._checked(key, self._path(key, _CHECKED).read_bytes())
        with suppress(FileNotFoundError):
            return self._path(key, _BARE).read_bytes()
        raise KeyError(key)

    def _checked(self, key: str, stored: bytes) -> bytes:
        if stored[:4] == _checksum(key, value := stored[4:]):
            return value
        path = self._path(key, _CHECKED)
        if key not in self._expendable:
            raise InputError(
                f"{path} is damaged. Restore it, or start afresh with another --out.",
                public="its stored state is damaged",
            )
        log.warning("%s is damaged, and will be made again.", path)
        del self[key]
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and any(self._path(key, end).exists() for end in (_CHECKED, _BARE))

    def __setitem__(self, key: str, value: bytes) -> None:
        write_atomically(self._path(key, _CHECKED), _checksum(key, value) + value)
        self._path(key, _BARE).unlink(missing_ok=True)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        for suffix in (_BARE, _CHECKED):  # in this order, no crash brings an older value back
            self._path(key, suffix).unlink(missing_ok=True)

    def __iter__(self) -> Iterator[str]:
        paths = (path for path in self._folder.iterdir() if path.suffix in (_CHECKED, _BARE))
        return iter(sorted({unquote(path.stem) for path in paths}))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4)
