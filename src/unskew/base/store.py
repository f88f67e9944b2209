"""Bytes by key, on disk, for what must be remembered between restarts."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from urllib.parse import quote, unquote

from unskew.base.files import write_atomically


class FolderStore(MutableMapping[str, bytes]):
    """A private file per key, each replaced atomically."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder

    def _path(self, key: str) -> Path:
        return self._folder / f"{quote(key, safe='')}.bin"

    def __getitem__(self, key: str) -> bytes:
        try:
            return self._path(key).read_bytes()
        except FileNotFoundError:
            raise KeyError(key) from None

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._path(key).exists()

    def __setitem__(self, key: str, value: bytes) -> None:
        write_atomically(self._path(key), value, 0o600)

    def __delitem__(self, key: str) -> None:
        try:
            self._path(key).unlink()
        except FileNotFoundError:
            raise KeyError(key) from None

    def __iter__(self) -> Iterator[str]:
        return (unquote(path.stem) for path in sorted(self._folder.glob("*.bin")))

    def __len__(self) -> int:
        return sum(1 for _ in self)
