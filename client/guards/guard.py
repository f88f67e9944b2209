"""The hooks by which a guard refuses, changes or records what a site is about to send."""

from __future__ import annotations

from typing import Any

from unskew.errors import InputError
from unskew.protos.payload import Body, Payload
from unskew.protos.requests import Request
from unskew.secagg.handshake import Peers
from unskew.sums.share import Bounded, Share


class Guard:
    """Each hook may raise, and then nothing but the error's public words leaves."""

    def admit(self, request: Request[Any]) -> None:
        """Before any work."""

    def roster(self, purpose: str, sites: tuple[str, ...]) -> None:
        """Before each step of a private sum among these sites."""

    def share(self, request: Request[Any], share: Share | Bounded, peers: Peers) -> Share | Bounded:
        """For all numbers and names that come from the rows, before any mask hides them."""
        return share

    def reply(self, request: Request[Any], reply: Body) -> Body:
        """For the whole reply, as it will leave."""
        return reply

    def excuse(self, words: Payload) -> None:
        """For what leaves in place of the reply to one part of a bundle."""

    def fault(self, error: InputError) -> None:
        """For an error that ends the site, of which the server will hear `error.public`."""
