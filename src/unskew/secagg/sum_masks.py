"""A site's masks for one attempt at one sum. They cancel only among sites that were asked the same."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unskew.secagg import fixed_point
from unskew.secagg.fixed_point import Words
from unskew.secagg.handshake import Peers
from unskew.secagg.masks import Mask


@dataclass
class SumMasks:
    """`pairs` are bound to the request. The first site of the roster also adds the pads.

    The server takes the `pad` off once a site has released it. `sites_pad` is never released, so
    BatchNorm's sums pass through the server unread.
    """

    peers: Peers
    pairs: list[Mask]
    pad: Mask | None
    sites_pad: Mask
    is_first: bool
    turn: int = 0

    def mask(self, words: Words) -> None:
        for mask in [*self.pairs, *([self.pad] if self.pad and self.is_first else [])]:
            words.mask(mask)

    def mask_statistics(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        words, self.turn = fixed_point.split_words(values), self.turn + 1
        for mask in [*self.pairs, *[self.sites_pad] * self.is_first]:
            mask.branch(b"turn %d" % self.turn).apply(words)
        return words.view(np.int64)

    def open_statistics(self, total: NDArray[np.int64]) -> NDArray[np.float64]:
        words = total.view(np.uint64).copy()
        Mask(self.sites_pad.branch(b"turn %d" % self.turn).key, adds=False).apply(words)
        return fixed_point.joined_words(words)
