"""audit.jsonl: a line for everything that a site sends, written before it leaves."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from unskew.base.files import append_line
from unskew.client.guards.guard import Guard
from unskew.errors import RunError
from unskew.protos.codec import encode
from unskew.protos.payload import Body, Payload
from unskew.protos.requests import Request

FORMAT = 1


class Unrecorded(RunError):
    """The log cannot be written, so nothing was sent."""


class Audit:
    """With no path, it records nothing. A reply that is sent again after a lost link gets a second line."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.lines = 0  # that it has recorded
        self.job: str | None = None  # its hash; unknown until the server has first been greeted

    def record(self, kind: str, pieces: Iterable[bytes | memoryview]) -> None:
        self.lines += 1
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


@dataclass
class Recorded(Guard):
    """The last guard. The transport records what it adds: greetings, errors, and replies sent again."""

    audit: Audit

    def reply(self, request: Request[Any], reply: Body) -> Body:
        self.audit.record(request.kind, encode(reply.payload()).pieces())
        return reply

    def excuse(self, words: Payload) -> None:
        self.audit.record("error", encode(words).pieces())
