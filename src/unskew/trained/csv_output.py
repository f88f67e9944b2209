"""Predictions as CSV that a spreadsheet opens without running any of it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from unskew.tasks.task import OutputColumn

_ROWS = 1000  # written at once
_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?|[+-]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # some locales split at ; or a tab, which would start a new cell
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # what could drive a terminal


def prediction_lines(
    kept: Sequence[tuple[str, NDArray[np.str_]]], columns: Sequence[OutputColumn], lost: NDArray[np.bool_]
) -> Iterator[str]:
    """A header, then for each row `kept` and the task's `columns`, which are empty in the `lost` rows."""
    names = [column.name for column in columns]
    for name, _ in reversed(kept):
        while name in names:
            name = f"input_{name}"
        names.insert(0, name)
    yield ",".join(map(cell, names))
    for start in range(0, len(lost), _ROWS):
        rows = slice(start, start + _ROWS)
        texts = [[*map(cell, values[rows].tolist())] for _, values in kept]
        texts += [_cells(column.values[rows], column.form, lost[rows]) for column in columns]
        # A line with nothing on it would be skipped by whatever reads the file.
        yield from (",".join(row) or '""' for row in zip(*texts, strict=True))


def _cells(values: NDArray[Any], form: str, lost: NDArray[np.bool_]) -> list[str]:
    pairs = zip(values.tolist(), lost.tolist(), strict=True)
    return ["" if is_lost else format(value, form) if form else cell(value) for value, is_lost in pairs]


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
