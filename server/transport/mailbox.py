"""Requests that wait for their sites and replies that wait to be pulled. Safe across threads.

A request is settled at most once, whichever connection its reply comes over and however often.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from flwr.app import Error, Message, RecordDict

from unskew.errors import BadMessage, RunError
from unskew.protos.codec import Encoded, decode, encode
from unskew.protos.frames import Arrival
from unskew.protos.messages import MALFORMED
from unskew.protos.payload import Payload
from unskew.server.transport.spool import Spool

LARGEST_REPLY = 4 << 30  # until the round loop says what the job needs

Result = Arrival | BadMessage | OSError


@dataclass
class PostedRequest:
    message: Message  # without its content, which `body` holds
    body: Encoded | None  # None once settled or withdrawn
    result: Result | None = None
    posted: float = field(default_factory=time.monotonic)
    seconds: float | None = None  # until it was settled

    @property
    def id(self) -> str:
        return self.message.metadata.message_id

    @property
    def node(self) -> int:
        return self.message.metadata.dst_node_id


class Mailbox:
    def __init__(self, spool: Spool) -> None:
        self.spool = spool
        self.reply_limit = LARGEST_REPLY
        self.changed = threading.Event()
        self.seconds: dict[int, float] = defaultdict(float)  # that each node has taken to answer, in all
        self._lock = threading.Lock()
        self._requests: dict[str, PostedRequest] = {}
        self._unanswered: dict[int, dict[str, PostedRequest]] = {}

    def post(self, envelope: Message, content: Payload | RecordDict) -> PostedRequest:
        request = PostedRequest(envelope, encode(content))
        with self._lock:
            self._requests[request.id] = request
            self._unanswered.setdefault(request.node, {})[request.id] = request
        return request

    def next_for(self, node: int) -> PostedRequest | None:
        """The node's oldest request that is still open."""
        with self._lock:
            return next(iter(self._unanswered.get(node, {}).values()), None)

    def find(self, id_: str) -> PostedRequest | None:
        return self._requests.get(id_)

    def settle(self, request: PostedRequest, result: Result) -> bool:
        """Whether the result counts; it does not if the request was answered or withdrawn before."""
        with self._lock:
            if counts := self._close(request):
                request.result, request.seconds = result, time.monotonic() - request.posted
                self.seconds[request.node] += request.seconds
        if counts:
            self.changed.set()
        else:
            self._release(result)
        return counts

    def take(self, id_: str) -> Message | None:
        with self._lock:
            if (request := self._requests.get(id_)) is None or request.result is None:
                return None
            del self._requests[id_]
            result, request.result = request.result, None
        try:
            content = self._content(result)
        finally:
            self._release(result)
        return Message(content, reply_to=request.message)

    def _content(self, result: Result) -> RecordDict | Error:
        if isinstance(result, OSError):
            raise RunError(
                f"Cannot keep a site's reply in {self.spool.folder}: {result.strerror}. "
                "Make room there, and run the same command to resume."
            ) from result
        if isinstance(result, BadMessage):
            return Error(MALFORMED, str(result))
        try:
            return decode(result.view(), result.manifest_size)
        except BadMessage as error:
            return Error(MALFORMED, str(error))

    def withdraw(self, ids: Iterable[str] | None = None) -> set[int]:
        """Drop these requests, or all. Returns their nodes, which may now be sent their next."""
        with self._lock:
            chosen = list(self._requests if ids is None else ids)
            dropped = [request for id_ in chosen if (request := self._requests.pop(id_, None))]
            for request in dropped:
                self._close(request)
        for request in dropped:
            self._release(request.result)
            request.result = None
        return {request.node for request in dropped}

    def _close(self, request: PostedRequest) -> bool:
        request.body = None
        return self._unanswered[request.node].pop(request.id, None) is not None

    def _release(self, result: Result | None) -> None:
        if isinstance(result, Arrival):
            self.spool.release(result)
