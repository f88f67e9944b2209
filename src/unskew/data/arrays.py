"""Samples held as one array, and the .npz files that store them."""

from __future__ import annotations

import logging
import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from unskew.base.files import replacing
from unskew.base.text import listed, printable
from unskew.data.labels import Labels, read_labels
from unskew.data.limits import MAX_AXES, MAX_COLUMNS, MAX_INPUTS, MAX_MAGNITUDE
from unskew.data.moments import Moments, channel_moments
from unskew.data.names import class_key
from unskew.data.raw import RawData, fingerprint
from unskew.data.spec import DataSpec
from unskew.data.targets import TARGETS
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.samples import Inputs
    from unskew.data.schema import Schema

log = logging.getLogger(__name__)

_CHUNK = 1 << 22  # numbers converted to float64 at once
_DEPTH = "image_depth"  # in an .npz that `save` made of image files
_KEYS = "group_keys"  # likewise, of rows that had groups


@dataclass(frozen=True, eq=False)
class Arrays(RawData):
    """`x` is [n, features] or [n, C, H, W], in the type it was stored in; if `is_raw`, of any shape."""

    x: NDArray[Any]
    file_depth: Literal[8, 16] | None = None  # of the image files that these were
    is_raw: bool = False
    group_keys: NDArray[np.uint64] | None = None

    kind = "arrays"

    def __len__(self) -> int:
        return len(self.x)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape[1:]

    @property
    def is_bytes(self) -> bool:
        # Small counts stored as bytes would all but vanish under the scaling meant for pixels.
        pixels = self.x.dtype == np.uint8 and self.x.ndim == 4 and not self.is_raw
        return pixels and bool(self.file_depth or self.x.max(initial=0) > 32)

    @property
    def depth(self) -> Literal[8, 16] | None:
        return self.file_depth

    @property
    def dtype(self) -> str | None:
        return self.x.dtype.name if self.is_raw else None

    def moments(self) -> list[Moments]:
        return [] if self.is_raw else channel_moments(self.x)

    def fingerprints(self) -> NDArray[np.uint64]:
        return np.fromiter(map(fingerprint, self.x), np.uint64, len(self))

    def groups(self) -> NDArray[np.uint64] | None:
        return self.group_keys

    def inputs(self, schema: Schema) -> Inputs:
        import torch

        from unskew.data.samples import Dense, Scaling

        x = self._shaped(schema.input_shape)
        if schema.dtype:
            return Dense(torch.from_numpy(as_type(self.name, x, schema.dtype)))
        if schema.depth == 16 and x.dtype == np.uint16:
            raise _unusable(
                self.name, "16-bit image files count from 0 to 255 here; divide x by 257 to match"
            )
        if x.dtype == np.uint8 and not schema.limits:
            return Dense(torch.from_numpy(x), Scaling.of(schema.mean, schema.std, x.ndim - 1))
        by_channel = (-1, *[1] * (x.ndim - 2))
        mean, std = np.reshape(schema.mean or 0.0, by_channel), np.reshape(schema.std or 1.0, by_channel)
        scaled = np.empty(x.shape, np.float32)
        step = max(1, _CHUNK // math.prod(x.shape[1:]))
        for start in range(0, len(x), step):  # in float64, or a large offset would swallow the differences
            scaled[start : start + step] = (x[start : start + step] - mean) / std
        if schema.limits:
            scaled.clip(-(reach := np.reshape(schema.reach, by_channel)), reach, out=scaled)
        return Dense(torch.from_numpy(scaled).nan_to_num_(0.0))

    def rotated(self, degrees: float) -> RawData:
        """Turned anticlockwise about the centre, in the same frame, with zeros in the corners."""
        import torch
        from torchvision.transforms.v2 import InterpolationMode, functional

        if self.x.ndim != 4 or self.is_raw:
            return super().rotated(degrees)
        if degrees % 360 == 0 or not len(self):
            return self
        images = torch.from_numpy(self.x if self.x.dtype == np.uint8 else self.x.astype(np.float32))
        turned = functional.rotate(images, degrees, InterpolationMode.BILINEAR)
        return replace(self, x=turned.contiguous().numpy())

    def noisy(self, deviation: float, seed: int) -> RawData:
        """With Gaussian noise, unclipped, whose `deviation` is a share of the range of the values."""
        if self.is_raw:
            return super().noisy(deviation, seed)
        if not deviation or not len(self):
            return self
        noise = np.random.default_rng(seed).standard_normal(self.x.shape, dtype=np.float32)
        noise *= deviation * (float(np.nanmax(self.x)) - float(np.nanmin(self.x)))
        return replace(self, x=noise + self.x)

    def save(self, folder: Path, stem: str) -> Path:
        path = folder / f"{stem}.npz"
        arrays: dict[str, Any] = {"x": self.x} | ({_DEPTH: self.depth} if self.depth else {})
        if self.group_keys is not None:
            arrays[_KEYS] = self.group_keys
        if self.target_values is not None:
            arrays["y"] = self.target_values
        elif self.targets:
            arrays |= {"y": self.targets.codes, "classes": np.array(self.targets.names, dtype=str)}
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)
        return path

    def _shaped(self, shape: tuple[int, ...]) -> NDArray[Any]:
        # Flat rows unfold in only one way when there is a single channel.
        flat, full = sorted((self.shape, shape), key=len)
        if self.shape == shape or (flat == (math.prod(full),) and full[0] == 1):
            return self.x.reshape(len(self), *shape)
        raise InputError(
            f"{self.name} holds samples of shape {list(self.shape)}, but the model takes {list(shape)}. "
            "The first axis counts the samples.",
            public="its samples have another shape",
        )

    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        keys = None if self.group_keys is None else self.group_keys[indices]
        return {"x": self.x.take(indices, axis=0), "group_keys": keys}

    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        parts = (self, *others)
        depth = max((part.depth for part in parts if part.depth), default=None)
        keys = None
        if any(part.group_keys is not None for part in parts):
            keys = np.concatenate([p.fingerprints() if p.group_keys is None else p.group_keys for p in parts])
        return {"x": np.concatenate([part.x for part in parts]), "file_depth": depth, "group_keys": keys}

    def _content(self) -> bytes | memoryview:
        return self.x.reshape(-1).view(np.uint8).data


def read_arrays(path: Path, spec: DataSpec, *, labelled: bool) -> Arrays:
    """An .npz with `x` and `y`, and perhaps `classes` and `groups`; or an .npy of unlabelled rows."""
    named = [spec.group] if spec.group else []
    groups = [] if spec.group is False else [*named, "groups", _KEYS]
    wanted = ("x", "y", "classes", *groups) if labelled else ("x",)
    try:
        stored = np.load(path, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            found, arrays = ["x"], {"x": stored}
        else:
            with stored:
                found = stored.files
                arrays = {key: stored[key] for key in (*wanted, _DEPTH) if key in found}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, MemoryError) as error:
        raise InputError(
            f"{path} is damaged, too large, or holds Python objects, which are never loaded. Write it with "
            "numpy.savez(path, x=..., y=...), using arrays of numbers or text.",
            public="its data file can't be read",
        ) from error
    if lacking := [key for key in wanted[:2] if key not in arrays]:
        raise InputError(
            f"{path} has no array {lacking[0]!r}, only {listed(found) or 'nothing'}. Write it with "
            "numpy.savez(path, x=samples, y=labels).",
            public="its data file lacks x or y",
        )
    rows = from_arrays(str(path), arrays["x"], arrays.get("y"), spec, arrays.get("classes"))
    if key := next((key for key in groups if key in arrays), None):
        rows = replace(rows, group_keys=_group_keys(rows, arrays[key], key))
    depth: Any = np.asarray(arrays.get(_DEPTH)).tolist()
    return replace(rows, file_depth=depth) if depth in (8, 16) and not spec.raw else rows


def _group_keys(rows: Arrays, groups: NDArray[Any], key: str) -> NDArray[np.uint64]:
    """A row whose group is empty or NaN is a group of its own."""
    if groups.size != len(rows) or (key == _KEYS and groups.dtype != np.uint64):
        raise _unusable(
            rows.name, f"`{printable(key)}` must have one entry for each of x's {len(rows):,} samples"
        )
    if key == _KEYS:
        return groups.ravel()
    names, codes = np.unique(groups.ravel(), return_inverse=True)
    spelt = [
        class_key(name.decode(errors="replace") if isinstance(name, bytes) else str(name)) for name in names
    ]
    keys = np.array([0 if name in ("", "nan") else fingerprint(name.encode()) for name in spelt], np.uint64)[
        codes
    ]
    return keys if keys.all() else np.where(keys == 0, rows.fingerprints(), keys)


def from_arrays(name: str, x: Any, y: Any, spec: DataSpec, classes: Any = None) -> Arrays:
    x = np.asarray(x)
    if x.dtype.kind not in "biuf" or x.ndim == 0:
        raise _unusable(name, f"x must be an array of real numbers, not of {x.dtype}")
    if not x.size:
        raise InputError(f"{name} has no rows.", public="its data has no rows")
    samples = as_stored(name, x) if spec.raw else _standard(name, x)
    targets = None if y is None else array_labels(name, np.asarray(y), classes, spec)
    if targets and len(targets.codes) != len(samples):
        raise _unusable(name, f"x has {len(samples):,} samples, but y has {len(targets.codes):,} labels")
    return Arrays(name, targets, samples, is_raw=spec.raw)


def as_stored(name: str, x: NDArray[Any]) -> NDArray[Any]:
    """Samples [n, ...] under `data.raw`. One that is a single number gets an axis."""
    if x.dtype.kind not in "biuf" or x.itemsize > 8:
        raise _unusable(name, f"no model takes {x.dtype}; save the samples as float32 or int64")
    if x.ndim > 1 + MAX_AXES or x[0].size > MAX_INPUTS:
        raise _unusable(name, f"a sample may have {MAX_AXES} axes and {MAX_INPUTS:,} numbers")
    if x.dtype.kind == "f" and not np.isfinite([x.min(), x.max()]).all():
        log.warning("%s has NaN or infinite values, which data.raw leaves to the model.", printable(name))
    return np.require(
        x[:, None] if x.ndim == 1 else x, x.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE"]
    )


def as_type(name: str, x: NDArray[Any], dtype: str) -> NDArray[Any]:
    """In the type that the model was trained on. Floats may be rounded, but no whole number may change."""
    with np.errstate(invalid="ignore"):
        cast = x.astype(dtype, copy=False)
    if cast is not x and cast.dtype.kind != "f" and not np.array_equal(cast, x):
        raise _unusable(name, f"the model takes {dtype}, which can't hold these {x.dtype} values")
    return cast


def _standard(name: str, x: NDArray[Any]) -> NDArray[Any]:
    """As features [n, k], or with the channels first."""
    if x.ndim in (1, 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] > 4:
        x = x.transpose(0, 3, 1, 2)
    if x.shape[1] > MAX_COLUMNS or x[0].size > MAX_INPUTS:
        features = f"{MAX_COLUMNS:,} features or channels (more with data.raw)"
        raise _unusable(name, f"a sample may have {features}, and {MAX_INPUTS:,} numbers")
    extremes = (abs(float(end.reduce(x, None))) for end in (np.fmin, np.fmax))
    if x.dtype.itemsize > 1 and max(extremes) >= MAX_MAGNITUDE:
        raise _unusable(name, "x has a value that is infinite or beyond 4e18; use NaN for what is unknown")
    dtype = np.uint8 if x.dtype == bool else x.dtype.newbyteorder("=")
    return np.require(x, dtype, ["C_CONTIGUOUS", "WRITEABLE"])


def array_labels(name: str, y: NDArray[Any], classes: Any, spec: DataSpec) -> Labels:
    """From numbers, text or one-hot rows. With `classes`, the numbers are positions in it."""
    if not spec.has_classes and y.ndim:
        return TARGETS[spec.task_name].read(name, y, spec)
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim == 0 or y.size != len(y):
        raise _unusable(name, f"y must hold one label for each sample, but has the shape {list(y.shape)}")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise _unusable(name, f"y has no label for sample {np.flatnonzero(~np.isfinite(y))[0]}")
    values, codes = np.unique(y.ravel().astype(str) if y.dtype == object else y.ravel(), return_inverse=True)
    if classes is not None and y.dtype.kind in "iu":
        if np.ndim(classes) != 1 or values[0] < 0 or values[-1] >= len(classes):
            raise _unusable(name, "`classes` must have a name for each number in y, counting from 0")
        values = np.asarray(classes)[values]
    spellings = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values
    ]
    return read_labels(spellings, codes, spec, name)


def _unusable(name: str, problem: str) -> InputError:
    return InputError(f"{name}: {problem}.", public="its arrays are not usable")
