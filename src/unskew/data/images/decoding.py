"""From one image file to its pixels, on the one scale that all sites use: 0 is black and 255 is white."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

from unskew.base.text import printable
from unskew.data.limits import MAX_IMAGE_PIXELS, MAX_MAGNITUDE
from unskew.errors import InputError

log = logging.getLogger(__name__)

Shape = tuple[int, ...]
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # none of which runs another program
_PHOTOMETRIC = 262  # a TIFF tag
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")
_OTHER_END = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def decode(path: str, shape: Shape, bits: int = 16) -> NDArray[Any]:
    """Pixels [C, H, W]: upright, on white where transparent, and stretched to the size.

    They are bytes, or float32 if the file has more than 8 bits a channel and `bits` allows them.
    """
    with _opened(path) as image:
        deep = _deep_pixels(image, path) if bits > 8 else None
        return _bytes(image, shape) if deep is None else _fitted(deep, shape)


def photograph(path: str) -> Image.Image:
    """In colour and 8 bits, at its own size, for a pretrained model's own preprocessing."""
    with _opened(path) as image:
        return _plain(image, 3)


def full_size(path: str) -> NDArray[Any]:
    """What `decode` gives, in colour and at the image's own size."""
    with _opened(path) as image:
        if (deep := _deep_pixels(image, path)) is None:
            return np.asarray(_plain(image, 3)).transpose(2, 0, 1)
        return _fitted(deep, (3, *deep.shape[:2]))


def label_pixels(path: str) -> NDArray[Any]:
    """A mask's numbers [H, W] as they are stored: of a palette, its indices."""
    with _opened(path) as image:
        pixels = _upright(image)
        if pixels.shape[2] > 2 and (pixels[..., :3] != pixels[..., :1]).any():
            raise ValueError("it is in colours, and a mask has a number or a palette's index for each pixel")
        return pixels[..., 0].astype(np.uint8 if pixels.dtype == bool else pixels.dtype)


def _refuse_stack(tiff: ImageFile.ImageFile) -> None:
    """Smaller pages after the first are only previews of it."""
    size = tiff.size
    tiff.seek(1)
    if tiff.size == size:
        raise ValueError("it is a stack of pages, which can be read only as an array")
    tiff.seek(0)


@contextmanager
def _opened(path: str) -> Iterator[ImageFile.ImageFile]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                _refuse_stack(image)
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Can't read the image {printable(path, 400)}: {printable(str(error))}. Replace or remove it.",
            public="one of its images can't be read",
        ) from error


def _bytes(image: Image.Image, shape: Shape) -> NDArray[np.uint8]:
    channels, height, width = shape
    image = _plain(image, channels).resize((width, height), Image.Resampling.BILINEAR)
    return np.ascontiguousarray(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))


def _plain(image: Image.Image, channels: int) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of no known range; save it with 8 or 16 bits")
    elif channels != 4 and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(MODES[channels])


def _deep_pixels(image: ImageFile.ImageFile, path: str) -> NDArray[Any] | None:
    """[H, W, C], unclipped, where 65,535 is white, or 1.0 in floating point. None for 8 bits or fewer."""
    if image.mode == "F":
        if (np.abs(values := _upright(image)) >= MAX_MAGNITUDE / 255).any():
            raise ValueError("it has a pixel that is infinite or beyond 1e16; use NaN for what is unknown")
        return values.astype(np.float32) * 255
    if image.mode.startswith("I"):
        # Pillow turns a TIFF whose white is zero the right way round only at 8 bits.
        is_negative = image.mode != "I" and getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
        values = _upright(image).astype(np.float32)
        return np.asarray((65_535 - values if is_negative else values) / 257)
    layout = _layout(image.tile[0].args) if image.tile and image.format in ("PNG", "TIFF") else ""
    if not _DEEP_COLOUR.fullmatch(layout):
        return None
    # Pillow keeps only the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    if layout.startswith("LA"):
        both = _unpacked(path, "RGBA")
        high, low = both[..., ::2], both[..., 1::2]
    else:
        high, low = _upright(image), _unpacked(path, layout[:-1] + _OTHER_END[layout[-1]])
    return np.asarray((high.astype(np.float32) * 256 + low) / 257)


def _layout(args: Any) -> str:
    return str(args[0] if isinstance(args, tuple) else args)


def _unpacked(path: str, layout: str) -> NDArray[Any]:
    with Image.open(path, formats=_FORMATS) as image:
        image.tile = [
            tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
            for tile in image.tile
        ]
        return _upright(image)


def _upright(image: Image.Image) -> NDArray[Any]:
    ImageOps.exif_transpose(image, in_place=True)
    return np.atleast_3d(np.asarray(image))


def _fitted(pixels: NDArray[Any], shape: Shape) -> NDArray[np.float32]:
    """What `_bytes` does, without rounding, to grey or colour [H, W, C] with or without opacity."""
    channels, height, width = shape
    colour, alpha = (pixels[..., :-1], pixels[..., -1:]) if pixels.shape[2] in (2, 4) else (pixels, None)
    if alpha is not None and channels != 4:
        colour = colour * (alpha / 255) + (255 - alpha)
    if channels == 1 and colour.shape[2] == 3:
        colour = colour @ _LUMA[:, None]

    def resized(plane: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))

    fitted = np.full(shape, 255, np.float32)
    fitted[:3] = [resized(plane) for plane in colour.transpose(2, 0, 1)]
    if alpha is not None and channels == 4:
        fitted[3] = resized(alpha[..., 0])
    return fitted
