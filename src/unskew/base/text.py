"""Users' and peers' text, made safe to show."""

from __future__ import annotations

import re
from collections.abc import Iterable


def printable(text: str, limit: int = 200) -> str:
    """One line without control characters, so that text cannot forge log lines or drive a terminal."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:limit])
    return shown + ("…" if len(text) > limit else "")


def listed(names: Iterable[str], most: int = 8) -> str:
    """'a, b, c', or 'a, b and 40 more'."""
    shown = [printable(name, 60) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def natural_key(name: str) -> tuple[list[tuple[int, float, str]], str]:
    """Sorts site-2 before site-10, and the labels -1, 0.25, 0.5, 10 by value."""
    if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name):
        return [(0, float(name), "")], name
    pieces = re.findall(r"[0-9]+|[^0-9]+", name)
    return [(0, float(p), "") if p[0] in "0123456789" else (1, 0.0, p.casefold()) for p in pieces], name
