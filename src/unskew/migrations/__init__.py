"""What earlier versions stored, brought to today's form. No other package knows of those versions.

To change a format, add a step to its list here. A step takes a file's content and its folder, and returns the
next format's content. It writes nothing, so a read-only folder opens, and a kill loses nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from unskew.base.folders import read_json
from unskew.errors import InputError
from unskew.migrations import editions, runs

Step = Callable[[dict[str, Any], Path], dict[str, Any]]

STEPS: dict[str, list[Step]] = {  # the first leads from format 1 to 2
    "run": [runs.with_plan],
    "checkpoint": [runs.with_exchanges, lambda saved, _: saved],
    "comparison": [runs.comparison_with_defaults],
    "model": [lambda card, _: {"rules": 1} | card, editions.card_with_reading_keys],
}


def newest(kind: str) -> int:
    """The format that this version writes."""
    return len(STEPS[kind]) + 1


def upgraded(kind: str, content: dict[str, Any], path: Path) -> dict[str, Any]:
    """The `content` of the file at `path`, in the newest format. It must not be in a later one."""
    try:
        for step in STEPS[kind][max(content["format"], 1) - 1 :]:
            content = step(content, path.parent)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is damaged. Restore it, or choose another folder.") from None
    return content | {"format": newest(kind)}


def read(kind: str, path: Path, needs: Collection[str] = ()) -> dict[str, Any]:
    return upgraded(kind, read_json(path, needs, newest(kind)), path)
