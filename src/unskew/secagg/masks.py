"""Pairwise masks: noise that one site adds and its neighbour subtracts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from unskew.errors import BadMessage

KEY_BYTES = 32
_CHUNK = 2**15  # words: a large model is masked without a second copy of it
_ZEROS = memoryview(bytes(8 * _CHUNK))
_COUNTER = modes.CTR(bytes(16))  # each key makes one stream


def derive_key(secret: bytes, purpose: bytes, context: bytes, length: int = KEY_BYTES) -> bytes:
    return HKDF(hashes.SHA256(), length, None, b"unskew " + purpose + b"\0" + context).derive(secret)


def shared_secret(private_key: X25519PrivateKey, public_key: bytes) -> bytes:
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        raise BadMessage("the hello's public key is unusable") from None


@dataclass(frozen=True)
class Mask:
    """An AES-256-CTR stream, to add or to subtract."""

    key: bytes
    adds: bool

    def apply(self, *arrays: NDArray[np.uint64] | NDArray[np.uint16]) -> None:
        """In place, to one array after another, each modulo the size of its words."""
        stream = Cipher(algorithms.AES(self.key), _COUNTER).encryptor()
        combine = np.add if self.adds else np.subtract
        for words in arrays:
            for start in range(0, len(words), _CHUNK):
                part = words[start : start + _CHUNK]
                noise = np.frombuffer(stream.update(_ZEROS[: part.nbytes]), words.dtype.newbyteorder("<"))
                combine(part, noise, out=part)

    def branch(self, context: bytes) -> Mask:
        """An independent mask for each context."""
        return Mask(derive_key(self.key, b"branch", context), self.adds)

    def apply_to_limbs(self, limbs: NDArray[np.int64]) -> None:
        """In place, 32 bits to each limb. The carries are left to the caller."""
        stream = Cipher(algorithms.AES(self.key), _COUNTER).encryptor()
        noise = np.frombuffer(stream.update(bytes(4 * limbs.size)), "<u4").reshape(limbs.shape)
        (np.add if self.adds else np.subtract)(limbs, noise, out=limbs)
