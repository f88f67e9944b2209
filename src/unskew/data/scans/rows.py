"""A table whose columns `data.files` hold paths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.base.text import printable
from unskew.data.labels import Labels
from unskew.data.moments import Moments
from unskew.data.raw import fingerprint
from unskew.data.samples import Inputs
from unskew.data.scans.formats import aligned, read_scan, unreadable
from unskew.data.scans.layout import N_FACTS, facts_of
from unskew.data.scans.loading import Loader, Patches, ScanRow, read_mask, side_by_side
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.data.tables.table import Table
from unskew.data.targets.segmentation import Masks
from unskew.errors import InputError

_BY_ROW = ("paths", "facts", "hashes")
_VALUES_AT_ONCE = 2**20  # a convolutional network holds some hundred times as many


@dataclass(frozen=True, eq=False, kw_only=True)
class Scans(Table):
    """`paths` [n, k] are in full, with a mask's last. `facts` and `hashes` are of a row's scans."""

    paths: NDArray[Any]
    facts: NDArray[np.float64]
    hashes: NDArray[np.uint64]

    @property
    def ids(self) -> NDArray[np.str_]:
        return self.column(self.spec.files[0])

    def moments(self) -> list[Moments]:
        return [Moments.of(column) for column in self.facts.T]

    def fingerprints(self) -> NDArray[np.uint64]:
        return self.hashes

    def inputs(self, schema: Schema) -> Inputs:
        if (files := schema.files) is None or files.names != self.spec.files:
            problem = "the model reads other columns of files than data.files"
            raise InputError(f"{self.name}: {problem}.", public=problem)
        n_labels = len(schema.target.labels) if isinstance(schema.target, Masks) else None
        rows, beside = np.empty(len(self), object), self._beside(schema)
        for at, paths in enumerate(self.paths):
            rows[at] = ScanRow(*_parted(paths, self.spec), beside[at])
        loader = Loader(schema, files, self.spec.relabel, self.spec.augment, n_labels)
        most = max(1, _VALUES_AT_ONCE // math.prod(schema.input_shape[1:]))
        return Patches(
            rows, loader.batch, bool(n_labels or self.spec.augment), most, True, whole=loader.whole
        )

    def _beside(self, schema: Schema) -> Tensor:
        if not (width := sum(column.width for column in schema.columns)):
            return torch.zeros(len(self), 0)
        alone = schema.model_copy(update={"input_shape": (width,)})
        return super().inputs(alone).fetch(torch.arange(len(self)))

    def _rewritten(self) -> dict[str, pl.Series]:
        return {
            self._own(name): pl.Series(own.tolist(), dtype=pl.String)
            for name, own in zip(_columns(self), self.paths.T, strict=True)
        }

    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        return super()._rows(indices) | {key: getattr(self, key)[indices] for key in _BY_ROW}

    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        own = {key: np.concatenate([getattr(part, key) for part in (self, *others)]) for key in _BY_ROW}
        return super()._joined(others) | own


def with_files(table: Table, folder: Path) -> Scans:
    """Relative paths start at `folder`. With labels, every file is read once, so a bad one is named now."""
    spec, own = table.spec, {field.name: getattr(table, field.name) for field in fields(table)}
    paths = np.array([_full_paths(table, name, folder) for name in _columns(table)], object).T
    if table.targets is None:
        hashes = np.array([fingerprint(repr(row).encode()) for row in paths.tolist()], np.uint64)
        return Scans(
            **own, paths=paths, facts=np.zeros((len(table), N_FACTS * len(spec.files))), hashes=hashes
        )
    facts, contents, masks = zip(*side_by_side(partial(_surveyed, spec), paths), strict=True)
    if spec.task_name == "segmentation":
        own["targets"] = Labels.numbers(np.array(masks, np.int64))
    return Scans(**own, paths=paths, facts=np.array(facts), hashes=np.array(contents, np.uint64))


def _surveyed(spec: DataSpec, row: NDArray[Any]) -> tuple[list[float], int, tuple[int, int]]:
    """The facts of a row's scans, their hash, and its mask's highest label and hash."""
    paths, mask_path = _parted(row, spec)
    first, *others = scans = [read_scan(path) for path in paths]
    hashes = [
        fingerprint(voxels.tobytes()) for voxels in (first.voxels, *(aligned(s, first) for s in others))
    ]
    mask = read_mask(mask_path, first, spec.relabel) if mask_path else np.zeros(1, np.uint8)
    if mask_path and spec.classes and mask.max() >= len(spec.classes):
        raise unreadable(
            mask_path, f"it has the label {mask.max()}, and data.classes must name all from 0 up"
        )
    facts = [fact for scan in scans for fact in facts_of(scan)]
    return facts, fingerprint(np.array(hashes, np.uint64)), (int(mask.max()), fingerprint(mask) >> 1)


def _columns(table: Table) -> list[str]:
    has_masks = table.label and table.spec.task_name == "segmentation"
    return [*table.spec.files, *([str(table.label)] if has_masks else [])]


def _parted(row: NDArray[Any], spec: DataSpec) -> tuple[list[str], str | None]:
    return row[: len(spec.files)].tolist(), row[-1] if len(row) > len(spec.files) else None


def _full_paths(table: Table, name: str, folder: Path) -> list[str]:
    """Also from a table that was written on Windows."""
    paths = []
    for cell, line in zip(table.column(name).tolist(), table.lines, strict=True):
        ways = (folder / Path(way).expanduser() for way in (cell, cell.strip().replace("\\", "/")))
        if not (found := next((way for way in ways if cell.strip() and way.exists()), None)):
            problem = (
                f"there is no {printable(str(folder / cell), 400)}" if cell.strip() else "it has no path"
            )
            raise InputError(
                f"{table.name}, {table.stored.unit} {line}, column {printable(name)!r}: {problem}. "
                "Paths start at the table's folder.",
                public="one of its files was not found",
            )
        paths.append(str(found.absolute()))
    return paths
