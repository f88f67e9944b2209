"""Which warnings a person has seen in the job at hand."""

from __future__ import annotations

_MOST = 10_000
_shown: set[str] = set()


def is_new(warning: str) -> bool:
    if len(_shown) >= _MOST:
        forget()
    new = warning not in _shown
    _shown.add(warning)
    return new


def forget() -> None:
    """Another job begins, whose operator must see its warnings too."""
    _shown.clear()
