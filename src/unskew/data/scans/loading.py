"""From a row's files to the model's input: a whole scan at one size, or a patch of it with its mask."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from unskew.data.drawn import Drawn, Seeds
from unskew.data.limits import MAX_MASK_LABELS
from unskew.data.scans.formats import Scan, aligned, read_scan, unreadable
from unskew.data.schema import Files, Schema

T = TypeVar("T")
U = TypeVar("U")

WHITE = 255
_THREADS = min(4, os.cpu_count() or 1)
_UNLIKE = 6  # times the usual length along every axis, which only another unit explains
_ON_A_STRUCTURE = 0.5  # the share of patches that are placed over one, since most of a scan is background


class ScanRow(NamedTuple):
    paths: Sequence[str]
    mask: str | None
    beside: Tensor  # its other columns, encoded


class WholeScan(NamedTuple):
    """`x` is standardised and at the model's spacing. `mask` is on the `scan`'s own grid."""

    x: Tensor
    mask: Tensor | None
    scan: Scan


@dataclass(frozen=True)
class Loader:
    schema: Schema
    files: Files
    relabel: Mapping[str, str]
    augment: tuple[str, ...]
    n_labels: int | None  # None unless the task is segmentation

    def batch(self, rows: NDArray[Any], seeds: Seeds) -> tuple[Tensor, Tensor | None]:
        rngs = [None] * len(rows) if seeds is None else list(map(np.random.default_rng, seeds))
        x, masks = zip(
            *side_by_side(lambda pair: self._one(*pair), zip(rows, rngs, strict=True)), strict=True
        )
        return torch.stack(x), None if masks[0] is None else torch.stack(masks)

    def whole(self, row: ScanRow) -> WholeScan:
        first, *others = scans = [read_scan(path) for path in row.paths]
        size = self._size(first)
        voxels = [first.voxels, *(aligned(scan, first) for scan in others)]
        parts = zip(scans, voxels, self.files.channels, self.files.is_own, strict=True)
        x = torch.cat([_prepared(*part) for part in parts])
        mean, std = (torch.tensor(own[: len(x)]).view(-1, *[1] * len(size)) for own in self._scaling)
        x = resized(x.sub_(mean).div_(std).nan_to_num_(0.0), size)
        if len(row.beside):
            x = torch.cat([x, row.beside.view(-1, *[1] * len(size)).expand(-1, *size)])
        return WholeScan(x, self._mask(row.mask, first) if row.mask else None, first)

    @property
    def _scaling(self) -> tuple[Sequence[float], Sequence[float]]:
        return self.schema.mean, self.schema.std

    def _size(self, scan: Scan) -> tuple[int, ...]:
        """At the model's spacing."""
        wanted = self.schema.input_shape[1:]
        if len(scan.size) != len(wanted):
            raise unreadable(
                scan.path, f"it is {len(scan.size)}-D, and the model takes {len(wanted)}-D scans"
            )
        if self.files.spacing is None:
            return scan.size if self.n_labels else wanted
        ratios = np.divide(scan.spacing or (self.files.spacing if self.n_labels else 1.0), self.files.spacing)
        # A model that takes whole scans has coarser voxels than they have, so there the lengths are compared.
        found, what = (ratios, "its voxels are") if self.n_labels else (ratios * scan.size / wanted, "it is")
        if ratios.max() > 30 or (scan.spacing and not (found.max() > 1 / _UNLIKE and found.min() < _UNLIKE)):
            raise unreadable(
                scan.path,
                f"{what} {found.max():.2g} times as long as is usual; see that its header is in millimetres",
            )
        return tuple(map(int, (ratios * scan.size).round().clip(min=1)))

    def _mask(self, path: str, scan: Scan) -> Tensor:
        mask = read_mask(path, scan, self.relabel)
        if self.n_labels and mask.max() >= self.n_labels:
            raise unreadable(
                path, f"it has the label {mask.max()}, and the last class is {self.n_labels - 1}"
            )
        return torch.from_numpy(mask)

    def _one(self, row: ScanRow, rng: np.random.Generator | None) -> tuple[Tensor, Tensor | None]:
        x, mask, _ = self.whole(row)
        size, window = np.array(x.shape[1:]), np.array(self.schema.input_shape[1:])
        if mask is not None and mask.shape != x.shape[1:]:
            mask = functional.interpolate(mask[None, None], x.shape[1:], mode="nearest-exact")[0, 0]
        start = (size - window) // 2
        if rng and mask is not None:
            start = _placed(mask, window, rng)
        elif rng and "crop" in self.augment:
            start += rng.integers(-(window // 8), window // 8, endpoint=True)
        x, mask = _cut(x, start, window), None if mask is None else _cut(mask, start, window)
        if rng and "flip" in self.augment and rng.random() < 0.5:
            return x.flip(-1), None if mask is None else mask.flip(-1)
        return x, mask


@dataclass(frozen=True, eq=False)
class Patches(Drawn):
    """Training draws a patch of each scan. Scoring and predicting take each of the `items` `whole`."""

    whole: Callable[[ScanRow], WholeScan] = field(kw_only=True)


def read_mask(path: str, scan: Scan, relabel: Mapping[str, str]) -> NDArray[np.uint8]:
    """Labels from 0, on the scan's grid. A picture in black and white has the labels 0 and 1."""
    return as_labels(stored_mask(path, scan, relabel), path)


def stored_mask(path: str, scan: Scan, relabel: Mapping[str, str]) -> NDArray[Any]:
    voxels = aligned(read_scan(path, is_mask=True), scan, is_mask=True)
    if len(voxels) > 1:
        raise unreadable(path, f"it has {len(voxels)} channels, and a mask has one number for each voxel")
    if voxels.dtype.kind == "f" and not (np.abs(voxels - voxels.round()) < 0.01).all():
        raise unreadable(path, "a mask holds whole numbers, and this has others")
    mask = voxels[0] if voxels.dtype == np.uint8 else voxels[0].round().astype(np.int32)
    if relabel:
        found, places = np.unique(mask, return_inverse=True)
        new = [int(relabel.get(str(old), relabel.get("*", old) if old else 0)) for old in found.tolist()]
        mask = np.array(new)[places].reshape(mask.shape)
    return np.asarray(mask)


def as_labels(mask: NDArray[Any], path: str) -> NDArray[np.uint8]:
    if mask.max() == WHITE and not (mask % WHITE).any():
        mask = mask // WHITE
    if not 0 <= mask.min() <= mask.max() < MAX_MASK_LABELS:
        raise unreadable(
            path,
            f"its labels run from {mask.min()} to {mask.max()}, and must be from 0 to {MAX_MASK_LABELS - 1}; "
            "number them anew with data.relabel",
        )
    return np.require(mask, np.uint8, ["C_CONTIGUOUS", "WRITEABLE"])


def side_by_side(work: Callable[[T], U], tasks: Iterable[T]) -> list[U]:
    """Threads suffice, as the readers release the interpreter."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(work, tasks))


def resized(x: Tensor, size: Sequence[int]) -> Tensor:
    """Of [C, ...]. An axis that shrinks by much is averaged first, or fine detail would alias."""
    shrunk = [new if old >= 2 * new else old for old, new in zip(x.shape[1:], size, strict=True)]
    if shrunk != list(x.shape[1:]):
        x = functional.interpolate(x[None], shrunk, mode="area")[0]
    if shrunk == list(size):
        return x
    return functional.interpolate(x[None], tuple(size), mode="bilinear" if len(size) == 2 else "trilinear")[0]


def _prepared(scan: Scan, voxels: NDArray[Any], channels: int, is_own: bool) -> Tensor:
    x = torch.from_numpy(voxels.astype(np.float32, order="C"))
    if {len(x), channels} == {1, 3}:
        x = x.mean(0, keepdim=True).repeat(channels, *[1] * (x.ndim - 1))
    if len(x) != channels:
        raise unreadable(scan.path, f"it has {len(x)} channels, and the other scans have {channels}")
    if is_own:
        flat = x.view(len(x), -1)
        flat -= flat.nanmean(1, keepdim=True)
        flat /= flat.square().nanmean(1, keepdim=True).sqrt().clamp(min=1e-20)
    return x


def _placed(mask: Tensor, window: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Where a patch starts. Each structure has the same chance to be its centre, however small it is."""
    slack = np.array(mask.shape) - window
    low, high = np.minimum(slack, 0), np.maximum(slack, 0)
    if high.any() and rng.random() < _ON_A_STRUCTURE:
        flat = mask.numpy().ravel()
        if len(labelled := np.flatnonzero(flat)):
            among = labelled[flat[labelled] == rng.choice(np.unique(flat[labelled]))]
            centre = np.array(np.unravel_index(rng.choice(among), mask.shape))
            low, high = ((centre - window * eighths // 8).clip(low, high) for eighths in (6, 2))
    return np.asarray(rng.integers(low, high, endpoint=True))


def _cut(x: Tensor, start: NDArray[Any], window: NDArray[Any]) -> Tensor:
    """The last axes of `x`, with zeros beyond its edges."""
    after = start + window - x.shape[-len(window) :]
    return functional.pad(x, np.column_stack([-start, after])[::-1].ravel().tolist())
