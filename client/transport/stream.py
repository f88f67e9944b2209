"""A site's end of one stream. A thread keeps reading it while the site trains."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import grpc

from unskew.errors import BadMessage
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import REFUSED, SERVICE, WRONG_VERSION, details_of
from unskew.protos.frames import Arrival, parse_frame

LARGEST_REQUEST = 64 << 30
PARTING_SECONDS = 5.0  # how long the server gets to take in a last reply


@dataclass
class IncomingRequest:
    id: str
    message_type: str = ""
    group_id: str = ""
    arrival: Arrival | None = None  # None if the server wants the last reply again


class Ended(Exception):
    """The stream is over, with the server's goodbye or else with gRPC's account of why."""

    def __init__(self, goodbye: pb.Goodbye | None, details: str = "") -> None:
        super().__init__(details)
        self.goodbye = goodbye


def ending(error: grpc.RpcError) -> Ended:
    details = details_of(error)
    if error.code() in (REFUSED, WRONG_VERSION):
        return Ended(pb.Goodbye(cause=pb.Goodbye.REFUSED, reason=details))
    return Ended(None, details)


class Stream:
    """Every method that waits raises Ended once the stream is over, and lets signal handlers run.

    Closing it closes the channel too, unless that is `shared`.
    """

    def __init__(self, channel: grpc.Channel, hello: pb.Hello, *, shared: bool = False) -> None:
        self._changed = threading.Event()
        self._outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self._queued = self._sent = 0
        self._welcome: pb.Welcome | None = None
        self._requests: deque[IncomingRequest] = deque(maxlen=1)  # a new request cancels the one before
        self._incoming: IncomingRequest | None = None
        self._ended: Ended | None = None
        join: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{SERVICE}/Join")
        self._call = join(self._outgoing(hello))
        self._hang_up: Callable[[], object] = self._call.cancel if shared else channel.close
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def welcome(self) -> pb.Welcome:
        self._until(lambda: self._welcome is not None)
        assert self._welcome is not None
        return self._welcome

    def stays_idle(self, seconds: float) -> bool:
        """Whether no request starts to arrive for this long."""
        end = time.monotonic() + seconds
        self._until(lambda: self.moved_on or time.monotonic() >= end)
        return not self.moved_on

    def next_request(self) -> IncomingRequest:
        self._until(lambda: bool(self._requests) and self._ended is None)
        return self._requests.pop()

    @property
    def moved_on(self) -> bool:
        """Whether a reply to the request in hand would go to waste."""
        return bool(self._requests) or self._incoming is not None or self._ended is not None

    def send(self, frames: Iterable[bytes]) -> None:
        """Returns once gRPC has taken the last frame, so that the memory behind them may change."""
        self._queued += 1
        self._outbox.put(frames)
        self._until(lambda: self._sent == self._queued)

    def close(self, *, linger: bool) -> None:
        """With `linger`, first give what was sent the time to arrive."""
        self._outbox.put(None)
        try:
            if linger:
                self._reader.join(PARTING_SECONDS)  # the server ends the stream when it has read it all
        finally:
            self._hang_up()
            self._reader.join()

    def _until(self, condition: Callable[[], bool]) -> None:
        while True:
            ended = self._ended
            if condition():
                return
            if ended is not None:
                raise Ended(ended.goodbye, str(ended))
            self._changed.wait(0.2)  # a signal that lands on one of gRPC's threads does not wake this one
            self._changed.clear()

    def _outgoing(self, hello: pb.Hello) -> Iterator[bytes]:
        yield pb.Frame(hello=hello).SerializeToString()
        while (frames := self._outbox.get()) is not None:
            yield from frames
            self._sent += 1
            self._changed.set()

    def _read(self) -> None:
        ended = Ended(None, "the server closed the stream")
        try:
            for raw in self._call:
                if (frame := parse_frame(raw)).HasField("goodbye"):
                    ended = Ended(frame.goodbye)
                    break
                self._take(frame)
        except grpc.RpcError as error:
            ended = ending(error)
        except BadMessage as error:
            ended = _fatal(f"the server sent something that this site cannot read ({error})")
        except (MemoryError, RuntimeError):  # torch raises the second when it cannot allocate
            ended = _fatal("a request does not fit in this site's memory")
        finally:
            self._ended, self._incoming = ended, None
            self._changed.set()
            self._call.cancel()

    def _take(self, frame: pb.Frame) -> None:
        kind = frame.WhichOneof("control")
        if kind == "welcome":
            self._welcome = frame.welcome
            self._changed.set()
        elif kind == "repeat":
            self._deliver(IncomingRequest(frame.repeat))
        elif kind == "header":
            header = frame.header
            if header.size > LARGEST_REQUEST:
                raise BadMessage(f"a request of {header.size:,} bytes")
            self._incoming = IncomingRequest(header.id, header.message_type, header.group_id, Arrival(header))
        elif kind is not None or self._incoming is None:
            raise BadMessage("a frame came out of turn")
        if self._incoming is not None and (arrival := self._incoming.arrival) is not None:
            arrival.add(frame.data)
            if arrival.complete:
                self._deliver(self._incoming)

    def _deliver(self, request: IncomingRequest) -> None:
        self._incoming = None
        self._requests.append(request)
        self._changed.set()


def _fatal(reason: str) -> Ended:
    return Ended(pb.Goodbye(cause=pb.Goodbye.FAILED, reason=reason))
