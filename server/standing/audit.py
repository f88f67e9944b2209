"""The standing server's audit.jsonl: a line for each thing that an operator does, before it takes effect."""

from __future__ import annotations

import json
import logging
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from unskew.base.files import append_line
from unskew.server.standing.queue import now

log = logging.getLogger(__name__)

FORMAT = 1
MOST_OWED = 10_000
QUIET_SECONDS = 60.0  # `submit --wait` asks every second, and a refused caller may go on trying


class OperatorLog:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        self._recent: dict[str, float] = {}
        self._owed: deque[bytes] = deque()  # lines for which the disk had no room

    def record(self, who: str, address: str, action: str, **details: Any) -> None:
        """Raises if the line cannot be written."""
        with self._lock:
            self._write_owed()
            append_line(self._path, _line(who, address, action, details))

    def record_anyway(self, who: str, address: str, action: str, **details: Any) -> None:
        """For what an operator needs most when the disk is full. The line then waits for room."""
        with self._lock:
            try:
                self.record(who, address, action, **details)
            except OSError as error:
                line = _line(who, address, action, details)
                log.warning("Cannot write to %s yet (%s): %s", self._path, error.strerror, line.decode())
                if len(self._owed) < MOST_OWED:
                    self._owed.append(line)

    def record_once(self, who: str, address: str, action: str, **details: Any) -> None:
        """For what changes nothing: the same again within a minute gets no line of its own."""
        key, moment = repr((who, action, details)), time.monotonic()
        with self._lock:
            self._recent = {key: at for key, at in self._recent.items() if moment - at < QUIET_SECONDS}
            if key not in self._recent:
                self._recent[key] = moment
                self.record_anyway(who, address, action, **details)

    def catch_up(self) -> None:
        with self._lock, suppress(OSError):
            self._write_owed()

    def _write_owed(self) -> None:
        while self._owed:
            append_line(self._path, self._owed[0])
            self._owed.popleft()


def _line(who: str, address: str, action: str, details: dict[str, Any]) -> bytes:
    entry = {"format": FORMAT, "time": now(), "operator": who, "address": address, "action": action}
    return json.dumps(entry | details).encode()
