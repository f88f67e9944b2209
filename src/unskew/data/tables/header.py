"""Finding where a table starts among a file's first rows, and what its columns are called."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from unskew.base.text import listed, printable
from unskew.data.names import class_key, name_key, tidy
from unskew.data.schema import CategoryColumn, trained_columns
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, GAPS_AMONG_NUMBERS, is_number
from unskew.errors import InputError

log = logging.getLogger(__name__)

HEAD = 200  # rows looked at

Row = Sequence[str]


class Header(NamedTuple):
    """`names` may hold empty text. The data starts at row `start` of the head."""

    names: list[str]
    start: int


def find_header(head: Sequence[Row], spec: DataSpec, source: str, *, labelled: bool) -> Header:
    filled = [sum(bool(cell.strip()) for cell in row) for row in head]
    notes = len(list(takewhile(lambda row: row and row[0].startswith("#"), head)))
    if 1 < notes < len(head) - 1 and _is_header(head[notes], head[notes + 1 :], sure=True):
        filled[:notes] = [0] * notes  # such as each column's title, description and type
    if not any(filled):
        raise InputError(f"{source} is empty.", public="its data has no rows")
    rows = [
        at for at, n in enumerate(filled) if 2 * n > max(filled) and not _is_comment(head[at], n, max(filled))
    ]
    rows = rows or [filled.index(max(filled))]
    # A title may have several cells, but the header comes no later than the first complete row.
    early = [at for at in rows if at <= filled.index(max(filled))] or rows[:1]
    known = set(trained_columns(spec))
    at = next((at for at, row in enumerate(head) if known and known <= set(map(name_key, row))), None)
    if at is None:
        at = next((at for at in (rows if labelled else early) if _has_names(head[at], spec)), None)
    is_numbered = bool(known) and all(re.fullmatch(r"column \d+", name) for name in known)
    named, sure = at is not None, bool(spec.columns) or is_numbered
    if not named:
        early = list(takewhile(lambda at: not (sure and known and _has_values(head[at], spec)), early))
        at = next((at for at in reversed(early) if _is_header(head[at], head[at + 1 :], sure=sure)), None)
    if at is None:
        full = head[rows[0]]
        at = next(at for at, row in enumerate(head) if at == rows[0] or _is_data(row, full, bool(known)))
        # A trained model's input may have only gaps in its last column.
        widths = (_width(head[at:]), len(head[at]))[:: -1 if known else 1]
        header = Header(given_names(widths, spec, source, labelled), at)
    elif spec.columns and not named and len(spec.columns) == _width(head[at:]):
        log.warning("%s: data.columns replaces its header (%s).", printable(source), listed(head[at], 4))
        header = Header(list(spec.columns), at + 1)
    else:
        header = Header(_names(head, at), at + 1)
    if titles := [" ".join(row).strip() for row in head[:at] if "".join(row).strip()]:
        log.info("%s: skipped what is above the table: %s", printable(source), listed(titles, 3))
    return header


def _is_comment(row: Row, filled: int, most: int) -> bool:
    return row[0].startswith("#") and filled < most


def _is_data(row: Row, full_row: Row, to_predict: bool) -> bool:
    """Whether a mostly empty row above the first full one belongs to the table."""
    cells = [(cell, below) for cell, below in zip(row, full_row, strict=False) if cell.strip()]
    alike = all(is_number(cell) == is_number(below) for cell, below in cells)
    return len(row) == len(full_row) and (
        to_predict or (alike and len(cells) > (not is_number("".join(row))))
    )


def _has_names(row: Row, spec: DataSpec) -> bool:
    keys = set(map(name_key, row))
    if spec.columns:
        return 2 * len(keys & set(map(name_key, spec.columns))) > len(keys)
    if any(name and name_key(name) in keys for name in (spec.text, *spec.files)):
        return True
    return spec.label_column is not None and name_key(spec.label_column) in keys and len(keys) > len(row) / 2


def _has_values(row: Row, spec: DataSpec) -> bool:
    """Whether a trained model knows this for a row of data, whatever the rows below it are."""
    columns = [column for column in trained_columns(spec).values() if isinstance(column, CategoryColumn)]
    categories = {class_key(name) for column in columns for name in column.categories}
    return any(class_key(cell) in categories or re.match(r"\s*[<>≤≥=$€£(-]*\s*\d", cell) for cell in row)


def _is_header(row: Row, below: Sequence[Row], *, sure: bool) -> bool:
    """Names stand out from what is below them. If `sure`, a row that could be data is taken for data."""
    gaps = GAPS | GAPS_AMONG_NUMBERS
    over_numbers, over_words = [], []
    for index, cell in enumerate(row):
        column = [key for r in below if index < len(r) and (key := r[index].strip().casefold()) not in gaps]
        if cell.strip().casefold() not in gaps and column:
            if 2 * sum(map(is_number, column[:20])) > len(column[:20]):
                over_numbers.append(is_number(cell))
            else:
                over_words.append(cell.strip().casefold() in column)
    numbers = [cell.strip() for cell in row if is_number(cell)]
    if over_numbers and not numbers:
        return True
    if sure:
        return False
    if len(numbers) > 2 and all(map(str.isdecimal, numbers)) and not any(over_words):  # 0, 1, 2 or years
        counts_up = all(int(after) == int(before) + 1 for before, after in pairwise(numbers))
        return counts_up or 2 * len(numbers) < len(row)
    if over_numbers:
        return 2 * sum(over_numbers) <= len(over_numbers) - any(over_words)
    return not numbers and 2 * sum(over_words) <= len(over_words) - bool(over_words)


def _names(head: Sequence[Row], at: int) -> list[str]:
    names = [tidy(cell) for cell in head[at]]
    names[0] = names[0].removeprefix("# ")
    below = [row for row in head[at + 1 :] if any(row)]
    if len(below) > 1 and all(len(row) == len(names) + 1 for row in below):
        row_names = all(row[-1].strip() for row in below[:5]) and len({row[0] for row in below}) == len(below)
        # R writes row names with no name above them. Otherwise each line ends in a separator.
        return ["", *names] if row_names else [*names, ""]
    return names


def _width(rows: Sequence[Row]) -> int:
    """Without columns at the right that are empty all the way down."""
    return max(index + 1 for row in rows for index, cell in enumerate(row) if cell.strip())


def given_names(widths: Sequence[int], spec: DataSpec, source: str, labelled: bool) -> list[str]:
    """For rows with no header, which have one of these numbers of columns."""
    if not spec.columns:
        return [f"column {number}" for number in range(1, widths[0] + 1)]
    labels = set(map(name_key, spec.target_columns or spec.columns[-1:]))
    without_label = [name for name in spec.columns if name_key(name) not in labels]
    for names in [list(spec.columns)] + [without_label] * (not labelled):
        if len(names) in widths:
            return names
    raise InputError(
        f"{source} has no header and {widths[0]} columns, but data.columns names {len(spec.columns)}.",
        public="it has another number of columns than data.columns",
    )
