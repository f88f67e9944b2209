"""The server's running totals, which take one contribution at a time."""

from __future__ import annotations

from collections import Counter

from unskew.kits.kit import Kit
from unskew.protos import census_pb2 as pb
from unskew.secagg import encoding
from unskew.secagg.blind import counts
from unskew.secagg.encrypted.ckks import Adder
from unskew.secagg.encrypted.isolation import ChildAdder
from unskew.secagg.fixed_point import Format
from unskew.secagg.masks import Mask


class MaskedTotal:
    def __init__(self, form: Format) -> None:
        self.words, self._form = form.zeros(), form
        self.most_bytes = max(form.nbytes, encoding.most_greeting_bytes(False)) + 64

    def add(self, site: str, contribution: pb.Contribution) -> None:
        self._form.add(self.words, contribution.masked)

    def take_off_pad(self, key: bytes) -> bool:
        """Whether this is the pad's key and all masks cancelled. If not, the total stays as it was."""
        self.words.mask(Mask(key, adds=False))
        if not (cancelled := self.words.unmasked):
            self.words.mask(Mask(key, adds=True))
        return cancelled

    def misfits(self) -> list[str]:
        """None: the length is known, so `add` has refused them."""
        return []


class EncryptedTotal:
    """The server does not know the layout (how many numbers, how wide), so the sites' majority sets it."""

    most_bytes = encoding.MAX_CENSUS_REPLY

    def __init__(self, kit: Kit) -> None:
        # A kit that is not on disk has no remote sites.
        self._adder: Adder | ChildAdder | counts.TicketAdder
        self._adder = Adder(kit.ckks) if kit.path is None else ChildAdder(kit.ckks)
        self._layouts: dict[str, tuple[int, int]] = {}

    def add(self, site: str, contribution: pb.Contribution) -> None:
        ciphertexts = contribution.encrypted
        (counts.check if ciphertexts.bits == counts.BITS else encoding.check_layout)(ciphertexts)
        if ciphertexts.bits == counts.BITS and not self._layouts:
            self._adder.close()
            self._adder = counts.TicketAdder(ciphertexts.length)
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
