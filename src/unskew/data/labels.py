"""The labels of one holder's rows, stored as a few names and an index per row."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.base.text import listed, natural_key, printable
from unskew.data.limits import MAX_CLASSES, MAX_NAME_BYTES
from unskew.data.names import best_spelling, class_key, tidy_value
from unskew.data.spec import DataSpec
from unskew.errors import InputError


@dataclass(frozen=True, eq=False)
class Labels:
    """Row i has the label `names[codes[i]]`. Names are distinct by `class_key`, and may be unused.

    Where a task has no classes, its targets are the `values` [n, ...], and the names only stratify a holdout.
    """

    names: tuple[str, ...]
    codes: NDArray[np.intp]
    values: NDArray[Any] | None = None

    @classmethod
    def numbers(cls, values: NDArray[Any]) -> Labels:
        return cls(("rows",), np.zeros(len(values), np.intp), values)

    def take(self, rows: NDArray[np.intp]) -> Labels:
        return Labels(self.names, self.codes[rows], None if self.values is None else self.values[rows])

    @classmethod
    def merged(cls, spellings: Sequence[str], codes: NDArray[Any]) -> Labels:
        """Join spellings of one name under the commonest, and put the names in natural order."""
        rows: Counter[str] = Counter()
        for spelling, count in zip(spellings, np.bincount(codes, minlength=len(spellings)), strict=True):
            rows[tidy_value(spelling)] += int(count)
        names = tuple(sorted(usual_spellings(rows).values(), key=natural_key))
        position = {class_key(name): index for index, name in enumerate(names)}
        return cls(names, np.array([position[class_key(s)] for s in spellings], dtype=np.intp)[codes])

    @classmethod
    def of(cls, labels: Iterable[Any]) -> Labels:
        spellings, codes = np.unique(np.asarray(labels), return_inverse=True)
        return cls.merged([str(spelling) for spelling in spellings], codes)

    @classmethod
    def concat(cls, parts: Sequence[Labels]) -> Labels:
        starts = np.cumsum([0, *(len(part.names) for part in parts)])
        codes = np.concatenate([part.codes + start for part, start in zip(parts, starts, strict=False)])
        joined = cls.merged([name for part in parts for name in part.names], codes)
        values = [part.values for part in parts if part.values is not None]
        if len({own.shape[1:] for own in values}) > 1:
            raise InputError("The sites' targets differ in shape, so their rows can't be pooled.")
        return replace(joined, values=np.concatenate(values)) if values else joined

    def counts(self) -> dict[str, int]:
        """Rows for each name that has any."""
        counts = np.bincount(self.codes, minlength=len(self.names)).tolist()
        return {name: count for name, count in zip(self.names, counts, strict=True) if count}


def usual_spellings(rows: Mapping[str, int]) -> dict[str, str]:
    """For each `class_key`, the spelling with the most rows."""
    by_key: dict[str, list[str]] = defaultdict(list)
    for spelling in rows:
        by_key[class_key(spelling)].append(spelling)
    most = {key: max(rows[spelling] for spelling in group) for key, group in by_key.items()}
    return {key: best_spelling(s for s in group if rows[s] == most[key]) for key, group in by_key.items()}


def read_labels(spellings: Sequence[str], codes: NDArray[Any], spec: DataSpec, source: str) -> Labels:
    """A file's labels, after `data.relabel`, and spelt as in `data.classes` where it lists them."""
    if len(spellings) > MAX_CLASSES and "*" not in spec.relabel:
        raise InputError(
            f"{source}: the label has {len(spellings):,} different values, such as {listed(spellings[:3])}, "
            f"and the limit is {MAX_CLASSES:,} classes. Check data.label, or for measurements data.task.",
            public="its label has too many different values",
        )
    by_key = {class_key(old): new for old, new in spec.relabel.items()}
    declared = {class_key(name): name for name in spec.classes or ()}
    names = []
    for spelling in spellings:
        # An exact match comes first, so that "a" and "A" can be renamed apart.
        renamed = spec.relabel.get(spelling, by_key.get(class_key(spelling), by_key.get("*", spelling)))
        name = tidy_value(declared.get(class_key(renamed), renamed))
        if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
            raise InputError(
                f"{source}: the label {printable(name, 40)!r} is empty or longer than {MAX_NAME_BYTES} "
                "bytes. Check data.label, or rename it with data.relabel.",
                public="one of its labels is empty or too long",
            )
        names.append(name)
    return Labels.merged(names, codes)
