"""CKKS, used only to add whole numbers below 2^32 exactly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from unskew.errors import BadMessage, InputError
from unskew.kits.ckks_keys import DEGREE, PRIME_BITS, SCALE, context_of, require
from unskew.protos.census_pb2 import Block

SLOTS = DEGREE // 2
MAX_SITES = 2**14
MAX_BLOCK_BYTES = 100_000
_TOLERANCE = 0.01


def encrypt(secret: bytes, limbs: NDArray[np.int64]) -> list[bytes]:
    """One ciphertext for each `SLOTS` limbs, the last filled up with zeros."""
    rows = np.pad(limbs, (0, -len(limbs) % SLOTS)).reshape(-1, SLOTS).astype(np.float64)
    return [require().ckks_vector(context_of(secret), row.tolist()).serialize() for row in rows]


def decrypt(secret: bytes, blocks: Sequence[bytes], sites: int) -> NDArray[np.int64]:
    """The sums of `sites` limbs each, rounded.

    Unrounded values must not leave this function: their noise can give the key away (Li and Micciancio,
    ePrint 2020/1533).
    """
    context = context_of(secret)
    noisy: NDArray[np.float64] = np.concatenate([_load(context, block).decrypt() for block in blocks])
    rounded = np.rint(noisy)
    if not np.all((abs(noisy - rounded) <= _TOLERANCE) & (rounded >= 0) & (rounded < sites * 2.0**32)):
        raise BadMessage("the total is not a sum of limbs")
    return rounded.astype(np.int64)


class Adder:
    """A running sum of ciphertexts, in this process. After a BadMessage its total means nothing."""

    def __init__(self, parameters: bytes) -> None:
        self._context = context_of(parameters)
        self._sums: list[Any] = []
        if self._context.is_private():
            raise InputError("The server's kit holds the sites' CKKS key. Give the server its own kit.")

    def add(self, blocks: Sequence[bytes]) -> None:
        vectors = (_load(self._context, block) for block in blocks)
        if not self._sums:
            self._sums = list(vectors)
            return
        for total, vector in zip(self._sums, vectors, strict=True):
            try:
                total.add_(vector)
            except (ValueError, RuntimeError):
                raise BadMessage("a ciphertext cannot be added to the others") from None

    def total(self) -> list[bytes]:
        return [vector.serialize() for vector in self._sums]

    def close(self) -> None:
        self._sums = []


def _load(context: Any, block: bytes) -> Any:
    """A vector that is safe to add. TenSEAL loads one cut off at a field boundary, and then segfaults."""
    _check_envelope(block)
    try:
        vector = require().ckks_vector_from(context, block)
    except (ValueError, RuntimeError, IndexError, MemoryError, OverflowError):
        raise BadMessage("a ciphertext cannot be read with this federation's parameters") from None
    (ciphertext,) = vector.ciphertext()
    form = (ciphertext.size(), ciphertext.coeff_modulus_size(), ciphertext.scale, ciphertext.is_ntt_form())
    if form != (2, len(PRIME_BITS) - 1, SCALE, True) or ciphertext.is_transparent():
        raise BadMessage("a ciphertext has the wrong size, level or scale")
    return vector


def _check_envelope(block: bytes) -> None:
    if len(block) > MAX_BLOCK_BYTES:
        raise BadMessage("a ciphertext is too large")
    try:
        envelope = Block.FromString(block)
    except DecodeError:
        raise BadMessage("a ciphertext cannot be parsed") from None
    if list(envelope.sizes) != [SLOTS] or len(envelope.ciphertexts) != 1 or envelope.scale != SCALE:
        raise BadMessage("a ciphertext has the wrong length or scale")
