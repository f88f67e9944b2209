"""Flower's Grid, with what a round loop needs beside it: names, waiting, withdrawing and closing."""

from __future__ import annotations

import itertools
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import Literal

from flwr.app import Message, Metadata, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from unskew.protos.messages import RUN_ID, claim_identity, node_id
from unskew.protos.records import detached

Outcome = Literal["done", "failed", "paused"]


class SiteGrid(Grid):
    """A Grid whose nodes are named sites. Stock Flower strategies run on it unchanged."""

    def __init__(self) -> None:
        claim_identity()
        self._run = Run.create_empty(RUN_ID)
        # Sites recognise a repeated request by its id, so a restarted server must not reuse one.
        self._id_prefix = secrets.token_hex(8)
        self._serials = itertools.count()

    @abstractmethod
    def names(self) -> dict[int, str]:
        """The sites that are connected now, by node id."""

    @abstractmethod
    def wait(self, timeout: float | None) -> None:
        """Return once a reply has become ready, or a site has come or gone, since the last call."""

    @abstractmethod
    def withdraw(self, message_ids: Iterable[str]) -> None:
        """Give up on these requests; their replies, early or late, are dropped."""

    @abstractmethod
    def close(self, outcome: Outcome, reason: str = "") -> None:
        """Tell the sites how the run ended, and let go of them. After "paused" they wait for a restart."""

    @property
    def is_waking(self) -> bool:
        """Whether the server itself has just stood still. No deadline runs meanwhile."""
        return False

    def node(self, site: str) -> int:
        """Where to address a site, connected or not."""
        return node_id(site)

    def seconds_taken(self, message_id: str) -> float | None:
        """How long a reply that is yet to be pulled took; None until it comes. 0 where nobody times them."""
        return 0.0

    def limit_replies(self, n_bytes: int) -> None:
        """Refuse larger replies unread, on a Grid that can."""

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def get_node_ids(self) -> list[int]:
        return list(self.names())

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, group_id=group_id, ttl=ttl)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        """The replies that came in time, in the order of the requests."""
        end = None if timeout is None else time.monotonic() + timeout
        asked = list(self.push_messages(messages))
        replies: dict[str, Message] = {}
        try:
            while True:
                for reply in self.pull_messages([id_ for id_ in asked if id_ not in replies]):
                    replies[reply.metadata.reply_to_message_id] = reply
                left = None if end is None else end - time.monotonic()
                if len(replies) == len(asked) or (left is not None and left <= 0):
                    return [replies[id_] for id_ in asked if id_ in replies]
                self.wait(left)
        finally:
            self.withdraw(asked)

    def _posted(self, message: Message) -> Message:
        """Give the message its id, as Flower's Grid does, and return a copy that later edits leave alone."""
        message.metadata.__dict__["_message_id"] = f"{self._id_prefix}-{next(self._serials)}"
        metadata = object.__new__(Metadata)
        metadata.__dict__.update(message.metadata.__dict__)
        return Message(content=detached(message.content), metadata=metadata)  # type: ignore[call-overload,no-any-return]
