"""Image files as a holder's rows."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from unskew.base.text import printable
from unskew.data.arrays import Arrays
from unskew.data.images.cache import ImageCache, Summary
from unskew.data.images.decoding import MODES, Shape
from unskew.data.labels import Labels
from unskew.data.moments import Moments, added
from unskew.data.raw import RawData
from unskew.data.spec import DataSpec
from unskew.errors import InputError

if TYPE_CHECKING:
    from unskew.data.samples import Inputs
    from unskew.data.schema import Schema

log = logging.getLogger(__name__)

_BEYOND_BYTES = 400  # no mean and deviation of values up to 255 add up to this


@dataclass(frozen=True, eq=False)
class Images(RawData):
    """Files that all become colour images of `side` x `side`, or of whatever size a schema asks for."""

    paths: NDArray[Any]
    side: int
    cache: ImageCache

    kind = "images"

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def shape(self) -> Shape:
        return (3, self.side, self.side)

    @property
    def is_bytes(self) -> bool:
        return self.depth != 16

    @property
    def depth(self) -> Literal[8, 16] | None:
        return 16 if self.cache.bits > 8 and any(image.is_deep for image in self._summaries()) else 8

    @property
    def ids(self) -> NDArray[np.str_]:
        return self.paths.astype(str)

    def moments(self) -> list[Moments]:
        images = self._summaries()
        return [added(image.moments[channel] for image in images) for channel in range(3)]

    def fingerprints(self) -> NDArray[np.uint64]:
        return np.array([image.fingerprint for image in self._summaries()], np.uint64)

    def inputs(self, schema: Schema) -> Inputs:
        import torch

        from unskew.data.samples import Dense, Lazy, Scaling

        shape = schema.input_shape
        if schema.kind != "image" or shape[0] not in MODES or not schema.mean:
            raise InputError(
                f"{self.name} holds image files, but the model takes arrays of shape {list(shape)}, prepared "
                "as its training data was.",
                public="its data is of another kind than the other sites'",
            )
        unit = 255 / self._white(schema)
        scaling = Scaling.of([unit * mean for mean in schema.mean], [unit * std for std in schema.std], 3)

        def load(paths: NDArray[Any]) -> NDArray[Any]:
            pixels = self.cache.pixels(shape, paths)
            has_gaps = pixels.itemsize > 1 and np.isnan(pixels).any()
            return np.where(np.isnan(pixels), scaling.mean.numpy(), pixels) if has_gaps else pixels

        if not self.cache.has_room(len(self) * math.prod(shape) * (1 if self.is_bytes else 4)):
            return Lazy(self.paths, load, scaling, prefetch=True)
        if (pixels := load(self.paths)).itemsize == 1:
            self.cache.share(self.paths, pixels)
        return Dense(torch.from_numpy(pixels), scaling)

    def rotated(self, degrees: float) -> RawData:
        return self._in_memory().rotated(degrees)

    def noisy(self, deviation: float, seed: int) -> RawData:
        return self._in_memory().noisy(deviation, seed)

    def save(self, folder: Path, stem: str) -> Path:
        return self._in_memory().save(folder, stem)

    def _white(self, schema: Schema) -> float:
        """What white was to the model. One that trained on arrays had it at 1, 255 or 65,535."""
        if self.depth != 16 or schema.depth == 16:
            return schema.white
        white = 65_535 if max(schema.mean) + max(schema.std) > _BEYOND_BYTES else schema.white
        log.warning(
            "%s has images of more than 8 bits, and the model was trained on other data. Their white "
            "(65,535, or 1.0 in floating point) reaches it as %g; for another scale, give it arrays.",
            printable(self.name),
            white,
        )
        return white

    def _summaries(self) -> list[Summary]:
        return self.cache.summaries(self.shape, self.paths)

    def _in_memory(self) -> Arrays:
        return Arrays(self.name, self.targets, self.cache.pixels(self.shape, self.paths), self.depth)

    def _rows(self, indices: NDArray[np.intp]) -> dict[str, Any]:
        return {"paths": self.paths[indices]}

    def _joined(self, others: Sequence[Self]) -> dict[str, Any]:
        parts = (self, *others)
        caches = list(dict.fromkeys(part.cache for part in parts))
        cache = ImageCache(self.cache.bits, caches) if len(caches) > 1 else self.cache
        return {"paths": np.concatenate([part.paths for part in parts]), "cache": cache}


def image_files(name: str, paths: Sequence[Path | str], targets: Labels | None, spec: DataSpec) -> Images:
    names = np.array([str(path) for path in paths], dtype=object)
    return Images(name, targets, names, spec.image_size, ImageCache(spec.image_bits))
