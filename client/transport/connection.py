"""Running a ClientApp as a site: dial the server, answer its requests, and dial again when the link drops."""

from __future__ import annotations

import logging
import math
import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import grpc
from flwr.app import Error, Message, Metadata, RecordDict
from flwr.app.constants import DEFAULT_TTL
from flwr.clientapp import ClientApp

from unskew.base.text import printable
from unskew.client.guards.audit import Audit
from unskew.client.policy import Refusal
from unskew.client.transport.diagnosis import Unreachable, examine
from unskew.client.transport.route import Route
from unskew.client.transport.stream import Ended, IncomingRequest, Stream
from unskew.errors import BadMessage, InputError, RunError, Stopped
from unskew.kits.kit import Kit
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import hello
from unskew.protos.codec import Encoded, decode, encode
from unskew.protos.frames import frames
from unskew.protos.messages import APP_RAISED, RUN_ID, SERVER_NODE, answer, claim_identity, new_context

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
REMINDER_SECONDS = 60.0
IDLE_SECONDS = 10.0  # sites that are started together all have their first request by then

OnIdle = Callable[[pb.Welcome | None], None]


class Via(NamedTuple):
    """How a standing site joins a run: over the connection that it has, and by the offer's key."""

    channel: grpc.Channel
    key: str


def run_site(
    app: ClientApp,
    kit: Kit,
    server: str,
    *,
    proxy: str | None = None,
    audit: Audit | None = None,
    on_job: Callable[[str], str],
    after_reply: Callable[[], None] = lambda: None,
    on_idle: OnIdle = lambda welcome: None,
    via: Via | None = None,
) -> None:
    """Serve until the job is done. The app and the callbacks run on this thread.

    `on_job(job_text)` is called on each connection, before the site counts as joined, and returns
    the job's hash. `after_reply()` is called once a reply has left. `on_idle(welcome)` is called when
    the site has been kept waiting: for its first request, or with None for the server. Each may raise to end
    the site.

    RunError if the run failed or another process took this site's place. InputError if the server
    refuses the site or, before a first connection, is not the one that the kit expects.
    """
    claim_identity()
    route = Route.choose(server, proxy)
    site, waiting = _Site(app, kit, audit or Audit(None), on_job, after_reply, on_idle, via), Waiting()
    lonely = time.monotonic() + IDLE_SECONDS
    while True:
        started, connections = time.monotonic(), site.connections
        ended = site.serve(route)
        if ended.goodbye is not None and is_done(ended.goodbye, route):
            return
        if site.connections == connections:
            waiting.say(obstacle(route, kit, ended, met_before=bool(connections or via)))
            if not connections and time.monotonic() > lonely:
                lonely = math.inf
                on_idle(None)
        else:
            waiting.restart(hurry=time.monotonic() - started > 1.0)
            waiting.say("The server has paused the run." if ended.goodbye else f"Lost the link to {route}.")
        waiting.pause()


def is_done(goodbye: pb.Goodbye, route: Route) -> bool:
    reason = printable(goodbye.reason, 2000).rstrip(".")
    if goodbye.cause == pb.Goodbye.FAILED:
        raise RunError(f"The run failed: {reason or 'the server gave no reason'}.")
    if goodbye.cause == pb.Goodbye.REFUSED:
        raise InputError(f"The server at {route} refused this site: {reason}.")
    if goodbye.cause == pb.Goodbye.REPLACED:
        raise RunError(
            "Another process joined with this site's kit and took its place. Run one `unskew join` "
            "for each kit; if you did not start the other, have the kit revoked."
        )
    return goodbye.cause == pb.Goodbye.DONE


def obstacle(route: Route, kit: Kit, ended: Ended, *, met_before: bool) -> str:
    try:
        examine(route, kit)
    except Unreachable as error:
        return str(error)
    except InputError as error:
        if not met_before:
            raise
        return str(error)  # these settings have worked, so the network has changed and may change back
    return f"Cannot open a stream to {route} ({ended})."


class Waiting:
    """Back-off that says what it waits for: once, again when that changes, and then each minute."""

    def __init__(self) -> None:
        self._pause = FIRST_PAUSE
        self._said, self._said_at = "", 0.0

    def restart(self, *, hurry: bool) -> None:
        self._said = ""
        if hurry:  # a link that fails as soon as it opens keeps backing off
            self._pause = FIRST_PAUSE

    def say(self, cause: str) -> None:
        if cause != self._said or time.monotonic() - self._said_at > REMINDER_SECONDS:
            log.warning("%s Trying again until it answers.", cause)
            self._said, self._said_at = cause, time.monotonic()

    def pause(self) -> None:
        # Jitter keeps the sites from all dialling a restarted server at once.
        end = time.monotonic() + self._pause * random.SystemRandom().uniform(0.5, 1.0)
        self._pause = min(1.5 * self._pause, LONGEST_PAUSE)
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.2))


@dataclass
class _Reply:
    id: str
    kind: str
    body: Encoded


class _Site:
    def __init__(
        self,
        app: ClientApp,
        kit: Kit,
        audit: Audit,
        on_job: Callable[[str], str],
        after_reply: Callable[[], None],
        on_idle: OnIdle,
        via: Via | None,
    ) -> None:
        self._app, self._kit, self._audit, self._via = app, kit, audit, via
        self._on_job, self._after_reply, self._on_idle = on_job, after_reply, on_idle
        self._context = new_context(kit.name)
        self._hello = hello(secrets.token_bytes(16), via.key if via else "")
        self._last: _Reply | None = None  # kept so that a lost link costs no training
        self.connections = 0

    def serve(self, route: Route) -> Ended:
        """One connection, from dialling to its end."""
        channel = self._via.channel if self._via else route.channel(self._kit)
        stream = Stream(channel, self._hello, shared=self._via is not None)
        interrupted = False
        try:
            self._join(stream)
            log.info("Connected to %s as %s", route, self._kit.name)
            if self._last is None and stream.stays_idle(IDLE_SECONDS):
                self._on_idle(stream.welcome())
            while True:
                self._handle(stream.next_request(), stream)
        except Ended as ended:
            return ended.with_traceback(None)
        except (KeyboardInterrupt, Stopped):
            interrupted = True
            raise
        finally:
            stream.close(linger=not interrupted)

    def _join(self, stream: Stream) -> None:
        welcome = stream.welcome()
        self.connections += 1
        self._audit.record("hello", [self._hello.SerializeToString()])
        try:
            self._audit.job = self._on_job(welcome.job)
        except Refusal as refusal:
            goodbye = pb.Frame(goodbye=pb.Goodbye(cause=pb.Goodbye.REFUSED, reason=refusal.public or ""))
            self._audit.record("refusal", [frame := goodbye.SerializeToString()])
            with suppress(Ended):
                stream.send([frame])
            raise
        ready = pb.Frame(ready=pb.Ready(answered=self._last.id if self._last else "")).SerializeToString()
        self._audit.record("ready", [ready])
        stream.send([ready])

    def _handle(self, request: IncomingRequest, stream: Stream) -> None:
        recorded = self._audit.lines
        if self._last is None or self._last.id != request.id:
            self._last = None  # its memory is free while the next is made
            self._last = self._reply(request)
        if not stream.moved_on:
            if self._audit.lines == recorded or self._last.kind == "error":  # or the door has
                self._audit.record(self._last.kind, self._last.body.pieces())
            try:
                stream.send(frames(self._last.body, request.id))
            except Ended as ended:
                if ended.goodbye and ended.goodbye.cause == pb.Goodbye.FAILED:
                    self._after_reply()  # a refusal can end the run before gRPC reports it sent
                raise
            self._after_reply()

    def _reply(self, request: IncomingRequest) -> _Reply:
        reply = answer(self._app, self._message(request), self._context)
        content = reply.error if reply.has_error() else reply.content
        try:
            body = encode(content)
        except ValueError as error:
            log.error("The reply to %s cannot be sent: %s", request.message_type, error)
            body = encode(content := Error(APP_RAISED, "the site's reply could not be encoded"))
        return _Reply(request.id, "error" if isinstance(content, Error) else request.message_type, body)

    def _message(self, request: IncomingRequest) -> Message:
        try:
            arrival = request.arrival
            content = arrival and decode(arrival.view(), arrival.manifest_size)
            if not isinstance(content, RecordDict):
                raise BadMessage("a request has no content")
            metadata = Metadata(
                run_id=RUN_ID,
                message_id=request.id,
                src_node_id=SERVER_NODE,
                dst_node_id=self._context.node_id,
                reply_to_message_id="",
                group_id=request.group_id,
                created_at=time.time(),
                ttl=DEFAULT_TTL,
                message_type=request.message_type,
            )
        except ValueError as error:
            raise RunError(
                f"The server sent a request that cannot be read: {printable(str(error))}"
            ) from None
        return Message(content=content, metadata=metadata)  # type: ignore[call-overload,no-any-return]
