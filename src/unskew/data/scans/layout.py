"""What the census adds up of each column of files, and the model's input that follows from the totals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from unskew.data.limits import MAX_INPUTS
from unskew.data.moments import Moments
from unskew.data.schema import Column, Files
from unskew.data.spec import DataSpec
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.scans.formats import Scan

T = TypeVar("T")

_PATCH = {2: 256**2, 3: 96**3}  # the most voxels, unless data.image_size is given
_GRAIN = 8  # a side is a multiple of it, so that it can be halved three times
_HARDLY = 0.01  # of the files


class ScanFacts(NamedTuple, Generic[T]):
    """Of one file, or their moments over all. An image is a volume of one slice; lengths are logarithms."""

    is_volume: T
    channels: T
    is_bytes: T
    is_relative: T
    is_unknown: T
    mean: T
    std: T
    has_spacing: T
    depth: T
    height: T
    width: T
    depth_mm: T
    height_mm: T
    width_mm: T


N_FACTS = len(ScanFacts._fields)


def facts_of(scan: Scan) -> ScanFacts[float]:
    flat = [0.0] * (3 - len(scan.size))
    size, spacing = np.log(scan.size), np.log(scan.spacing or 1.0)
    known = scan.voxels[~np.isnan(scan.voxels)] if scan.voxels.dtype.kind == "f" else scan.voxels
    spread = (known.mean(dtype=np.float64), known.std(dtype=np.float64)) if known.size else (0.0, 0.0)
    scale = [scan.scale == kind for kind in ("bytes", "relative", "unknown")]
    kind = (not flat, len(scan.voxels), *scale, *spread, scan.spacing is not None)
    return ScanFacts(*map(float, (*kind, *flat, *size, *flat, *(size + spacing))))


def input_fields(moments: Sequence[Moments], beside: Sequence[Column], spec: DataSpec) -> dict[str, Any]:
    """Those of the schema. All are rounded, so that no one scan shows in them."""
    columns = [ScanFacts(*moments[at : at + N_FACTS]) for at in range(0, len(moments), N_FACTS)]
    size, spacing = _patch(columns[0], spec) if spec.task_name == "segmentation" else _whole(columns[0], spec)
    channels = [_channels(column) for column in columns]
    is_own = [
        _is_relative(column) if spec.intensity is None else spec.intensity == "own" for column in columns
    ]
    scales = [(0.0, 1.0) if own else _scale(column) for column, own in zip(columns, is_own, strict=True)]
    extra = sum(column.width for column in beside)
    by_channel = [scale for scale, n in zip(scales, channels, strict=True) for _ in range(n)] + [
        (0, 1)
    ] * extra
    if len(by_channel) * math.prod(size) > MAX_INPUTS:
        problem = f"the model's input would have more than {MAX_INPUTS:,} numbers"
        raise InputError(f"Lower data.image_size, or list less in data.use: {problem}.", public=problem)
    are_photographs = len(by_channel) == 3 and columns[0].is_bytes.mean > 1 - _HARDLY and not any(is_own)
    return {
        "kind": "image" if len(size) == 2 else "array",
        "input_shape": (len(by_channel), *size),
        "mean": tuple(float(mean) for mean, _ in by_channel),
        "std": tuple(float(std) for _, std in by_channel),
        "depth": 8 if are_photographs else 16,
        "files": Files(names=spec.files, channels=tuple(channels), is_own=tuple(is_own), spacing=spacing),
    }


_Grid = tuple[tuple[int, ...], tuple[float, ...] | None]  # a size, and its spacing


def _lengths(
    facts: ScanFacts[Moments],
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """A typical scan's size and spacing, and the millimetres that nearly all scans fit into."""
    axes = slice(0 if facts.is_volume.mean > 0.5 else 1, 3)
    voxels = [facts.depth, facts.height, facts.width][axes]
    millimetres = [facts.depth_mm, facts.height_mm, facts.width_mm][axes]
    size, extent = (np.exp([min(axis.mean, 20) for axis in own]) for own in (voxels, millimetres))
    return size, extent / size, extent * np.exp([min(2 * axis.std, 1) for axis in millimetres])


def _patch(facts: ScanFacts[Moments], spec: DataSpec) -> _Grid:
    """As large as a typical scan, or else cut down along its longest sides in millimetres."""
    size, spacing, _ = _lengths(facts)
    sides = _GRAIN * np.ceil(size / _GRAIN - 0.01).clip(min=1)
    if "image_size" in spec.model_fields_set:
        sides = sides.clip(max=spec.image_size)
    else:
        while sides.prod() > _PATCH[len(sides)]:
            sides[np.argmax(sides * spacing * (sides > _GRAIN))] -= _GRAIN
        sides = np.where(sides > 64, sides // 16 * 16, sides)
    return tuple(map(int, sides)), _rounded(spacing) if facts.has_spacing.mean > 1 - _HARDLY else None


def _whole(facts: ScanFacts[Moments], spec: DataSpec) -> _Grid:
    """An image is stretched to the square. A volume keeps its millimetres, in a box that it fits into."""
    size, spacing, box = _lengths(facts)
    if len(size) == 2:
        return (spec.image_size,) * 2, None
    sides = np.minimum(box / spacing, spec.image_size * box / box.max()).round().clip(min=_GRAIN)
    return tuple(map(int, sides)), _rounded(box / sides)


def _rounded(spacing: NDArray[np.float64]) -> tuple[float, ...]:
    return tuple(float(f"{length:.2g}") for length in spacing)


def _channels(facts: ScanFacts[Moments]) -> int:
    """Grey and colour together are colour."""
    mean = facts.channels.mean
    return 3 if 1 + _HARDLY < mean < 3 and facts.channels.std > _HARDLY else max(1, round(mean))


def _is_relative(facts: ScanFacts[Moments]) -> bool:
    return facts.is_relative.mean > _HARDLY or facts.is_unknown.mean > 0.5


def _scale(facts: ScanFacts[Moments]) -> tuple[float, float]:
    std = float(f"{math.hypot(facts.mean.std, facts.std.mean, facts.std.std):.2g}") or 1.0
    return round(8 * facts.mean.mean / std) * std / 8, std
