"""What a site puts into a private sum, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal

MAX_WORD_BYTES = 510
"""The longest word, as UTF-8."""

MAX_WORDS = 100_000
"""The most words at one site, and in the union."""


@dataclass(frozen=True)
class Survey:
    """One site's side of a sum.

    `numbers` gets the union of all sites' words, in the order they share, and returns as many signed
    integers as every other site does. Each total must fit a signed integer of `bits` bits. Words are
    compared exactly, so tidy them first. With one bit, a total only says whether it is five or more.
    """

    words: Sequence[str]
    numbers: Callable[[Sequence[str]], Sequence[int]]
    bits: Literal[1, 64, 256] = 64


@dataclass(frozen=True)
class Tally:
    """An opened sum. `placeholders` names each word to the server, in hex; it sets the vocabulary's order."""

    vocabulary: tuple[str, ...]
    placeholders: tuple[str, ...]
    totals: tuple[int, ...]
    roster: tuple[str, ...]


def plain_tally(surveys: Mapping[str, Survey]) -> Tally:
    """The same sum in clear, for data that is all in one place. Its placeholders are unkeyed hashes."""
    words = {word for survey in surveys.values() for word in survey.words}
    by_placeholder = dict(sorted((sha256(word.encode()).hexdigest()[:32], word) for word in words))
    vocabulary = tuple(by_placeholder.values())
    columns = zip(*(survey.numbers(vocabulary) for survey in surveys.values()), strict=True)
    totals = tuple(sum(map(int, column)) for column in columns)
    return Tally(vocabulary, tuple(by_placeholder), totals, tuple(sorted(surveys)))
