"""A user's torch Dataset: `factory` gets it, `source` reads its items, and `rows` holds them."""

from unskew.data.datasets.factory import read_dataset

__all__ = ["read_dataset"]
