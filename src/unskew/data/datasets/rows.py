"""A Dataset's items as a holder's rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.data.arrays import Arrays, as_type
from unskew.data.datasets.source import Source, borrowed
from unskew.data.drawn import VALUES_AT_ONCE, Drawn, Seeds
from unskew.data.labels import Labels
from unskew.data.raw import RawData, fingerprint, mixed
from unskew.data.samples import Inputs, Items, Scaling
from unskew.data.schema import Schema
from unskew.data.targets.custom import Anything
from unskew.errors import InputError

_COLLATED_AT_ONCE = 32  # rows, whose size only the user's code knows
_OWN_STEP = "Bring them to one shape, or set model.step and data.collate"


@dataclass(frozen=True, eq=False)
class DatasetRows(RawData):
    """Each of `items` [n, 2] is a source and an index into it. Samples are used as the Dataset gives them.

    With a `target_shape` the targets stay in the Dataset too. If `is_collated`, an item may be anything.
    """

    items: NDArray[Any]
    owners: NDArray[np.uint64] | None
    is_random: bool
    sample_shape: tuple[int, ...] = (1,)
    sample_dtype: str | None = None
    target_shape: tuple[int, ...] | None = None
    is_collated: bool = False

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

    def row_keys(self) -> NDArray[np.uint64]:
        return self.fingerprints() ^ np.uint64(fingerprint(self.name.encode()))

    def groups(self) -> NDArray[np.uint64] | None:
        return self.owners

    def inputs(self, schema: Schema) -> Inputs:
        if self.is_collated:
            return Drawn(self.items, _as_they_are, self.is_random, _COLLATED_AT_ONCE)
        if self.shape != schema.input_shape:
            raise InputError(
                f"{self.name} gives samples of shape {list(self.shape)}, but the model takes "
                f"{list(schema.input_shape)}.",
                public="its samples have another shape",
            )
        scaling = None if schema.dtype else Scaling.of(schema.mean, schema.std, len(self.shape))

        def load(items: NDArray[Any], seeds: Seeds) -> tuple[Tensor, Tensor | None]:
            x, y = self._load(schema.dtype, items, seeds)
            batch = torch.from_numpy(x)
            return scaling(batch) if scaling else batch, None if y is None else torch.from_numpy(y)

        # Never a batch ahead: the user's code may not be thread-safe.
        return Drawn(self.items, load, self.is_random, max(1, VALUES_AT_ONCE // math.prod(self.shape)))

    def save(self, folder: Path, stem: str) -> Path:
        if self.is_collated or self.is_random:
            lost = "items" if self.is_collated else "augmentation"
            raise InputError(
                f"A file of arrays can't keep the {lost} of {self.name}. Simulate in one process, or give "
                "each site's `unskew join` a factory of its own."
            )
        x, y = self._load(self.dtype, self.items, None)
        return Arrays(
            self.name, self.targets if y is None else Labels.numbers(y), x, group_keys=self.owners
        ).save(folder, stem)

    def _load(
        self, dtype: str | None, items: NDArray[Any], seeds: Seeds
    ) -> tuple[NDArray[Any], NDArray[Any] | None]:
        batch, targets = np.empty((len(items), *self.shape), dtype or np.float32), []
        with borrowed():
            for row, (source, index, seed) in enumerate(_seeded(items, seeds)):
                sample, target = source.labelled(index, seed)
                if sample.shape != self.shape or not (dtype or np.isfinite(sample).all()):
                    raise InputError(
                        f"{source.name}, item {index}: every sample must be finite and of shape "
                        f"{list(self.shape)}; this one's shape is {list(sample.shape)}. {_OWN_STEP}.",
                        public="one of its samples is not usable",
                    )
                batch[row] = as_type(source.name, sample, dtype) if dtype else sample
                if self.target_shape is not None:
                    targets.append(checked_target(source, index, target, self.target_shape))
        return batch, Anything(width=1).encode(np.stack(targets)) if targets else None

    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        return {"items": self.items[indices], "owners": None if self.owners is None else self.owners[indices]}

    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        parts, owners = (self, *others), None
        if any(part.owners is not None for part in parts):
            owners = np.concatenate([p.fingerprints() if p.owners is None else p.owners for p in parts])
        items = np.concatenate([part.items for part in parts])
        return {"items": items, "owners": owners, "is_random": any(part.is_random for part in parts)}


def checked_target(source: Source, index: int, target: Any, shape: tuple[int, ...] | None) -> NDArray[Any]:
    """An item's target as numbers, of this `shape` if one is given."""
    with source.blamed(f", item {index}"):
        values = np.asarray(target.detach().cpu() if isinstance(target, Tensor) else target)
        if values.dtype.kind not in "biuf" or not values.size:
            raise TypeError("each item must be (sample, target), with numbers for a target")
    if shape not in (None, values.shape):
        raise InputError(
            f"{source.name}, item {index}: its target has the shape {list(values.shape)}, and the first "
            f"item's has {list(shape or ())}. {_OWN_STEP}; for scans with masks, use a table of paths and "
            'data.task = "segmentation".',
            public="its targets differ in shape",
        )
    return values


def _seeded(items: NDArray[Any], seeds: Seeds) -> Iterator[tuple[Source, int, int | None]]:
    for row, (source, index) in enumerate(items):
        yield source, index, None if seeds is None else int(seeds[row])


def _as_they_are(items: NDArray[Any], seeds: Seeds) -> tuple[Items, None]:
    with borrowed():
        return Items([source.item(index, seed) for source, index, seed in _seeded(items, seeds)]), None
