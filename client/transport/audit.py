"""audit.jsonl: a line for everything that a site sends, written before it leaves."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from unskew.base.files import append_line
from unskew.errors import RunError

FORMAT = 1


class Unrecorded(RunError):
    """The log cannot be written, so nothing was sent."""


class Audit:
    """With no path, it records nothing. A reply that is sent again after a lost link gets a second line."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.job: str | None = None  # its hash; unknown until the server has first been greeted

    def record(self, kind: str, pieces: Iterable[bytes | memoryview]) -> None:
        if self._path is None:
            return
        digest, size = hashlib.sha256(), 0
        for piece in pieces:
            digest.update(piece)
            size += len(piece)
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        entry = {"format": FORMAT, "time": now, "job": self.job, "kind": kind, "bytes": size}
        try:
            append_line(self._path, json.dumps(entry | {"sha256": digest.hexdigest()}).encode())
        except OSError as error:
            raise Unrecorded(
                f"Cannot write {self._path}: {error.strerror}. The site sends nothing that it cannot record."
            ) from None
