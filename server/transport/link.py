"""The server's end of one site's stream: one thread writes requests, another reads replies."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator

import grpc

from unskew.base.text import printable
from unskew.errors import BadMessage
from unskew.protos import transport_pb2 as pb
from unskew.protos.frames import Arrival, frames, parse_frame
from unskew.protos.messages import node_id
from unskew.server.transport.mailbox import Mailbox, PostedRequest, Result

log = logging.getLogger(__name__)

PARTING_SECONDS = 5.0  # how long a site gets to read its goodbye


class Call:
    """A stream that an admitted site has opened. It is `seated` once it speaks for the site."""

    def __init__(self, name: str, certificate: bytes, context: grpc.ServicerContext) -> None:
        self.name, self.node, self.certificate = name, node_id(name), certificate
        self.instance, self.seated = b"", False
        self.cancel: Callable[[], object] = context.cancel
        self.wake = threading.Event()
        self.goodbye: pb.Goodbye | None = None
        self._hung_up = threading.Event()

    @property
    def over(self) -> bool:
        return self.goodbye is not None or self._hung_up.is_set()

    def end(self, cause: pb.Goodbye.Cause.ValueType, reason: str = "") -> None:
        """From now on, nothing that the site sends in this call counts."""
        self.goodbye = self.goodbye or pb.Goodbye(cause=cause, reason=reason)
        self.wake.set()

    def hang_up(self) -> None:
        self._hung_up.set()
        self.wake.set()

    def succeed(self, earlier: Call | None, verb: str) -> None:
        """Take the place of the site's earlier call of this kind."""
        self.seated = True
        if earlier is None or earlier.over:
            log.info("%s %s", self.name, verb)
        elif earlier.instance == self.instance:
            log.info("%s reconnected", self.name)
            earlier.cancel()
        else:
            # Told so, the earlier process exits; merely cut off, it would come back and replace this one.
            log.warning("%s %s from a new process, which replaces the earlier one", self.name, verb)
            earlier.end(pb.Goodbye.REPLACED)


class Link:
    """A call that carries a run's requests."""

    def __init__(self, call: Call, mailbox: Mailbox) -> None:
        self.call, self.name, self.node, self.wake = call, call.name, call.node, call.wake
        self._mailbox = mailbox
        self._ready: pb.Ready | None = None
        self._read_all = threading.Event()
        self._incoming: tuple[PostedRequest, Arrival] | None = None

    def outgoing(self) -> Iterator[bytes]:
        sent = ""
        while not self.call.over:
            request = self._mailbox.next_for(self.node) if self._ready else None
            if request is not None and request.id != sent:
                sent = request.id
                yield from self._frames(request)
            else:
                self.wake.wait()
                self.wake.clear()
        if self.call.goodbye is not None:
            yield pb.Frame(goodbye=self.call.goodbye).SerializeToString()
            # Closing a socket while the site still writes to it would reset it, goodbye and all.
            self._read_all.wait(PARTING_SECONDS)

    def _frames(self, request: PostedRequest) -> Iterator[bytes]:
        if self._ready and self._ready.answered == request.id:
            yield pb.Frame(repeat=request.id).SerializeToString()
        elif (body := request.body) is not None:
            metadata = request.message.metadata
            for frame in frames(body, request.id, metadata.message_type, metadata.group_id):
                if self.call.over or request.body is None:
                    return
                yield frame

    def read(
        self, stream: Iterator[bytes], on_ready: Callable[[Link], None], on_reject: Callable[[str, str], None]
    ) -> None:
        """Take in what the site sends, until the stream ends."""
        try:
            for raw in stream:
                if not self.call.over:
                    try:
                        self._take(parse_frame(raw), on_ready)
                    except BadMessage as error:
                        self._break_off(error, on_reject)
        except grpc.RpcError:
            pass  # the link was cut, which the grid logs as the site leaving
        finally:
            self._abandon()
            self._read_all.set()
            self.call.hang_up()

    def _take(self, frame: pb.Frame, on_ready: Callable[[Link], None]) -> None:
        kind = frame.WhichOneof("control")
        if kind == "ready" and self._ready is None:
            on_ready(self)
            self._ready = frame.ready
            self.wake.set()
        elif kind == "goodbye" and self._ready is None:
            log.warning("%s will not take part: %s.", self.name, printable(frame.goodbye.reason, 400))
            self.call.end(pb.Goodbye.REFUSED, "it has refused the job")
        elif self._ready is None or kind not in ("header", None):
            raise BadMessage("a frame came out of turn")
        else:
            if kind == "header":
                self._begin(frame.header)
            self._add(frame)

    def _begin(self, header: pb.Header) -> None:
        self._abandon()
        request = self._mailbox.find(header.id)
        if request is not None and request.node != self.node:
            raise BadMessage("it answered a request made to another site")
        if request is None or request.body is None:
            log.debug("Dropped a late or repeated reply from %s", self.name)
        elif header.size > (limit := self._mailbox.reply_limit):
            self._settle(request, BadMessage(f"its reply has {header.size:,} bytes; the limit is {limit:,}"))
        else:
            try:
                self._incoming = request, self._mailbox.spool.open(header)
            except OSError as error:
                self._settle(request, error)

    def _add(self, frame: pb.Frame) -> None:
        if self._incoming is None:  # the rest of a reply that is not wanted
            return
        request, arrival = self._incoming
        try:
            arrival.add(frame.data)
        except (BadMessage, OSError) as error:
            self._settle(request, error.with_traceback(None))
        if request.body is None:
            self._abandon()
        elif arrival.complete:
            self._incoming = None
            self._settle(request, arrival)

    def _settle(self, request: PostedRequest, result: Result) -> None:
        self._mailbox.settle(request, result)
        if self._mailbox.next_for(self.node):
            self.wake.set()

    def _abandon(self) -> None:
        if self._incoming is not None:
            self._mailbox.spool.release(self._incoming[1])
            self._incoming = None

    def _break_off(self, error: BadMessage, on_reject: Callable[[str, str], None]) -> None:
        """The site broke the protocol. That is its answer, if one is due, so that no round waits for it."""
        self.call.end(pb.Goodbye.REFUSED, str(error))
        log.warning("Dropped %s: %s", self.name, error)
        request = self._mailbox.next_for(self.node)
        if request is None or not self._mailbox.settle(request, error.with_traceback(None)):
            on_reject(self.name, str(error))
