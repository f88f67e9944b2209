"""Figures and lists, worded alike in the terminal and in the reports."""

from __future__ import annotations

from collections.abc import Sequence

from unskew.base.text import printable


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


def size(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.1f} TB"


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def joined(names: Sequence[str], word: str = "and") -> str:
    """'a, b and c'."""
    *first, last = (printable(name) for name in names)
    return f"{', '.join(first)} {word} {last}" if first else last
