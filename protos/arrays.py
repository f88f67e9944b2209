"""Tensors as Flower Arrays, without copying them, and Arrays as tensors, without trusting them."""

from __future__ import annotations

import contextlib
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from flwr.app import Array
from torch import Tensor

from unskew.errors import BadMessage

NPY = "numpy.ndarray"  # Flower's own serialisation type
RAW = "unskew.raw"  # bare little-endian elements, for bfloat16, which numpy lacks
MOST_DIMENSIONS = 32

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for kind in (
        ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        ("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    )
    for name in kind
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorArray(Array):
    """An Array that holds a tensor, and writes the bytes that stock Flower expects only when asked."""

    tensor: Tensor | None  # None once someone has assigned `data`

    def __init__(self, tensor: Tensor) -> None:
        name = _NAMES[tensor.dtype]
        stype = RAW if name == "bfloat16" else NPY
        # Array.__setattr__ keeps caches up to date that a new object does not have.
        self.__dict__.update(dtype=name, shape=tuple(tensor.shape), stype=stype, tensor=tensor)

    @property
    def data(self) -> bytes:
        if self.tensor is None:
            return bytes(self.__dict__["assigned"])
        if self.stype == RAW:
            return bytes(element_bytes(self.tensor))
        return Array(self.tensor.numpy(force=True)).data

    @data.setter
    def data(self, value: bytes) -> None:
        self.__dict__.update(tensor=None, assigned=value)

    def numpy(self) -> np.ndarray[Any, Any]:
        if self.tensor is None or self.stype == RAW:
            return super().numpy()
        return self.tensor.numpy(force=True).copy()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Array) and _fields(self) == _fields(other)

    def __reduce__(self) -> tuple[type[Array], tuple[str, tuple[int, ...], str, bytes]]:
        return Array, _fields(self)


# Flower's runtime writes an object's qualified class name on the wire, and accepts only its own.
TensorArray.__qualname__ = Array.__qualname__


def _fields(array: Array) -> tuple[str, tuple[int, ...], str, bytes]:
    return array.dtype, tuple(array.shape), array.stype, array.data


def to_array(tensor: Tensor) -> Array:
    """The Array shares the tensor's memory: leave the tensor alone until the message has been read."""
    return TensorArray(tensor.detach() if tensor.requires_grad else tensor)


def held_tensor(array: Array) -> Tensor | None:
    """The tensor behind an Array that `to_array` made."""
    return array.tensor if isinstance(array, TensorArray) else None


def to_tensor(array: Array) -> Tensor:
    """A tensor to be read only, since it shares the Array's memory."""
    if (tensor := held_tensor(array)) is not None:
        return tensor
    if array.stype == RAW:
        return from_element_bytes(memoryview(array.data), array.dtype, array.shape)
    if array.stype != NPY:
        raise BadMessage("an array has an unknown serialisation type")
    start, fortran = _npy_header(array)
    shape = array.shape[::-1] if fortran else array.shape
    tensor = from_element_bytes(memoryview(array.data)[start:], array.dtype, shape)
    return tensor.permute(tuple(reversed(range(tensor.dim())))).contiguous() if fortran else tensor


def _npy_header(array: Array) -> tuple[int, bool]:
    """Where the elements start and whether they are in Fortran order, if the header is as declared."""
    file = io.BytesIO(array.data)
    try:
        if np.lib.format.read_magic(file) != (1, 0):  # later versions are for structured dtypes
            raise ValueError
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    except Exception:  # numpy lets through whatever Python's tokenizer and parser raise
        raise BadMessage("an array's bytes are not in .npy format") from None
    if shape != tuple(array.shape) or str(dtype) != array.dtype:
        raise BadMessage("an array's bytes do not have the shape and dtype that it declares")
    return file.tell(), fortran


def element_bytes(tensor: Tensor) -> memoryview:
    """The elements in C order; a view of the tensor if it is contiguous and on the CPU."""
    if tensor.numel() == 0:
        return memoryview(b"")
    flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def from_element_bytes(buffer: memoryview, dtype_name: str, shape: Sequence[int]) -> Tensor:
    """A tensor over `buffer`, whose length must be exactly what the shape and dtype need."""
    if (dtype := DTYPES.get(dtype_name)) is None:
        raise BadMessage("an array has an unknown dtype")
    if len(shape) > MOST_DIMENSIONS or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > 2**56:
        raise BadMessage("an array has an impossible shape")
    if math.prod(shape) * dtype.itemsize != buffer.nbytes:
        raise BadMessage("an array's length does not match its shape and dtype")
    if not buffer.nbytes:
        return torch.empty(tuple(shape), dtype=dtype)
    with warnings.catch_warnings(action="ignore") if buffer.readonly else contextlib.nullcontext():
        flat = torch.frombuffer(buffer, dtype=torch.uint8)
    if flat.data_ptr() % dtype.itemsize:
        flat = flat.clone()
    if dtype is torch.bool and flat.max() > 1:
        raise BadMessage("an array of booleans holds something other than 0 and 1")
    return flat.view(dtype).view(tuple(shape))
