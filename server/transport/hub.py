"""The server's port: who may connect, who is there, and which run they can join. It outlives any run."""

from __future__ import annotations

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, Protocol, cast
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2_grpc

from unskew import __version__
from unskew.errors import BadMessage
from unskew.kits.kit import Kit
from unskew.protos import standing_pb2
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import (
    REFUSED,
    SERVICE,
    SITES,
    UNACKNOWLEDGED_SECONDS,
    WRONG_VERSION,
    Address,
    version_mismatch,
)
from unskew.server.transport.board import Board
from unskew.server.transport.link import PARTING_SECONDS, Call
from unskew.server.transport.listener import bind
from unskew.server.transport.spool import Spool

log = logging.getLogger(__name__)

MOST_STREAMS = 4  # for one site at once, so that none can use up the server's threads
FROZEN_SECONDS = 2.0  # between two ticks that should be one apart


class OpenRun(Protocol):
    key: str  # of its offer
    trains: bool  # if not, it is for standing sites only

    def welcome(self) -> pb.Welcome: ...

    def serve(self, call: Call, stream: Iterator[bytes]) -> Iterator[bytes]: ...


class Hub:
    """Holds the port from construction, and answers from `start` until `stop`. One run is open at a time."""

    def __init__(self, kit: Kit, listen: str, spool: Path) -> None:
        self.kit, self.board = kit, Board()
        self._lock = threading.Lock()
        self._calls: list[Call] = []  # oldest first
        self._run: OpenRun | None = None
        self._goodbye: pb.Goodbye | None = None
        self._stopped = threading.Event()
        self._tick, self._awake_from = math.inf, 0.0
        address = Address.parse(listen, "--listen", listening=True)
        self._server, self.port = bind(kit, address)
        self.address = Address(address.host, self.port)
        self.spool = Spool(spool)  # only now: a server that holds the port may be using it
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        join, check = grpc.stream_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
        self.add_service(SERVICE, {"Join": join(self._join), "Check": check(self._check)})
        stand, say = grpc.unary_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
        self.add_service(SITES, {"Stand": stand(self._stand), "Say": say(self._say)})

    def add_service(self, name: str, methods: Mapping[str, grpc.RpcMethodHandler[Any, Any]]) -> None:
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, dict(methods))])

    def start(self) -> None:
        self._server.start()
        self._note_tick()
        threading.Thread(target=self._watch_certificates, daemon=True).start()

    def stop(self, goodbye: pb.Goodbye) -> None:
        with self._lock:
            self._goodbye = goodbye = self._goodbye or goodbye
            for call in self._calls:
                call.end(goodbye.cause, goodbye.reason)
        self._stopped.set()
        self._health.enter_graceful_shutdown()
        self._server.stop(PARTING_SECONDS).wait()

    @property
    def is_waking(self) -> bool:
        """Whether this process has just stood still, so that a site's silence may not be its own doing."""
        return (now := time.monotonic()) > self._tick + FROZEN_SECONDS or now < self._awake_from

    def open(self, run: OpenRun | None) -> None:
        with self._lock:
            self._run = run
            for call in self._calls:
                call.wake.set()
        self.board.mark_open(run.key if run else None)

    def _check(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        name, _ = self._admit(context)
        _read_hello(name, lambda: pb.Hello.FromString(raw), context)
        log.info("%s checked its connection", name)
        if (run := self._run) is None or not run.trains:
            return pb.Welcome(version=__version__, unix_time=time.time()).SerializeToString()
        return run.welcome().SerializeToString()

    def _join(self, stream: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        call = self._opened(context)
        hello = _read_hello(call.name, lambda: pb.Frame.FromString(next(stream, b"")).hello, context)
        call.instance = hello.instance
        if (run := self._run_for(call, hello.run)) is None:
            yield pb.Frame(goodbye=call.goodbye or pb.Goodbye(cause=pb.Goodbye.DONE)).SerializeToString()
        else:
            yield from run.serve(call, stream)

    def _run_for(self, call: Call, key: str) -> OpenRun | None:
        """A standing site names its run. Any other waits for the next that trains."""
        while not call.over:
            if (run := self._run) is not None and (run.key == key if key else run.trains):
                return run
            if key:
                break
            call.wake.wait()
            call.wake.clear()
        return None

    def _stand(self, raw: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        call = self._opened(context)
        call.instance = _read_hello(call.name, lambda: pb.Hello.FromString(raw), context).instance
        try:
            for notice in self.board.notices(call):
                yield notice.SerializeToString()
        finally:
            self.board.leave(call)

    def _say(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        name, _ = self._admit(context)
        try:
            self.board.hear(name, standing_pb2.Stances.FromString(raw))
        except DecodeError:
            refuse(context, name, "what it said cannot be read")
        return b""

    def _admit(self, context: grpc.ServicerContext) -> tuple[str, bytes]:
        certificate = certificate_of(context)
        try:
            return self.kit.admit(certificate), certificate
        except BadMessage as error:
            refuse(context, f"a connection from {peer_of(context)}", str(error))

    def _opened(self, context: grpc.ServicerContext) -> Call:
        call = Call(*self._admit(context), context)
        with self._lock:
            self._calls.append(call)
            if self._goodbye is not None:
                call.end(self._goodbye.cause, self._goodbye.reason)
            others = [c for c in self._calls if c.node == call.node and (c.over or not c.seated)]
        for stale in others[: 1 - MOST_STREAMS]:
            stale.cancel()
        if not context.add_callback(lambda: self._closed(call)):
            self._closed(call)
        return call

    def _closed(self, call: Call) -> None:
        call.hang_up()
        with self._lock:
            self._calls.remove(call)

    def _note_tick(self) -> None:
        now = time.monotonic()
        if (gap := now - self._tick) > FROZEN_SECONDS:  # after a long one, the sites have to dial again
            self._awake_from = max(self._awake_from, now + min(gap, UNACKNOWLEDGED_SECONDS))
        self._tick = now

    def _watch_certificates(self) -> None:
        """Drop a connected site within a second of its revocation, and a minute of its expiry."""
        for second in itertools.count(1):
            if self._stopped.wait(1.0):
                return
            self._note_tick()
            trusted = set(self.kit.sites() if second % 60 else ())
            with self._lock:
                doubtful = [call for call in self._calls if call.name not in trusted and not call.over]
            for call in doubtful:
                try:
                    self.kit.admit(call.certificate)
                except BadMessage as error:
                    log.warning("Dropped %s: %s", call.name, error)
                    call.end(pb.Goodbye.REFUSED, str(error))


def _read_hello(name: str, read: Callable[[], pb.Hello], context: grpc.ServicerContext) -> pb.Hello:
    try:
        hello = read()
    except DecodeError:
        refuse(context, name, "its greeting cannot be read")
    if mismatch := version_mismatch(hello):
        refuse(context, name, mismatch, WRONG_VERSION)
    return hello


def certificate_of(context: grpc.ServicerContext) -> bytes:
    return cast("bytes", next(iter(context.auth_context().get("x509_pem_cert", ())), b""))


def peer_of(context: grpc.ServicerContext) -> str:
    return unquote(context.peer().partition(":")[2])


def refuse(context: grpc.ServicerContext, who: str, reason: str, code: grpc.StatusCode = REFUSED) -> NoReturn:
    log.warning("Refused %s: %s", who, reason)
    context.abort(code, reason)
