"""Decoding many files side by side, and keeping what fits in memory."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from unskew.base.memory import free_memory
from unskew.data.images.decoding import Shape, decode
from unskew.data.moments import Moments, channel_moments
from unskew.data.raw import fingerprint

_THREADS = min(8, os.cpu_count() or 1)
_AT_ONCE = 1 << 22  # numbers, so that a broken file, or Ctrl-C, leaves little queued
_SHARE = 1 / 3  # of the free memory, for images


class Summary(NamedTuple):
    fingerprint: int
    is_deep: bool
    moments: list[Moments]


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """Threads suffice, as Pillow releases the interpreter. A forked process needs its own."""
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `decode` has its own limit
    return ThreadPoolExecutor(_THREADS, "images")


class ImageCache:
    """Remembers images while there is room, and a summary of every image that it has seen."""

    def __init__(self, bits: int, earlier: Sequence[ImageCache] = ()) -> None:
        self.bits = bits
        self._reserve: float = earlier[0]._reserve if earlier else (1 - _SHARE) * free_memory()
        self._kept: dict[tuple[str, Shape], NDArray[Any]] = {}
        self._summaries: dict[str, Summary] = {}
        for other in earlier:
            self._kept |= other._kept
            self._summaries |= other._summaries

    def has_room(self, n_bytes: int) -> bool:
        return free_memory() - n_bytes >= self._reserve

    def pixels(self, shape: Shape, paths: NDArray[Any]) -> NDArray[Any]:
        """[n, C, H, W]: bytes, unless any of the images is deeper."""
        images = list(self._images(shape, paths))
        return np.array(images) if images else np.empty((0, *shape), np.uint8)

    def share(self, paths: NDArray[Any], pixels: NDArray[Any]) -> None:
        """Let go of the single images, which `pixels` now holds too."""
        self._kept |= {(path, image.shape): image for path, image in zip(paths, pixels, strict=True)}

    def summaries(self, shape: Shape, paths: NDArray[Any]) -> list[Summary]:
        new = [path for path in paths if path not in self._summaries]
        for path, image in zip(new, self._images(shape, new), strict=True):
            self._summaries[path] = Summary(
                fingerprint(image), image.itemsize > 1, channel_moments(image[None])
            )
        return [self._summaries[path] for path in paths]

    def _images(self, shape: Shape, paths: Sequence[str] | NDArray[Any]) -> Iterator[NDArray[Any]]:
        step = min(1024, max(4 * _THREADS, _AT_ONCE // math.prod(shape)))
        for start in range(0, len(paths), step):
            keys = [(path, shape) for path in paths[start : start + step]]
            fresh = self._decoded([key for key in keys if key not in self._kept])
            yield from (fresh[key] if key in fresh else self._kept[key] for key in keys)

    def _decoded(self, keys: list[tuple[str, Shape]]) -> dict[tuple[str, Shape], NDArray[Any]]:
        def work(first: int) -> dict[tuple[str, Shape], NDArray[Any]]:
            return {key: decode(*key, self.bits) for key in keys[first::_THREADS]}

        parts = _workers(os.getpid()).map(work, range(min(_THREADS, len(keys))))
        fresh = {key: image for part in parts for key, image in part.items()}
        if fresh and self.has_room(0):
            self._kept |= fresh
        return fresh
