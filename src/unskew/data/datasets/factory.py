"""A torch Dataset from the user's own `module:factory`."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Dataset, Subset

from unskew.data.arrays import array_labels, as_stored
from unskew.data.datasets.class_names import named_labels
from unskew.data.datasets.rows import DatasetRows, checked_target
from unskew.data.datasets.source import Source, borrowed, failed
from unskew.data.labels import Labels
from unskew.data.names import class_key
from unskew.data.raw import fingerprint
from unskew.data.schema import TrainedSpec
from unskew.data.spec import DataSpec, factory_of
from unskew.errors import InputError

log = logging.getLogger(__name__)

_SPOT_CHECKS = 16


def read_dataset(source: str, spec: DataSpec, *, labelled: bool, allow: Sequence[str]) -> DatasetRows:
    """Call `factory()`, which returns a Dataset with a length, or one to train on and one to score."""
    module, factory = factory_of(source) or ("", "")
    name = f"{Path(module).stem if module.endswith('.py') else module}:{factory}"
    if not {name, source} & set(allow):
        raise InputError(
            f"The data {name} is Python code, which runs only with --allow {name}.",
            public="its data is code that was not allowed",
        )
    try:
        found = getattr(_imported(module), factory)()
        training, scoring = found if (has_two := _is_two(found)) else (found, found)
        length, scored = len(training), len(scoring)
    except Exception as error:
        raise failed(name, error) from error
    _check_lengths(name, length, scored)
    origin, items = Source(name, training, scoring, spec.raw), np.empty((length, 2), dtype=object)
    items[:, 0], items[:, 1] = origin, range(length)
    with borrowed():
        _check_form(name, scoring, collated=bool(spec.collate))
        rows = DatasetRows(name, None, items, owners_in(origin), origin.varies())
        if rows.is_random and not has_two and _is_scored(source, spec):
            raise InputError(
                f"{name} gives an item in another form each time, so its scores would be of augmented rows. "
                "Have the factory return two Datasets over the same rows: (to train on, to score without "
                "augmentation).",
                public="its Dataset augments the rows that are to be scored",
            )
        if spec.collate:
            return replace(rows, targets=_unread(length), is_collated=True)
        first = origin.labelled(0)[0]
        dtype = as_stored(name, first[None]).dtype.name if spec.raw else None
        rows = replace(rows, sample_shape=first.shape, sample_dtype=dtype)
        return _labelled(rows, origin, spec) if labelled else rows


def _is_two(found: Any) -> bool:
    is_pair = isinstance(found, tuple) and len(found) == 2
    return is_pair and all(isinstance(part, Dataset | list) or _is_duck(part) for part in found)


def _is_duck(part: Any) -> bool:
    """A Dataset that is no subclass of torch's, and neither an array nor an item."""
    is_data = isinstance(part, tuple | dict | str) or hasattr(part, "dtype")
    return hasattr(part, "__getitem__") and hasattr(part, "__len__") and not is_data


def _is_scored(source: str, spec: DataSpec) -> bool:
    return isinstance(spec, TrainedSpec) or (source == spec.test if spec.test else spec.holdout > 0)


def _check_lengths(name: str, length: int, scored: int) -> None:
    if not length:
        raise InputError(f"{name} has no rows.", public="its data has no rows")
    if length != scored:
        raise InputError(
            f"{name} returns Datasets of {length:,} and {scored:,} rows. Both must have the same rows, "
            "with and without augmentation; unskew holds rows back itself, and a test set is data.test.",
            public="its Dataset failed",
        )


def _labelled(rows: DatasetRows, source: Source, spec: DataSpec) -> DatasetRows:
    spots = range(0, len(rows), 1 + len(rows) // _SPOT_CHECKS)
    if spec.task_name == "custom":
        shape = None
        for index in spots:
            shape = checked_target(source, index, source.labelled(index)[1], shape).shape
        return replace(rows, targets=_unread(len(rows)), target_shape=shape)
    y, classes = _labels(source, spots), getattr(source.scoring, "classes", None)
    if not spec.verbatim:
        y, classes = named_labels(source.name, source.scoring, y)
    return replace(rows, targets=array_labels(source.name, y, classes, spec))


def _unread(length: int) -> Labels:
    """Stands in for targets that are read with each batch."""
    return Labels.numbers(np.zeros(length, np.uint8))


def owners_in(source: Source) -> NDArray[np.uint64] | None:
    with source.blamed(": reading its `groups`"):
        groups = _groups(source.training) or _groups(source.scoring)
        if groups and len(groups) != len(source.scoring):
            raise ValueError(f"it has {len(groups):,} groups for {len(source.scoring):,} rows")
    return (
        np.array([fingerprint(class_key(str(own)).encode()) for own in groups], np.uint64) if groups else None
    )


def _groups(dataset: Any) -> list[Any]:
    """Also from behind Subset and ConcatDataset, which hide them."""
    if (own := getattr(dataset, "groups", None)) is not None:
        return list(own.tolist() if hasattr(own, "tolist") else own)
    if isinstance(dataset, Subset):
        return [whole[index] for index in dataset.indices] if (whole := _groups(dataset.dataset)) else []
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else ()
    return [group for part in parts for group in _groups(part)]


def _check_form(name: str, dataset: Any, *, collated: bool) -> None:
    remedy = None
    if hasattr(dataset, "dataset") and not hasattr(dataset, "__getitem__"):
        remedy = "a DataLoader. Return its `dataset`; unskew makes the batches"
    elif isinstance(dataset, tuple) and len(dataset) == 2 and hasattr(dataset[0], "__len__"):
        is_item = isinstance(dataset[0], tuple | list)
        remedy = None if is_item else "a pair. Return one Dataset: for tensors, TensorDataset(x, y)"
    if remedy:
        raise InputError(f"{name} returns {remedy}.", public="its Dataset failed")
    with suppress(Exception):  # reading the item again says what is wrong
        if isinstance(item := dataset[0], tuple | list) and len(item) > 2 and not collated:
            log.warning(
                "%s: an item has %d parts. The first is the sample and the second the label; the rest are "
                "not used, unless you set model.step.",
                *(name, len(item)),
            )


def _imported(module: str) -> Any:
    """From the file's own folder, or else the working folder and the import path."""
    is_file = module.endswith(".py")
    folder = str(Path(module).absolute().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        imported = importlib.import_module(Path(module).stem if is_file else module)
    finally:
        sys.path.remove(folder)
    if is_file and Path(imported.__file__ or "").resolve() != Path(module).resolve():
        raise ImportError(f"another module is already named {imported.__name__}; rename {module}")
    return imported


def _labels(source: Source, spots: range) -> NDArray[Any]:
    """From `targets`, as in torchvision, if a few items bear it out; else by reading every item."""

    def label(index: int) -> Any:
        if (value := source.labelled(index)[1]) is None:
            raise InputError(f"{source.name}: each item must be (sample, label).", public="it has no labels")
        return np.asarray(value)

    with suppress(ValueError):  # ragged
        listed = np.asarray(getattr(source.scoring, "targets", ()))
        if listed.shape == (spots.stop,) and all(label(index).tolist() == listed[index] for index in spots):
            return listed
    shape, labels = label(0).shape, []
    for index in range(spots.stop):
        found = label(index)
        labels.append(
            (found if found.shape == shape else checked_target(source, index, found, shape)).tolist()
        )
    return np.array(labels)
