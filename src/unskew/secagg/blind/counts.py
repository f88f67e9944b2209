"""A sum of which the sites open one bit for each count: whether the total is five or more.

The server adds the masked shares, and sends back a ticket for each count that has passed. The counts are
shuffled by the sites' secret, so it learns only how many did.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np
from numpy.typing import NDArray

from unskew.errors import BadMessage
from unskew.protos.census_pb2 import Ciphertexts
from unskew.secagg.blind.thresholds import MOST_SLOTS, Thresholds
from unskew.secagg.handshake import Agreement
from unskew.secagg.masks import Mask
from unskew.secagg.secret import Secret

FIVE = 5
BITS: Final = 1  # of each total that is opened
MOST_COUNTS = MOST_SLOTS // FIVE


def _thresholds(length: int) -> Thresholds:
    return Thresholds(np.zeros(length, np.int64), np.full(length, FIVE))


def _shuffle(group_secret: bytes, plan: Agreement, length: int) -> tuple[Secret, NDArray[np.intp]]:
    secret = Secret(group_secret).branch(f"counts {plan.digest.hex()}")
    return secret, secret.words("order", length).argsort()


def hidden(
    counts: Sequence[int], group_secret: bytes, plan: Agreement, site: str, masks: Iterable[Mask]
) -> Ciphertexts:
    """A site's contribution."""
    secret, order = _shuffle(group_secret, plan, len(counts))
    seat = plan.roster.index(site), len(plan.roster)
    words = _thresholds(len(counts)).share(np.array(counts, np.int64)[order], secret, *seat).view(np.uint64)
    for mask in masks:
        mask.apply(words)
    return Ciphertexts(length=len(counts), bits=BITS, blocks=[words.astype("<u8").tobytes()])


def check(sent: Ciphertexts, bytes_each: int = 16 * FIVE) -> None:
    if sent.length > MOST_COUNTS or [len(block) for block in sent.blocks] != [bytes_each * sent.length]:
        raise BadMessage("the hidden counts have the wrong size")


class TicketAdder:
    """The server's running total."""

    def __init__(self, length: int) -> None:
        self._thresholds = _thresholds(length)
        self._words = np.zeros(self._thresholds.length, np.uint64)

    def add(self, blocks: Sequence[bytes]) -> None:
        self._words += np.frombuffer(blocks[0], "<u8")

    def total(self) -> list[bytes]:
        return [self._thresholds.tickets(self._words.view(np.int64)).astype("<u4").tobytes()]

    def close(self) -> None:
        """It has no process to end."""


def passed(total: Ciphertexts, group_secret: bytes, plan: Agreement) -> list[int]:
    """At a site: 1 for each count of five or more. The server cannot make up a ticket."""
    check(total, 4)
    secret, order = _shuffle(group_secret, plan, total.length)
    tickets = np.frombuffer(total.blocks[0], "<u4")
    if ((tickets != 0) & (tickets != _thresholds(total.length).true_tickets(secret))).any():
        raise BadMessage("a ticket is false")
    return list(map(int, (tickets != 0)[order.argsort()]))
