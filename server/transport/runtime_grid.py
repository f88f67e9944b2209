"""Named sites on top of the Grid of Flower's own runtime, whose nodes are anonymous numbers."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_object import UnexpectedObjectContentError

from unskew import __version__
from unskew.base.text import printable
from unskew.errors import BadMessage
from unskew.kits import proof
from unskew.kits.kit import Kit
from unskew.protos.channel import version_mismatch
from unskew.protos.messages import MALFORMED, node_id, request
from unskew.protos.payload import Payload
from unskew.protos.transport_pb2 import Hello
from unskew.server.transport.grid import Content, Outcome, SiteGrid, as_records

log = logging.getLogger(__name__)

TICK = 0.02  # seconds; Flower's Grid cannot wait for anything, so it has to be polled
SLOWEST_POLL = 1.0
ASK_AGAIN = 60.0  # seconds before a node that was refused is asked again who it is
MOST_SENDS = 3  # of one request to one node
_LOST = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
    ErrorCode.CLIENT_APP_CRASHED,
)


@dataclass
class Delivery:
    """A message in Flower's hands. It has no id if Flower would not take it."""

    node: int
    id: str | None
    count: int = 1
    since: float = field(default_factory=time.monotonic)
    next_poll: float = 0.0


@dataclass
class _Request:
    message: Message  # addressed to the site's own node id
    sent: Delivery | None = None


def _warn(node: int, reason: str) -> None:
    log.warning("Refused node %d: %s.", node, reason.rstrip("."))


class RuntimeGrid(SiteGrid):
    """A node counts as a site once it has signed a challenge with that site's key.

    A request waits for an absent site, and follows a site that comes back as another node. Every message
    carries `run_id` as its group, from which a node knows its folder for the run.
    """

    def __init__(
        self, grid: Grid, kit: Kit, run_id: str, on_refusal: Callable[[int, str], None] = _warn
    ) -> None:
        super().__init__()
        self._grid, self._kit, self._run_id, self._on_refusal = grid, kit, run_id, on_refusal
        self._proven: dict[int, str] = {}  # Flower's node ids, oldest first
        self._homes: dict[int, tuple[int, str]] = {}  # a site's own node id, to Flower's and its name
        self._challenges: dict[int, tuple[bytes, Delivery]] = {}
        self._refused: dict[int, float] = {}
        self._requests: dict[str, _Request] = {}
        self._next_look = 0.0

    def names(self) -> dict[int, str]:
        self._look()
        return {own: name for own, (_, name) in self._homes.items()}

    def _enqueue(self, envelope: Message, content: Content) -> None:
        envelope.content = as_records(content)
        self._requests[envelope.metadata.message_id] = waiting = _Request(envelope)
        self._route(waiting)

    def _dequeue(self, message_id: str) -> Message | None:
        self._look()
        if message_id in self._requests and (reply := self._answer(self._requests[message_id])):
            del self._requests[message_id]
            return reply
        return None

    def wait(self, timeout: float | None) -> None:
        time.sleep(TICK if timeout is None else max(0.0, min(timeout, TICK)))

    def withdraw(self, message_ids: Iterable[str]) -> None:
        for id_ in list(message_ids):
            self._requests.pop(id_, None)

    def close(self, outcome: Outcome, reason: str = "") -> None:
        """SuperNodes outlive a run, and need no word of its end."""
        self._requests.clear()

    def _look(self) -> None:
        """See who has come and gone, and send what was waiting for them."""
        if time.monotonic() < self._next_look:
            return
        online = set(self._grid.get_node_ids())
        self._challenges = {node: asked for node, asked in self._challenges.items() if node in online}
        for node in sorted(online - self._proven.keys()):
            self._identify(node)
        self._next_look = time.monotonic() + (5 * TICK if self._challenges else SLOWEST_POLL)
        barred, before = self._kit.revoked(), self._homes
        # A node that was killed looks online for another minute, so of two with one name the newer counts.
        self._homes = {
            node_id(name): (node, name)
            for node, name in self._proven.items()
            if node in online and name not in barred
        }
        for node, name in sorted(set(self._homes.values()) - set(before.values())):
            log.info("%s joined as node %d.", printable(name), node)
        for own in before.keys() - self._homes.keys():
            log.warning("%s left.", printable(before[own][1]))
        for waiting in self._requests.values():
            self._route(waiting)

    def _identify(self, node: int) -> None:
        if node not in self._challenges:
            if time.monotonic() < self._refused.get(node, 0.0):
                return
            challenge = secrets.token_bytes(32)
            asking = Payload({"version": __version__}, blobs={"challenge": challenge}).to_records()
            self._challenges[node] = challenge, self._send(request(asking, node, proof.WHO), node)
        challenge, sent = self._challenges[node]
        if (reply := self._poll(sent)) is None:
            return
        del self._challenges[node]
        try:
            self._proven[node] = self._name(reply, challenge, node)
        except BadMessage as error:
            self._refused[node] = time.monotonic() + ASK_AGAIN
            self._on_refusal(node, printable(str(error), 400))

    def _name(self, reply: Message | Error, challenge: bytes, node: int) -> str:
        if isinstance(reply, Error):
            raise BadMessage(reply.reason or "it failed")
        match Payload.from_records(reply.content):
            case Payload(
                {"protocol": int(protocol), "version": str(version)},
                blobs={"certificate": certificate, "signature": signature},
            ) if 0 <= protocol < 2**31 and version.isascii():
                if mismatch := version_mismatch(Hello(protocol=protocol, version=version)):
                    raise BadMessage(mismatch)
                return proof.verify(self._kit, certificate, signature, challenge, node)
        raise BadMessage("it did not say who it is")

    def _route(self, waiting: _Request) -> None:
        home = self._homes.get(waiting.message.metadata.dst_node_id)
        if home and (waiting.sent is None or waiting.sent.node != home[0]):
            waiting.sent = self._send(waiting.message, home[0])

    def _answer(self, waiting: _Request) -> Message | None:
        if (sent := waiting.sent) is None or (reply := self._poll(sent)) is None:
            return None
        if isinstance(reply, Message):
            return Message(reply.content, reply_to=waiting.message)
        if reply.code in _LOST:
            if sent.node not in self._grid.get_node_ids():
                waiting.sent, self._next_look = None, 0.0
                return None
            if sent.count < MOST_SENDS:
                waiting.sent = self._send(waiting.message, sent.node, sent.count + 1)
                return None
        return Message(reply, reply_to=waiting.message)

    def _send(self, message: Message, node: int, count: int = 1) -> Delivery:
        copy = Message(message.content, node, message.metadata.message_type, group_id=self._run_id)
        return Delivery(node, next(iter(self._grid.push_messages([copy])), None), count)

    def _poll(self, sent: Delivery) -> Message | Error | None:
        """The longer a reply takes, the less often Flower is asked for it."""
        if not sent.id:
            return Error(ErrorCode.MESSAGE_UNAVAILABLE, "the SuperLink would not take the request")
        if (now := time.monotonic()) < sent.next_poll:
            return None
        sent.next_poll = now + min((now - sent.since) / 4, SLOWEST_POLL)
        try:
            reply: Message | None = next(iter(self._grid.pull_messages([sent.id])), None)
        except (ValueError, TypeError, UnexpectedObjectContentError):
            return Error(MALFORMED, "its reply cannot be read")
        return reply.error if reply is not None and reply.has_error() else reply
