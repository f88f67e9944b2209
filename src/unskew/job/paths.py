"""A job's paths are part of its identity, yet a file has many: through `..` or a link, or after a move.

So a folder records the paths with which it began, and a later job is compared as if it had used those.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unskew.job.job import Job

_KEYS = (("data", "source"), ("data", "test"), ("model", "weights"))


def paths_of(table: Mapping[str, Any]) -> list[str]:
    values = [table.get(section, {}).get(key) or [] for section, key in _KEYS]
    names = [name for value in values for name in ([value] if isinstance(value, str) else value)]
    return [name for name in names if Path(name).is_absolute()]


def respelt(job: Job, first: Sequence[str], *, moved: bool = True) -> Job:
    """Only for comparing. With `moved`, a file of `first` that is gone may have become its namesake."""
    for section, key in _KEYS:
        settings, spell = getattr(job, section), partial(_as_in, first, moved)
        if value := getattr(settings, key):
            new = spell(value) if isinstance(value, str) else tuple(map(spell, value))
            job = job.model_copy(update={section: settings.model_copy(update={key: new})})
    return job


def _as_in(first: Sequence[str], moved: bool, path: str) -> str:
    """A file's name must stay, since it may be a site's."""
    if path in first or not Path(path).is_absolute():
        return path
    namesakes = [old for old in first if Path(old).name == Path(path).name]
    same = [old for old in namesakes if os.path.realpath(old) == os.path.realpath(path)]
    gone = [old for old in namesakes if moved and not _exists(old)]
    return max(same or gone or [path], key=partial(_shared_end, path))


def _shared_end(one: str, other: str) -> list[bool]:
    return [a == b for a, b in zip(Path(one).parts[::-1], Path(other).parts[::-1], strict=False)]


def _exists(source: str) -> bool:
    """A Dataset's source is FILE.py:FACTORY."""
    return os.access(re.sub(r"(?<=\.py):\w+$", "", source), os.F_OK)
