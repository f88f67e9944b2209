"""A standing site's connection. It outlives runs: a thread keeps it up, and follows the server's offers."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections.abc import Sequence

import grpc
from google.protobuf.message import DecodeError

from unskew.client.guards.audit import Audit, Unrecorded
from unskew.client.transport.connection import Waiting, is_done, obstacle
from unskew.client.transport.route import Route
from unskew.client.transport.stream import Ended, ending
from unskew.errors import InputError, UnskewError
from unskew.kits.kit import Kit
from unskew.protos import standing_pb2 as pb
from unskew.protos.channel import SITES, hello
from unskew.protos.parcels import is_key
from unskew.protos.transport_pb2 import Goodbye

log = logging.getLogger(__name__)

MOST_OFFERS = 256
SAY_SECONDS = 30.0


class Standby:
    """`offers` is None until the server has been heard, and keeps its last value while the link is down."""

    def __init__(self, route: Route, kit: Kit, audit: Audit, news: threading.Event) -> None:
        self.channel = route.channel(kit)
        self.offers: Sequence[pb.Offer] | None = None
        self.fatal: UnskewError | None = None  # why the site cannot stay
        self._route, self._kit, self._audit, self._news = route, kit, audit, news
        self._hello = hello(secrets.token_bytes(16))
        self._calls, self.is_up, self._closed = 0, False, False
        self._said: tuple[int, bytes] | None = None
        threading.Thread(target=self._keep_up, daemon=True).start()

    def say(self, stances: Sequence[pb.Stance]) -> None:
        """Unless the server has heard just this already. If it does not get through, the next call tries."""
        raw = pb.Stances(instance=self._hello.instance, each=stances).SerializeToString()
        if not self.is_up or (saying := (self._calls, raw)) == self._said:
            return
        self._audit.record("stances", [raw])
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self.channel.unary_unary(f"/{SITES}/Say")
        try:
            call(raw, timeout=SAY_SECONDS)
        except grpc.RpcError:
            return
        self._said = saying

    def close(self) -> None:
        self._closed = True
        self.channel.close()

    def _keep_up(self) -> None:
        waiting = Waiting()
        try:
            while not self._closed:
                started, calls = time.monotonic(), self._calls
                ended = self._listen()
                self.is_up = False
                if self._closed:
                    return
                if ended.goodbye and ended.goodbye.cause in (Goodbye.REFUSED, Goodbye.REPLACED):
                    is_done(ended.goodbye, self._route)
                if self._calls == calls:
                    waiting.say(obstacle(self._route, self._kit, ended, met_before=calls > 0))
                else:
                    waiting.restart(hurry=time.monotonic() - started > 1.0)
                    waiting.say(
                        "The server has stopped." if ended.goodbye else f"Lost the link to {self._route}."
                    )
                waiting.pause()
        except UnskewError as error:
            self.fatal = error
            self._news.set()

    def _listen(self) -> Ended:
        known: dict[str, pb.Offer] = {}
        stand: grpc.UnaryStreamMultiCallable[bytes, bytes] = self.channel.unary_stream(f"/{SITES}/Stand")
        call = stand(greeting := self._hello.SerializeToString())
        try:
            for notice in map(pb.Notice.FromString, call):
                if notice.HasField("goodbye"):
                    return Ended(notice.goodbye)
                if not self.is_up:
                    self._audit.record("hello", [greeting])
                    log.info("Standing by at %s as %s.", self._route, self._kit.name)
                    self._calls, self.is_up = self._calls + 1, True
                if notice.HasField("agenda"):
                    known = {key: known[key] for key in notice.agenda.keys if key in known}
                    self.offers = list(known.values())
                    self._news.set()
                elif is_key(key := notice.offer.key) and (key in known or len(known) < MOST_OFFERS):
                    known[key] = notice.offer  # the key will name files, so no other kind is taken
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise InputError(
                    f"The server at {self._route} runs an older unskew. Its operator must upgrade it."
                ) from None
            return ending(error)
        except Unrecorded as error:
            return Ended(None, str(error))
        except DecodeError:
            return Ended(None, "the server sent something that this site cannot read")
        finally:
            call.cancel()
        return Ended(None, "the server closed the stream")
