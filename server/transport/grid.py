"""Where a run meets Flower: payloads by site name on one side, and Flower's Grid on the other."""

from __future__ import annotations

import itertools
import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Literal

from flwr.app import Array, Error, Message, Metadata, RecordDict
from flwr.app.constants import DEFAULT_TTL
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from unskew.errors import BadMessage
from unskew.protos.arrays import held_tensor, to_array
from unskew.protos.messages import MALFORMED, RUN_ID, SERVER_NODE, claim_identity, node_id
from unskew.protos.payload import Payload

Outcome = Literal["done", "failed", "paused"]
Content = Payload | RecordDict  # a run's, or a stock strategy's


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

    @abstractmethod
    def _enqueue(self, envelope: Message, content: Content) -> None:
        """The envelope is empty, and has its id."""

    @abstractmethod
    def _dequeue(self, message_id: str) -> Message | None:
        """The reply, once it has come, and only once."""

    def post(self, site: str, kind: str, payload: Payload) -> str:
        """Returns the request's id."""
        return self._posted(payload, self.node(site), kind)

    def collect(self, message_id: str) -> Payload | Error | None:
        """The reply, once it has come, and only once."""
        if (reply := self._dequeue(message_id)) is None:
            return None
        try:
            return reply.error if reply.has_error() else Payload.from_records(reply.content)
        except BadMessage as error:
            return Error(MALFORMED, str(error))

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

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """A stock strategy gives all its messages one content, and a stock app may change that in place."""
        return [
            self._posted(detached(m.content), (to := m.metadata).dst_node_id, to.message_type, to.group_id)
            for m in messages
        ]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [reply for id_ in list(message_ids) if (reply := self._dequeue(id_)) is not None]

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

    def _posted(self, content: Content, node: int, kind: str, group: str = "") -> str:
        id_ = f"{self._id_prefix}-{next(self._serials)}"
        metadata = Metadata(RUN_ID, id_, SERVER_NODE, node, "", group, time.time(), DEFAULT_TTL, kind)
        self._enqueue(Message(content=RecordDict(), metadata=metadata), content)  # type: ignore[call-overload]
        return id_


def as_records(content: Content) -> RecordDict:
    return content.to_records() if isinstance(content, Payload) else content


def detached(content: RecordDict) -> RecordDict:
    """Records that can be changed in place without touching `content`. Array data is shared."""
    copy = RecordDict()
    for name, record in content.items():
        copy[name] = twin = type(record)()
        for key, value in record.items():
            twin[key] = _copied(value)
    return copy


def _copied(value: Any) -> Any:
    if not isinstance(value, Array):
        return list(value) if isinstance(value, list) else value
    if (tensor := held_tensor(value)) is not None:
        return to_array(tensor)
    return Array(value.dtype, tuple(value.shape), value.stype, value.data)
