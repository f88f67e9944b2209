"""The server's running totals, which take one contribution at a time."""

from __future__ import annotations

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from unskew.errors import BadMessage
from unskew.kits.kit import Kit
from unskew.privacy import encoding
from unskew.privacy.ckks import Adder
from unskew.privacy.isolation import ChildAdder
from unskew.privacy.masks import KEY_BYTES, Mask
from unskew.protos import census_pb2 as pb


class MaskedTotal:
    def __init__(self, length: int) -> None:
        self._words = np.zeros(length + encoding.SPARE, np.uint64)
        self.most_bytes = self._words.nbytes + 64

    def add(self, site: str, contribution: pb.Contribution) -> None:
        masked = contribution.masked
        if len(masked) != self._words.nbytes:
            raise BadMessage("its masked vector has the wrong length")
        self._words += np.frombuffer(masked, "<u8")

    def without_pad(self, key: bytes) -> NDArray[np.int64] | None:
        """The total, if this is the pad's key and all masks cancelled."""
        if len(key) != KEY_BYTES:
            return None
        Mask(key, adds=False).apply(self._words)
        if not self._words[-encoding.SPARE :].any():
            return self._words[: -encoding.SPARE].view(np.int64)
        Mask(key, adds=True).apply(self._words)
        return None

    def misfits(self) -> list[str]:
        """None: the length is known, so `add` has refused them."""
        return []

    def close(self) -> None:
        """It holds only memory."""


class EncryptedTotal:
    """The server does not know the layout (how many numbers, how wide), so the sites' majority sets it."""

    most_bytes = encoding.MAX_CENSUS_REPLY

    def __init__(self, kit: Kit) -> None:
        # A kit that is not on disk has no remote sites.
        self._adder = Adder(kit.ckks) if kit.path is None else ChildAdder(kit.ckks)
        self._layouts: dict[str, tuple[int, int]] = {}

    def add(self, site: str, contribution: pb.Contribution) -> None:
        ciphertexts = contribution.encrypted
        encoding.check_layout(ciphertexts)
        layout = ciphertexts.length, ciphertexts.bits
        if layout == next(iter(self._layouts.values()), layout):
            self._adder.add(ciphertexts.blocks)
        self._layouts[site] = layout

    def misfits(self) -> list[str]:
        """The sites whose layout is not the majority's; all of them, if there is no majority."""
        votes = Counter(self._layouts.values())
        return [site for site, layout in self._layouts.items() if 2 * votes[layout] <= len(self._layouts)]

    def ciphertexts(self) -> pb.Ciphertexts:
        ((length, bits),) = set(self._layouts.values())
        return pb.Ciphertexts(length=length, bits=bits, blocks=self._adder.total())

    def close(self) -> None:
        self._adder.close()
