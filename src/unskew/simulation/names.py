"""Names for simulated sites that also work as names of kits and files."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

_LONGEST = 48
# Folders that `provision` writes, files that `split` writes, and files that Windows refuses.
_RESERVED = {"server", "authority", "test", "job", "con", "prn", "aux", "nul"} | {
    f"{device}{number}" for device in ("com", "lpt") for number in range(10)
}


def site_names(wishes: Sequence[str]) -> list[str]:
    """A safe name for each wish, distinct even where a file system ignores case."""
    names = [""] * len(wishes)
    wished = {wish.lower() for wish in wishes}
    taken: set[str] = set()
    clashes: Counter[str] = Counter()
    # Wishes that are already safe go first, so that "a b" never takes the name of "a-b".
    for index in sorted(range(len(wishes)), key=lambda i: _safe(wishes[i]) != wishes[i]):
        base = name = _safe(wishes[index])
        while name.lower() in taken or (name != base and name.lower() in wished):
            clashes[base] += 1
            name = f"{base}-{clashes[base] + 1}"
        taken.add(name.lower())
        names[index] = name
    return names


def stems(sources: Sequence[str]) -> list[str]:
    """Each file's stem, after its folder's name where two share one (north/data.csv, south/data.csv)."""
    paths = [Path(source) for source in sources]
    uses = Counter(path.stem.lower() for path in paths)
    return [p.stem if uses[p.stem.lower()] == 1 else f"{p.parent.name}-{p.stem}" for p in paths]


def _safe(wish: str) -> str:
    letters = "".join(c for c in unicodedata.normalize("NFKD", wish) if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", letters)[:_LONGEST].strip("._-") or "site"
    return f"site-{name}" if name.lower().partition(".")[0] in _RESERVED else name
