"""Class names as the numbers that splits and corruptions work on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.base.text import natural_key
from unskew.data.labels import Labels
from unskew.data.names import best_spelling, class_key
from unskew.data.raw import RawData
from unskew.data.spec import DataSpec
from unskew.data.targets import TARGETS
from unskew.data.targets.target import Bands
from unskew.simulation.splits import Ints


def distinct(columns: Iterable[NDArray[Any]], declared: Sequence[str] | None = None) -> tuple[str, ...]:
    """The values that occur, once each however they are spelt: `declared` ones first, then natural order."""
    spellings: dict[str, list[str]] = {}
    for value in {value for column in columns for value in column.tolist()}:
        spellings.setdefault(class_key(value), []).append(value)
    first = [name for name in declared or () if spellings.pop(class_key(name), None)]
    return (*first, *sorted(map(best_spelling, spellings.values()), key=natural_key))


class Numbering:
    """Turns names into their places in `names`, and back."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._places = {class_key(name): place for place, name in enumerate(names)}

    def __len__(self) -> int:
        return len(self.names)

    def numbers(self, column: NDArray[Any]) -> Ints:
        """-1 stands for a value that is not among the names."""
        values, inverse = np.unique(column, return_inverse=True)
        places = [self._places.get(class_key(value), -1) for value in values.tolist()]
        return np.array(places, dtype=np.int64)[inverse]

    def of(self, raw: RawData) -> Ints:
        return self.numbers(raw.labels)

    def named(self, numbers: Ints) -> NDArray[np.str_]:
        return np.array(self.names)[numbers]


class Banding(Numbering):
    """For a task without classes: bands of the targets stand in for them."""

    def __init__(self, bands: Bands) -> None:
        super().__init__(bands.names)
        self._of = bands.of

    def of(self, raw: RawData) -> Ints:
        assert raw.target_values is not None
        return self._of(raw.target_values).astype(np.int64)


def numbering(sources: Sequence[RawData], spec: DataSpec) -> Numbering:
    targets = [raw.targets for raw in sources if raw.targets]
    if spec.has_classes or (values := Labels.concat(targets).values) is None:
        return Numbering(distinct((raw.labels for raw in sources), spec.classes))
    return Banding(TARGETS[spec.task_name].bands(values, spec))
