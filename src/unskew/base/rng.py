"""Random streams named by their purpose, so that no draw depends on the draws before it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable

from unskew.base.lazy import np


def seed_for(seed: int, *purpose: str | int) -> int:
    """A 63-bit seed that depends only on the job's seed and the purpose, such as ("batches", round, site)."""
    text = "\0".join(str(part) for part in (seed, *purpose))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(seed_for(seed, *purpose))


def streams(seed: int, *occasion: str | int) -> Callable[[str], np.random.Generator]:
    """One stream for each name, made when it is first asked for."""
    made: dict[str, np.random.Generator] = {}

    def named(name: str) -> np.random.Generator:
        if name not in made:
            made[name] = stream(seed, name, *occasion)
        return made[name]

    return named
