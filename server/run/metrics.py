"""metrics.jsonl, which a restart cuts back to the checkpoint."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import IO

from unskew.base.files import owner_only, replacing

log = logging.getLogger(__name__)


def reopened(path: Path, rounds: int, length: int) -> IO[bytes]:
    """For appending after these `rounds`, which took `length` bytes. Damaged lines are dropped."""
    with open(path, "a+b", opener=owner_only) as file:
        file.truncate(min(length, size := file.tell()))
        file.seek(0)
        is_whole = size >= length and all(_is_sound(line, rounds) for line in file)
    if not is_whole:
        log.warning("%s is damaged, so the report will lack some rounds. The model is not affected.", path)
        with replacing(path) as scratch, path.open("rb") as old, scratch.open("wb") as new:
            new.writelines(line for line in old if _is_sound(line, rounds))
    return path.open("ab", buffering=0)


def _is_sound(line: bytes, rounds: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["round"] <= rounds)
    except (ValueError, KeyError, TypeError):
        return False
