"""Version 0.2 numbered how files were read and how `auto` chose. 1, or no number, stood for 0.1's way."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FIRST_READING = {"verbatim": True, "image_bits": 8}
_PIVOT = {"first_year": {"*": 1940}}  # whatever the column


def edition_of(record: Mapping[str, Any], of: str) -> int:
    """Of "reading" or "auto"."""
    return int(record.get("edition", {}).get(of, 1))


def released_defaults(record: Mapping[str, Any]) -> dict[str, Any]:
    """What the keys that its job leaves out mean in a run or a comparison that 0.1 or 0.2 began.

    The server gets these from its folder and each site from its own. A key whose default would change such a
    run goes here, with the value that leaves the run as it was.
    """
    reading = _FIRST_READING if edition_of(record, "reading") == 1 else {}
    keys = reading | _PIVOT | {"group": False, "detect": False}
    return {f"data.{key}": value for key, value in keys.items()} | {
        "privacy.guard": False,
        "model.norm": "none",
        "simulation.deal": "rows",
    }


def is_released(defaults: Mapping[str, Any]) -> bool:
    """Whether these are the defaults of a run that 0.1 or 0.2 began."""
    return "data.group" in defaults


def card_with_reading_keys(card: dict[str, Any], folder: Path) -> dict[str, Any]:
    pivot = _PIVOT if card["data"].get("dates") else {}
    return card | {"data": card["data"] | pivot | {1: _FIRST_READING, 2: {}}[card["rules"]]}
