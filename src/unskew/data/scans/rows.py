"""A table whose columns `data.files` hold paths."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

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
from unskew.data.scans.loading import WHITE, Loader, Patches, ScanRow, as_labels, side_by_side, stored_mask
from unskew.data.schema import Schema
from unskew.data.spec import DataSpec
from unskew.data.tables.table import Table
from unskew.data.targets.segmentation import Masks
from unskew.errors import InputError

_BY_ROW = ("paths", "facts", "hashes", "patients")
_VALUES_AT_ONCE = 2**20  # a convolutional network holds some hundred times as many


@dataclass(frozen=True, eq=False, kw_only=True)
class Scans(Table):
    """`paths` [n, k] are in full, with a mask's last. `facts` and `hashes` are of a row's scans.

    `patients` are hashes of the IDs in DICOM headers, and 0 for none.
    """

    paths: NDArray[Any]
    facts: NDArray[np.float64]
    hashes: NDArray[np.uint64]
    patients: NDArray[np.uint64]

    @property
    def ids(self) -> NDArray[np.str_]:
        return self.column(self.spec.files[0])

    def moments(self) -> list[Moments]:
        return [Moments.of(column) for column in self.facts.T]

    def fingerprints(self) -> NDArray[np.uint64]:
        return self.hashes

    def groups(self) -> NDArray[np.uint64] | None:
        """Where no column says whose a row is, the headers do."""
        if self.person or self.spec.group is not None or not self.patients.any():
            return super().groups()
        return np.where(self.patients == 0, self.hashes, self.patients)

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
        unknown = np.zeros((len(table), N_FACTS * len(spec.files)))
        return Scans(**own, paths=paths, facts=unknown, hashes=hashes, patients=np.zeros_like(hashes))
    facts, contents, masks, are_white, ids = zip(*side_by_side(partial(_surveyed, spec), paths), strict=True)
    if any(are_white) and (highest := max(masks)[0]) > 1:
        raise unreadable(
            paths[are_white.index(True), -1],
            f"it has the labels 0 and {WHITE}, where other masks have 0 to {highest}; say which structure"
            " that is, with data.relabel",
        )
    if spec.task_name == "segmentation":
        own["targets"] = Labels.numbers(np.array(masks, np.int64))
    hashes = np.array(contents, np.uint64)
    return Scans(**own, paths=paths, facts=np.array(facts), hashes=hashes, patients=_patients(ids))


def _patients(ids: Sequence[str]) -> NDArray[np.uint64]:
    """Anonymisers leave one word or number for all, which names nobody."""
    counts = Counter(ids)
    named = {
        id_ for id_, count in counts.items() if re.search("[1-9]", id_) and 2 * count <= max(len(ids), 2)
    }
    return np.array([fingerprint(id_.encode(errors="replace")) * (id_ in named) for id_ in ids], np.uint64)


class _Survey(NamedTuple):
    facts: list[float]
    content: int  # a hash of the row's scans
    mask: tuple[int, int]  # its highest label, and its hash
    is_white: bool  # whether the mask is a picture in black and white
    patient: str


def _surveyed(spec: DataSpec, row: NDArray[Any]) -> _Survey:
    paths, mask_path = _parted(row, spec)
    first, *others = scans = [read_scan(path) for path in paths]
    hashes = [
        fingerprint(voxels.tobytes()) for voxels in (first.voxels, *(aligned(s, first) for s in others))
    ]
    stored = stored_mask(mask_path, first, spec.relabel) if mask_path else np.zeros(1, np.uint8)
    mask = as_labels(stored, mask_path or "")
    if mask_path and spec.classes and mask.max() >= len(spec.classes):
        raise unreadable(
            mask_path, f"it has the label {mask.max()}, and data.classes must name all from 0 up"
        )
    facts = [fact for scan in scans for fact in facts_of(scan)]
    content, labels = fingerprint(np.array(hashes, np.uint64)), (int(mask.max()), fingerprint(mask) >> 1)
    return _Survey(facts, content, labels, bool(stored.max() > mask.max()), first.patient)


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
