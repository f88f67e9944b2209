"""Several labels in one cell, such as Edema|Mass."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
import polars as pl

from unskew.base.text import listed, printable
from unskew.data.labels import usual_spellings
from unskew.data.names import class_key, tidy
from unskew.data.schema import TrainedSpec
from unskew.data.spec import DataSpec
from unskew.data.tables.cells import GAPS, Unsettled, Values, is_number
from unskew.data.tables.columns import Coded
from unskew.data.tables.outcomes.flags import check_blanks, count_blanks

_SEPARATORS = "|;,+/&"
_NOTHING = frozenset({"no finding", "no findings", "none", "normal", "nil"})


def read_lists(cells: pl.Series, spec: DataSpec, source: str) -> Values:
    """[n, classes]: whether each cell names each of `data.classes`. Other names in it are passed over."""
    coded, classes = Coded.of(cells), [class_key(name) for name in spec.classes or ()]
    renamed = {class_key(old): class_key(new) for old, new in spec.relabel.items()}
    gaps = (GAPS - set(renamed)) | set(map(class_key, spec.missing_in(cells.name)))
    separators = "".join(each for each in _SEPARATORS if each not in "".join([*classes, *renamed])) or "|"
    flags = np.full((len(coded.spellings), len(classes)), np.nan)
    for row, cell in zip(flags, coded.spellings, strict=True):
        if class_key(cell) not in gaps:
            named = {renamed.get(key, key) for key in map(class_key, _parts(cell, separators))}
            row[:] = [name in named for name in classes]
    values: Values = flags[coded.codes]
    if not isinstance(spec, TrainedSpec):
        check_blanks(
            cells.name, count_blanks(coded), int((values == 0).all(axis=1).sum()), spec, source, "none"
        )
    return values


def refuse_lists(name: str, spellings: Collection[str], source: str) -> None:
    """Classes that are combinations of other classes are several labels."""
    for separator in _SEPARATORS:
        split = [_parts(cell, separator) for cell in spellings if separator in cell and not is_number(cell)]
        if not split:
            continue
        whole = [part for cell in spellings if separator not in cell for part in _parts(cell, separator)]
        alone = set(map(class_key, whole))
        joined = [parts for parts in split if len(parts) > 1 and alone.issuperset(map(class_key, parts))]
        if len(joined) >= (1 if separator in "|;" else 3):
            found = usual_spellings(dict.fromkeys([*whole, *(part for parts in split for part in parts)], 1))
            labels = sorted(label for key, label in found.items() if key not in _NOTHING)
            raise Unsettled(
                f"{source}: column {printable(name)!r} has several labels in a cell, as in "
                f'{printable(separator.join(joined[0]), 60)!r}. Set data.task = "multi-label", and list the '
                f"labels ({listed(labels, 5)}) in data.classes. If each combination is a class, set "
                'data.task = "classification".',
                public="its label has several labels in a cell; see data.task",
                guess={"task": "multi-label", "classes": labels},
                why="the labels that a cell may name",
            )


def _parts(cell: str, separators: str) -> list[str]:
    """Also of a list as JSON, Python or PostgreSQL writes it."""
    inner = re.sub(r"^[\[{](.*)[\]}]$", r"\1", cell.strip())
    parts = (tidy(part).strip("'\"") for part in re.split(f"[{re.escape(separators)}]", inner))
    return [part for part in parts if part]
