"""The names of a Dataset's classes, which wrappers such as Subset and ConcatDataset hide."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, Subset

from unskew.base.text import printable

log = logging.getLogger(__name__)

Origin = Callable[[int], tuple[Any, int]]  # from an index to the Dataset that holds the item, and its index


def named_labels(name: str, dataset: Any, y: NDArray[Any]) -> tuple[NDArray[Any], Any]:
    """The labels that the items give, as `array_labels` takes them: by name, wherever that is certain."""
    if y.dtype.kind not in "iu" or y.ndim != 1:
        return y, getattr(dataset, "classes", None)
    if _names(dataset) is not None and getattr(dataset, "target_transform", None) is None:
        return y, _names(dataset)
    origins = list(map(_origin(dataset), range(len(y))))
    names = {key: _names(inner) for key, inner in {id(inner): inner for inner, _ in origins}.items()}
    if all(known is None for known in names.values()):
        return y, None
    try:
        labels = [_own_label(inner, at) for inner, at in origins]
        if labels == y.tolist() and min(labels) >= 0:
            return np.array(
                [names[id(inner)][n] for (inner, _), n in zip(origins, labels, strict=True)]
            ), None
    except Exception:  # the user's code, or a part without names
        log.debug("No class names.", exc_info=True)
    log.warning(
        "%s changes the labels of the data that it wraps, or not all of that names its classes, so they stay "
        "numbers. Make sure that all sites number them alike, or give the Dataset a list `classes`.",
        printable(name),
    )
    return y, None


def _names(dataset: Any) -> Any:
    numbers = getattr(dataset, "class_to_idx", None)
    if isinstance(numbers, Mapping) and set(numbers.values()) == set(range(len(numbers))):
        return getattr(dataset, "classes", sorted(numbers, key=numbers.__getitem__))
    return getattr(dataset, "classes", None)


def _origin(dataset: Any) -> Origin:
    """Down to the first Dataset that names its classes, through any wrapper around a single one."""
    if _names(dataset) is not None:
        return lambda index: (dataset, index)
    if isinstance(dataset, Subset):
        whole = _origin(dataset.dataset)
        return lambda index: whole(int(dataset.indices[index]) % len(dataset.dataset))  # type: ignore[arg-type]
    if isinstance(dataset, ConcatDataset):
        parts, starts = [_origin(part) for part in dataset.datasets], [0, *dataset.cumulative_sizes]

        def in_part(index: int) -> tuple[Any, int]:
            part = bisect.bisect_right(starts, index) - 1
            return parts[part](index - starts[part])

        return in_part
    held = [value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, Dataset)]
    if len(held) == 1 and held[0] is not dataset:
        return _origin(held[0])
    return lambda index: (dataset, index)


def _own_label(dataset: Any, index: int) -> int:
    """The position in the Dataset's own names, before any `target_transform`."""
    return int(dataset.targets[index] if hasattr(dataset, "targets") else dataset[index][1])
