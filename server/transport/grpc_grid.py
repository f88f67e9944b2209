"""A Grid whose sites dial in over gRPC with mutual TLS, and keep one stream open each."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, cast
from urllib.parse import unquote

import grpc
from flwr.app import Message
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2_grpc

from unskew import __version__
from unskew.base.text import printable
from unskew.errors import BadMessage, InputError
from unskew.kits.kit import Kit
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import (
    REFUSED,
    WHOLE,
    WRONG_VERSION,
    Address,
    is_outdated,
    must_upgrade,
    version_mismatch,
)
from unskew.server.transport.grid import Outcome, SiteGrid
from unskew.server.transport.link import PARTING_SECONDS, Link
from unskew.server.transport.listener import bind
from unskew.server.transport.mailbox import Mailbox
from unskew.server.transport.spool import Spool

log = logging.getLogger(__name__)

MOST_STREAMS = 4  # for one site at once, so that none can use up the server's threads
_CAUSES = {"done": pb.Goodbye.DONE, "failed": pb.Goodbye.FAILED, "paused": pb.Goodbye.PAUSED}


class GrpcGrid(SiteGrid):
    """Listens from construction until `close`.

    A request for an absent site waits, and is sent whenever the site connects, until it is answered
    or withdrawn. Its tensors are read then, not copied at `push_messages`: leave them alone meanwhile.

    `on_reject(site, reason)` is called, on another thread, for a breach of the protocol that cannot
    be returned as a MALFORMED reply because no reply was due.
    """

    def __init__(
        self,
        kit: Kit,
        listen: str,
        *,
        job_text: str,
        spool: Path,
        on_reject: Callable[[str, str], None] | None = None,
        needs: str = "",
    ) -> None:
        super().__init__()
        self._needs = needs
        if len(job_text.encode()) > 3 * WHOLE:
            raise InputError("The job is too large to send to the sites; keep its settings under 3 MB.")
        self._kit, self._job_text = kit, job_text
        self._on_reject = on_reject or (lambda site, reason: None)
        self._lock = threading.Lock()
        self._streams: list[Link] = []  # oldest first, with those that have not joined yet or are leaving
        self._joined: dict[int, Link] = {}
        self._goodbye: pb.Goodbye | None = None
        self._stopped = threading.Event()
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Join": grpc.stream_stream_rpc_method_handler(self._join),
            "Check": grpc.unary_unary_rpc_method_handler(self._check),
        }
        self._server, self.port = bind(kit, Address.parse(listen, "--listen", listening=True), methods)
        self._mailbox = Mailbox(Spool(spool))  # only now: a server that holds the port may be using it
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self._server.start()
        threading.Thread(target=self._watch_certificates, daemon=True).start()

    def limit_replies(self, n_bytes: int) -> None:
        """Refuse, from its header alone, a reply of more than this much content plus room for framing."""
        self._mailbox.reply_limit = n_bytes + WHOLE

    def refuse_outdated(self, needs: str) -> None:
        with self._lock:
            self._needs = needs
            for link in (link for link in self._streams if needs and link.outdated and not link.over):
                log.warning("Refused %s: %s", link.name, must_upgrade(needs))
                link.end(pb.Goodbye.REFUSED, must_upgrade(needs))

    def names(self) -> dict[int, str]:
        with self._lock:
            return {node: link.name for node, link in self._joined.items() if not link.over}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            request = self._mailbox.post(self._posted(message))
            ids.append(request.id)
            self._wake(request.node)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [reply for id_ in list(message_ids) if (reply := self._mailbox.take(id_)) is not None]

    def seconds_taken(self, message_id: str) -> float | None:
        request = self._mailbox.find(message_id)
        return request.seconds if request else None

    def wait(self, timeout: float | None) -> None:
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        # In slices: a signal that lands on one of gRPC's threads does not wake this one.
        while not self._mailbox.changed.wait(min(0.2, end - time.monotonic())) and time.monotonic() < end:
            pass
        self._mailbox.changed.clear()

    def withdraw(self, message_ids: Iterable[str]) -> None:
        for node in self._mailbox.withdraw(list(message_ids)):
            self._wake(node)

    def close(self, outcome: Outcome, reason: str = "") -> None:
        with self._lock:
            if self._goodbye is None:
                self._goodbye = pb.Goodbye(cause=_CAUSES[outcome], reason=printable(reason, 2000))
            for link in self._streams:
                link.end(self._goodbye.cause, self._goodbye.reason)
        self._stopped.set()
        self._health.enter_graceful_shutdown()
        self._server.stop(PARTING_SECONDS).wait()
        self._mailbox.withdraw()

    def _wake(self, node: int) -> None:
        if (link := self._joined.get(node)) is not None and self._mailbox.next_for(node):
            link.wake.set()

    def _check(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        name, _ = self._admit(context)
        self._read_hello(name, lambda: pb.Hello.FromString(raw), context)
        log.info("%s checked its connection", name)
        return self._welcome().SerializeToString()

    def _join(self, stream: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        link = Link(*self._admit(context), context, self._mailbox)
        self._opened(link)
        try:
            hello = self._read_hello(link.name, lambda: pb.Frame.FromString(next(stream, b"")).hello, context)
            link.instance, link.outdated = hello.instance, is_outdated(hello)
            if link.outdated and self._needs:  # since a moment ago
                link.end(pb.Goodbye.REFUSED, must_upgrade(self._needs))
            threading.Thread(target=self._read, args=(link, stream), daemon=True).start()
        except BaseException:
            self._closed(link)
            raise
        yield pb.Frame(welcome=self._welcome()).SerializeToString()
        yield from link.outgoing()

    def _read(self, link: Link, stream: Iterator[bytes]) -> None:
        try:
            link.read(stream, self._ready, self._on_reject)
        finally:
            self._closed(link)

    def _admit(self, context: grpc.ServicerContext) -> tuple[str, bytes]:
        certificate = cast("bytes", next(iter(context.auth_context().get("x509_pem_cert", ())), b""))
        try:
            return self._kit.admit(certificate), certificate
        except BadMessage as error:
            _refuse(context, f"a connection from {_peer(context)}", str(error))

    def _read_hello(self, name: str, read: Callable[[], pb.Hello], context: grpc.ServicerContext) -> pb.Hello:
        try:
            hello = read()
        except DecodeError:
            _refuse(context, name, "its greeting cannot be read")
        if mismatch := version_mismatch(hello):
            _refuse(context, name, mismatch, WRONG_VERSION)
        if self._needs and is_outdated(hello):
            _refuse(context, name, must_upgrade(self._needs), WRONG_VERSION)
        return hello

    def _welcome(self) -> pb.Welcome:
        return pb.Welcome(
            version=__version__, job=self._job_text, unix_time=time.time(), reading=self.reading
        )

    def _opened(self, link: Link) -> None:
        with self._lock:
            self._streams.append(link)
            if self._goodbye is not None:
                link.end(self._goodbye.cause, self._goodbye.reason)
            joined = self._joined.get(link.node)
            others = [other for other in self._streams if other.node == link.node and other is not joined]
        for stale in others[: 1 - MOST_STREAMS]:
            stale.cancel()

    def _ready(self, link: Link) -> None:
        with self._lock:
            self.outdated[link.name] = link.outdated
            earlier, self._joined[link.node] = self._joined.get(link.node), link
        if earlier is None:
            log.info("%s joined", link.name)
        elif earlier.instance == link.instance:
            log.info("%s reconnected", link.name)
            earlier.cancel()
        else:
            # Told so, the earlier process exits; merely cut off, it would come back and replace this one.
            log.warning("%s joined from a new process, which replaces the earlier one", link.name)
            earlier.end(pb.Goodbye.REPLACED)
        self._mailbox.changed.set()

    def _closed(self, link: Link) -> None:
        with self._lock:
            self._streams.remove(link)
            if self._joined.get(link.node) is not link:
                return
            del self._joined[link.node]
        if self._goodbye is None:
            log.info("%s left", link.name)
        self._mailbox.changed.set()

    def _watch_certificates(self) -> None:
        """Drop a connected site within a second of its revocation, and a minute of its expiry."""
        for second in itertools.count(1):
            if self._stopped.wait(1.0):
                return
            trusted = set(self._kit.sites() if second % 60 else ())
            with self._lock:
                doubtful = [link for link in self._streams if link.name not in trusted and not link.over]
            for link in doubtful:
                try:
                    self._kit.admit(link.certificate)
                except BadMessage as error:
                    log.warning("Dropped %s: %s", link.name, error)
                    link.end(pb.Goodbye.REFUSED, str(error))
                    self._mailbox.changed.set()


def _peer(context: grpc.ServicerContext) -> str:
    return unquote(context.peer().partition(":")[2])


def _refuse(
    context: grpc.ServicerContext, who: str, reason: str, code: grpc.StatusCode = REFUSED
) -> NoReturn:
    log.warning("Refused %s: %s", who, reason)
    context.abort(code, reason)
