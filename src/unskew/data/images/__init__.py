"""Image files: `folders` finds them and their classes, `decoding` reads one, and `rows` holds them."""

from unskew.data.images.decoding import decode
from unskew.data.images.folders import read_images
from unskew.data.images.rows import Images, image_files

__all__ = ["Images", "decode", "image_files", "read_images"]
