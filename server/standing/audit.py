"""The standing server's audit.jsonl: a line for each thing that an operator does, before it takes effect."""

from __future__ import annotations

import json
import threading
import time
from pathlib import Path
from typing import Any

from unskew.base.files import append_line
from unskew.server.standing.queue import now

FORMAT = 1
QUIET_SECONDS = 60.0  # `submit --wait` asks every second, and a refused caller may go on trying


class OperatorLog:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._recent: dict[str, float] = {}

    def record(self, who: str, address: str, action: str, **details: Any) -> None:
        entry = {"format": FORMAT, "time": now(), "operator": who, "address": address, "action": action}
        with self._lock:
            append_line(self._path, json.dumps(entry | details).encode())

    def record_once(self, who: str, address: str, action: str, **details: Any) -> None:
        """For what changes nothing: the same again within a minute gets no line of its own."""
        key, moment = repr((who, action, details)), time.monotonic()
        with self._lock:
            self._recent = {key: at for key, at in self._recent.items() if moment - at < QUIET_SECONDS}
            if key in self._recent:
                return
            self._recent[key] = moment
        self.record(who, address, action, **details)
