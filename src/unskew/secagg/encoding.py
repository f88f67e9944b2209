"""Numbers as integers modulo a power of two, where masks cancel exactly.

Each vector ends in spare zeros. If they do not sum to zero, some mask was wrong or missing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unskew.errors import BadMessage
from unskew.protos.census_pb2 import Ciphertexts
from unskew.secagg.encrypted.ckks import MAX_BLOCK_BYTES, SLOTS
from unskew.secagg.masks import Mask
from unskew.secagg.survey import MAX_WORD_BYTES, MAX_WORDS

SPARE = 8
MAX_BLOCKS = 2048
MEAN_UNIT = 2.0**-32
MEAN_LIMIT = 2.0**30
MAX_CENSUS_REPLY = MAX_BLOCKS * (MAX_BLOCK_BYTES + 8)
"""Bytes that no honest reply to an encrypted sum exceeds."""


class OutOfRange(ValueError):
    """A number that could make the total wrap round. It is never clipped instead."""


def most_greeting_bytes(has_tokens: bool) -> int:
    """Room for a hello, the longest roster and, in an encrypted sum, the most and longest tokens."""
    return 2**21 + has_tokens * MAX_WORDS * (MAX_WORD_BYTES + 24)


def block_count(length: int, bits: int) -> int:
    return -(-(length + SPARE) * (bits // 32) // SLOTS)


def check_layout(ciphertexts: Ciphertexts) -> None:
    if ciphertexts.bits not in (64, 256):
        raise BadMessage("the numbers are neither 64 nor 256 bits wide")
    expected = block_count(ciphertexts.length, ciphertexts.bits)
    if expected > MAX_BLOCKS or len(ciphertexts.blocks) != expected:
        raise BadMessage("the number of ciphertexts is wrong")


def to_limbs(numbers: Sequence[int], bits: int, sites: int) -> NDArray[np.int64]:
    """[numbers + spare, bits / 32], in two's complement, lowest limb first."""
    whole = [int(number) for number in numbers]
    if max(map(abs, whole), default=0) * sites >= 2 ** (bits - 1):
        raise OutOfRange(f"a number is too large for a {bits}-bit total")
    packed = b"".join(number.to_bytes(bits // 8, "little", signed=True) for number in whole + [0] * SPARE)
    return np.frombuffer(packed, "<u4").astype(np.int64).reshape(-1, bits // 32)


def mask_limbs(limbs: NDArray[np.int64], masks: Iterable[Mask]) -> NDArray[np.int64]:
    """The masked limbs, flat. Alters `limbs`."""
    for mask in masks:
        mask.apply_to_limbs(limbs)
    return _carried(limbs).ravel()


def from_limbs(sums: NDArray[np.int64], length: int, bits: int) -> list[int]:
    """The totals, from the slot-by-slot sums of all sites' limbs."""
    used = (length + SPARE) * (bits // 32)
    limbs = _carried(sums[:used].reshape(-1, bits // 32).copy())
    if limbs[length:].any() or sums[used:].any():
        raise BadMessage("the masks did not cancel")
    return [int.from_bytes(row.tobytes(), "little", signed=True) for row in limbs[:length].astype("<u4")]


def check_range(vector: NDArray[Any]) -> None:
    if vector.size and not -MEAN_LIMIT < float(vector.min()) <= float(vector.max()) < MEAN_LIMIT:
        raise OutOfRange(f"a number is not finite, or is beyond ±{MEAN_LIMIT:.3g}")


def _carried(limbs: NDArray[np.int64]) -> NDArray[np.int64]:
    for place in range(1, limbs.shape[1]):
        limbs[:, place] += limbs[:, place - 1] >> 32
    limbs &= 2**32 - 1
    return limbs
