"""Image files, decoded only when they are needed."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from unskew.base.text import listed, natural_key, printable
from unskew.data.arrays import Arrays
from unskew.data.labels import Labels, read_labels
from unskew.data.limits import MAX_IMAGE_PIXELS
from unskew.data.moments import Moments, byte_sums
from unskew.data.raw import RawData, fingerprint
from unskew.data.read import IMAGE_SUFFIXES
from unskew.data.spec import DataSpec
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.samples import Inputs
    from unskew.data.schema import Schema

log = logging.getLogger(__name__)

T = TypeVar("T")
Shape = tuple[int, ...]

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # none of which runs another program
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_KEPT_BYTES = 1 << 30  # of decoded images, for each folder


def decode(path: str, shape: Shape) -> NDArray[np.uint8]:
    """Bytes [C, H, W]: upright, on white where transparent, and stretched to the size."""
    channels, height, width = shape
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
            image = _eight_bit(ImageOps.exif_transpose(opened), opaque=channels != 4)
        image = image.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Can't read the image {printable(path, 400)}: {printable(str(error))}. Replace or remove it.",
            public="one of its images can't be read",
        ) from error
    return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))


def _eight_bit(image: Image.Image, *, opaque: bool) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits at 255
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of no known range; save it with 8 or 16 bits")
    if opaque and image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """Threads suffice, as Pillow releases the interpreter. A forked process needs its own."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `decode` has its own limit
    return ThreadPoolExecutor(min(8, os.cpu_count() or 1), "images")


def _each(work: Callable[[str], T], paths: NDArray[Any]) -> Iterator[T]:
    for start in range(0, len(paths), 1024):  # so that a broken file, or Ctrl-C, leaves little queued
        yield from _workers(os.getpid()).map(work, paths[start : start + 1024])


class _Decoder:
    """Remembers the first gigabyte of images, and a summary of every image it has seen."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, Shape], NDArray[np.uint8]] = {}
        self._summaries: dict[str, NDArray[np.uint64]] = {}

    def pixels(self, shape: Shape, paths: NDArray[Any]) -> NDArray[np.uint8]:
        if all((path, shape) in self._kept for path in paths):
            images = [self._kept[path, shape] for path in paths]
        else:
            images = list(_each(partial(self._one, shape), paths))
        return np.array(images, dtype=np.uint8).reshape(len(paths), *shape)

    def summaries(self, shape: Shape, paths: NDArray[Any]) -> NDArray[np.uint64]:
        """For each image: its fingerprint, its channels' sums, and their sums of squares."""

        def summary(path: str) -> NDArray[np.uint64]:
            if path not in self._summaries:
                image = self._one(shape, path)
                self._summaries[path] = np.append(np.uint64(fingerprint(image)), byte_sums(image[None]))
            return self._summaries[path]

        return np.array(list(_each(summary, paths)), dtype=np.uint64).reshape(len(paths), 1 + 2 * shape[0])

    def _one(self, shape: Shape, path: str) -> NDArray[np.uint8]:
        image = self._kept.get((path, shape))
        if image is None:
            image = decode(path, shape)
            if len(self._kept) * image.nbytes < _KEPT_BYTES:
                self._kept[path, shape] = image
        return image


@dataclass(frozen=True, eq=False)
class Images(RawData):
    """Files that all become colour images of `side` x `side`, or of whatever size a schema asks for."""

    paths: NDArray[Any]
    side: int
    decoder: _Decoder

    kind = "images"

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def shape(self) -> Shape:
        return (3, self.side, self.side)

    @property
    def is_bytes(self) -> bool:
        return True

    @property
    def ids(self) -> NDArray[np.str_]:
        return self.paths.astype(str)

    def moments(self) -> list[Moments]:
        sums = self.decoder.summaries(self.shape, self.paths)[:, 1:].sum(axis=0).reshape(2, -1)
        return [Moments.of_integers(len(self) * self.side**2, *pair) for pair in sums.T.tolist()]

    def fingerprints(self) -> NDArray[np.uint64]:
        return self.decoder.summaries(self.shape, self.paths)[:, 0]

    def inputs(self, schema: Schema) -> Inputs:
        from unskew.data.samples import Lazy, Scaling

        if schema.kind != "image" or schema.input_shape[0] not in _MODES or not schema.mean:
            raise InputError(
                f"{self.name} holds image files, but the model takes arrays of shape "
                f"{list(schema.input_shape)}, prepared as its training data was.",
                public="its data is of another kind than the other sites'",
            )
        # A model trained on arrays from 0 to 1 gets pixels in that range.
        unit = 255 / schema.white
        scaling = Scaling.of([unit * mean for mean in schema.mean], [unit * std for std in schema.std], 3)
        return Lazy(self.paths, partial(self.decoder.pixels, schema.input_shape), scaling, prefetch=True)

    def rotated(self, degrees: float) -> RawData:
        return self._in_memory().rotated(degrees)

    def noisy(self, deviation: float, seed: int) -> RawData:
        return self._in_memory().noisy(deviation, seed)

    def save(self, folder: Path, stem: str) -> Path:
        return self._in_memory().save(folder, stem)

    def _in_memory(self) -> Arrays:
        return Arrays(self.name, self.targets, self.decoder.pixels(self.shape, self.paths))

    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        return {"paths": self.paths[indices]}

    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        return {"paths": np.concatenate([part.paths for part in (self, *others)])}


def image_files(name: str, paths: Sequence[Path], targets: Labels | None, spec: DataSpec) -> Images:
    names = np.array([str(path) for path in paths], dtype=object)
    return Images(name, targets, names, spec.image_size, _Decoder())


def read_images(root: Path, spec: DataSpec, *, labelled: bool) -> Images:
    """A folder with a folder for each class; without labels, also any folder of images or a single one."""
    files = list(_files(root, frozenset())) if root.is_dir() else [root]
    paths = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    if not paths:
        raise InputError(
            f"{root} has no images. Give a folder with a folder of PNG or JPEG files for each class, "
            "or the path of a table itself.",
            public="its data has no rows",
        )
    if labelled:
        paths = _in_class_folders(root, paths)
    if strays := [str(path.relative_to(root)) for path in sorted(set(files) - set(paths))]:
        why = "not images" + " in a class's folder" * labelled
        log.warning("%s: skipped files that are %s: %s.", printable(str(root)), why, listed(strays, 3))
    if not labelled:
        return image_files(str(root), paths, None, spec)
    folders, codes = np.unique([path.relative_to(root).parts[0] for path in paths], return_inverse=True)
    names = [os.fsencode(folder).decode(errors="replace") for folder in folders]
    return image_files(str(root), paths, read_labels(names, codes, spec, str(root)), spec)


def _in_class_folders(root: Path, paths: list[Path]) -> list[Path]:
    places = {path: path.relative_to(root).parts for path in paths}
    inside = [path for path, parts in places.items() if len(parts) > 1]
    if not inside:
        raise InputError(
            f"{root} has no folders of images. Put each class's images in a folder named after it, "
            "and give the folder that holds those.",
            public="its images are not in a folder for each class",
        )
    tops = {places[path][0] for path in inside}
    if {top.lower() for top in tops} <= _SPLITS and all(len(places[path]) > 2 for path in inside):
        raise InputError(
            f"{root} holds splits ({listed(sorted(tops))}), not classes. Give the training folder itself; a "
            "test folder can be data.test.",
            public="its images are not in a folder for each class",
        )
    return inside


def _files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """In natural order, following links but never in a circle, and without what systems hide."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: natural_key(entry.name)):
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if entry.is_dir():
            yield from _files(Path(entry.path), above | {real})
        else:
            yield Path(entry.path)
