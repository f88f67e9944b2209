"""Predictions as CSV that a spreadsheet opens without running any of it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?|[+-]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # some locales split at ; or a tab, which would start a new cell
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # what could drive a terminal


def prediction_lines(
    kept: Sequence[tuple[str, NDArray[np.str_]]],
    predictions: NDArray[np.str_],
    probabilities: NDArray[np.float64],
    classes: Sequence[str],
) -> Iterator[str]:
    """A header, then for each row: `kept`, the prediction, its confidence, and the shares of `classes`."""
    names = ["prediction", "confidence", *(f"p_{name}" for name in classes)]
    for name, _ in reversed(kept):
        while name in names:
            name = f"input_{name}"
        names.insert(0, name)
    yield ",".join(map(cell, names))
    texts = zip(*(values.tolist() for _, values in kept), predictions.tolist(), strict=True)
    numbers = np.column_stack([probabilities.max(axis=1), probabilities[:, : len(classes)]])
    for words, row in zip(texts, numbers, strict=True):
        shares = [f"{share:.6f}" if words[-1] else "" for share in row.tolist()]
        yield ",".join([*map(cell, words), *shares])


def escaped(text: str) -> str:
    """With control characters spelt out as JSON does it. Tabs and line breaks stay."""
    return _CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", text)


@lru_cache(maxsize=4096)
def cell(text: str) -> str:
    """One CSV field. What would be taken for a formula gets a leading apostrophe; -1.5 stays a number."""
    text = escaped(text)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
