"""A torch Dataset from the user's own `module:factory`."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from unskew.data.arrays import Arrays, array_labels, as_stored, as_type
from unskew.data.class_names import named_labels
from unskew.data.raw import RawData, mixed
from unskew.data.spec import DataSpec, factory_of
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.samples import Inputs
    from unskew.data.schema import Schema

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Source:
    name: str
    dataset: Any
    is_raw: bool

    def item(self, index: int) -> tuple[NDArray[Any], Any]:
        """The sample, and its label or None."""
        try:
            item = self.dataset[index]
            x, *rest = item if isinstance(item, tuple | list) else (item,)
            if not hasattr(x, "shape"):
                convert = ", as torchvision's ToTensor does" * hasattr(x, "getpixel")
                raise TypeError(f"its sample is of type {type(x).__name__}; return (tensor, label){convert}")
            if hasattr(x, "detach"):
                x = x.detach().cpu()
                x = x if self.is_raw and str(x.dtype) != "torch.bfloat16" else x.float()  # NumPy lacks it
            sample = np.atleast_1d(np.asarray(x, None if self.is_raw else np.float32))
            return sample, rest[0] if rest else None
        except Exception as error:
            raise _failed(f"{self.name}, item {index}", error) from error


@dataclass(frozen=True, eq=False)
class DatasetRows(RawData):
    """Each of `items` [n, 2] is a source and an index into it. Samples are used as the Dataset gives them."""

    items: NDArray[Any]
    sample_shape: tuple[int, ...]
    sample_dtype: str | None

    kind = "dataset"

    def __len__(self) -> int:
        return len(self.items)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sample_shape

    @property
    def dtype(self) -> str | None:
        return self.sample_dtype

    def fingerprints(self) -> NDArray[np.uint64]:
        """By position, since a Dataset's own transforms may be random."""
        return mixed(self.items[:, 1].astype(np.uint64))

    def inputs(self, schema: Schema) -> Inputs:
        from unskew.data.samples import Lazy, Scaling

        if self.shape != schema.input_shape:
            raise InputError(
                f"{self.name} gives samples of shape {list(self.shape)}, but the model takes "
                f"{list(schema.input_shape)}.",
                public="its samples have another shape",
            )
        scaling = None if schema.dtype else Scaling.of(schema.mean, schema.std, len(self.shape))
        load = partial(self._load, schema.dtype)
        return Lazy(self.items, load, scaling, prefetch=False)  # the user's code may not be thread-safe

    def save(self, folder: Path, stem: str) -> Path:
        return Arrays(self.name, self.targets, self._load(self.dtype, self.items)).save(folder, stem)

    def _load(self, dtype: str | None, items: NDArray[Any]) -> NDArray[Any]:
        batch = np.empty((len(items), *self.shape), dtype or np.float32)
        for row, (source, index) in enumerate(items):
            sample = source.item(index)[0]
            if sample.shape != self.shape or not (dtype or np.isfinite(sample).all()):
                raise InputError(
                    f"{source.name}, item {index}: every sample must be finite and of shape "
                    f"{list(self.shape)}; this one's shape is {list(sample.shape)}.",
                    public="one of its samples is not usable",
                )
            batch[row] = as_type(source.name, sample, dtype) if dtype else sample
        return batch

    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        return {"items": self.items[indices]}

    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        return {"items": np.concatenate([part.items for part in (self, *others)])}


def read_dataset(source: str, spec: DataSpec, *, labelled: bool, allow: Sequence[str]) -> DatasetRows:
    """Call `factory()`, which returns a Dataset of (sample, label) with a length, and perhaps `classes`."""
    module, factory = factory_of(source) or ("", "")
    name = f"{Path(module).stem if module.endswith('.py') else module}:{factory}"
    if not {name, source} & set(allow):
        raise InputError(
            f"The data {name} is Python code, which runs only with --allow {name}.",
            public="its data is code that was not allowed",
        )
    try:
        dataset = getattr(_imported(module), factory)()
        length = len(dataset)
    except Exception as error:
        raise _failed(name, error) from error
    if not length:
        raise InputError(f"{name} has no rows.", public="its data has no rows")
    _check_form(name, dataset)
    origin = _Source(name, dataset, spec.raw)
    items = np.empty((length, 2), dtype=object)
    items[:, 0], items[:, 1] = origin, range(length)
    targets = None
    if labelled:
        y, classes = _labels(origin, length), getattr(dataset, "classes", None)
        if not spec.verbatim:
            y, classes = named_labels(name, dataset, y)
        targets = array_labels(name, y, classes, spec)
    first = origin.item(0)[0]
    dtype = as_stored(name, first[None]).dtype.name if spec.raw else None
    return DatasetRows(name, targets, items, first.shape, dtype)


def _check_form(name: str, dataset: Any) -> None:
    remedy = None
    if hasattr(dataset, "dataset") and not hasattr(dataset, "__getitem__"):
        remedy = "a DataLoader. Return its `dataset`; unskew makes the batches"
    elif isinstance(dataset, tuple) and len(dataset) == 2 and hasattr(dataset[0], "__len__"):
        is_item = isinstance(dataset[0], tuple | list)
        remedy = None if is_item else "a pair. Return one Dataset: for tensors, TensorDataset(x, y)"
    if remedy:
        raise InputError(f"{name} returns {remedy}.", public="its Dataset failed")
    with suppress(Exception):  # reading the item again says what is wrong
        if isinstance(item := dataset[0], tuple | list) and len(item) > 2:
            log.warning(
                "%s: an item has %d parts. The first is the sample and the second the label; the rest are "
                "not used.",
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


def _labels(source: _Source, length: int) -> NDArray[Any]:
    """From `targets`, as in torchvision, if a few items bear it out; else by reading every item."""

    def label(index: int) -> Any:
        if (value := source.item(index)[1]) is None:
            raise InputError(f"{source.name}: each item must be (sample, label).", public="it has no labels")
        return np.asarray(value).tolist()

    listed = np.asarray(getattr(source.dataset, "targets", ()))
    spot_checks = range(0, length, 1 + length // 16)
    if listed.shape == (length,) and all(label(index) == listed[index] for index in spot_checks):
        return listed
    return np.array([label(index) for index in range(length)])


def _failed(what: str, error: Exception) -> InputError:
    return InputError(f"{what} failed: {type(error).__name__}: {error}", public="its Dataset failed")
