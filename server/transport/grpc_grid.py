"""The Grid of one run, whose sites dial in to a Hub and keep one stream open each."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from flwr.app import Message

from unskew import __version__
from unskew.base.text import printable
from unskew.errors import InputError
from unskew.kits.kit import Kit
from unskew.protos import transport_pb2 as pb
from unskew.protos.channel import WHOLE
from unskew.protos.standing_pb2 import Offer
from unskew.server.transport.grid import Content, Outcome, SiteGrid
from unskew.server.transport.hub import Hub
from unskew.server.transport.link import Call, Link
from unskew.server.transport.mailbox import Mailbox

log = logging.getLogger(__name__)

_CAUSES = {"done": pb.Goodbye.DONE, "failed": pb.Goodbye.FAILED, "paused": pb.Goodbye.PAUSED}

OnReject = Callable[[str, str], None]


class HubGrid(SiteGrid):
    """The hub's open run, from construction until `close`.

    A request for an absent site waits, and is sent whenever the site connects, until it is answered
    or withdrawn. Its tensors are read then, not copied at `push_messages`: leave them alone meanwhile.

    `on_reject(site, reason)` is called, on another thread, for a breach of the protocol that cannot
    be returned as a MALFORMED reply because no reply was due.
    """

    def __init__(self, hub: Hub, offer: Offer, *, on_reject: OnReject | None = None) -> None:
        super().__init__()
        self.hub, self.port, self.key, self.trains = hub, hub.port, offer.key, not offer.model
        self.only: Collection[str] | None = None  # if given, no other site counts as connected
        self._job_text = offer.job
        self._on_reject = on_reject or (lambda site, reason: None)
        self._lock = threading.Lock()
        self._links: list[Link] = []  # with those that have not joined yet or are leaving
        self._joined: dict[int, Link] = {}
        self._goodbye: pb.Goodbye | None = None
        self._mailbox = Mailbox(hub.spool)
        hub.open(self)

    @property
    def is_closed(self) -> bool:
        return self._goodbye is not None

    @property
    def is_waking(self) -> bool:
        return self.hub.is_waking

    def limit_replies(self, n_bytes: int) -> None:
        """Refuse, from its header alone, a reply of more than this much content plus room for framing."""
        self._mailbox.reply_limit = n_bytes + WHOLE

    def names(self) -> dict[int, str]:
        with self._lock:
            here = {node: link.name for node, link in self._joined.items() if not link.call.over}
        return here if self.only is None else {node: name for node, name in here.items() if name in self.only}

    def pace_of(self, site: str) -> tuple[float, float]:
        """The seconds that the site has taken for all its replies so far, and for the one that it owes."""
        owed = self._mailbox.next_for(node := self.node(site))
        return self._mailbox.seconds.get(node, 0.0), time.monotonic() - owed.posted if owed else 0.0

    def _enqueue(self, envelope: Message, content: Content) -> None:
        self._wake(self._mailbox.post(envelope, content).node)

    def _dequeue(self, message_id: str) -> Message | None:
        return self._mailbox.take(message_id)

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
            if self._goodbye is not None:
                return
            self._goodbye = goodbye = pb.Goodbye(cause=_CAUSES[outcome], reason=printable(reason, 2000))
            for link in self._links:
                link.call.end(goodbye.cause, goodbye.reason)
        self._leave_hub(goodbye)
        self._mailbox.withdraw()

    def _leave_hub(self, goodbye: pb.Goodbye) -> None:
        self.hub.open(None)

    def welcome(self) -> pb.Welcome:
        return pb.Welcome(version=__version__, job=self._job_text, unix_time=time.time())

    def serve(self, call: Call, stream: Iterator[bytes]) -> Iterator[bytes]:
        link = Link(call, self._mailbox)
        with self._lock:
            self._links.append(link)
            if self._goodbye is not None:
                call.end(self._goodbye.cause, self._goodbye.reason)
        threading.Thread(target=self._read, args=(link, stream), daemon=True).start()
        yield pb.Frame(welcome=self.welcome()).SerializeToString()
        yield from link.outgoing()

    def _wake(self, node: int) -> None:
        if (link := self._joined.get(node)) is not None and self._mailbox.next_for(node):
            link.wake.set()

    def _read(self, link: Link, stream: Iterator[bytes]) -> None:
        try:
            link.read(stream, self._ready, self._on_reject)
        finally:
            self._closed(link)

    def _ready(self, link: Link) -> None:
        with self._lock:
            earlier, self._joined[link.node] = self._joined.get(link.node), link
        link.call.succeed(earlier.call if earlier else None, "joined")
        self._mailbox.changed.set()

    def _closed(self, link: Link) -> None:
        with self._lock:
            self._links.remove(link)
            if self._joined.get(link.node) is not link:
                return
            del self._joined[link.node]
        if self._goodbye is None:
            log.info("%s left", link.name)
        self._mailbox.changed.set()


class GrpcGrid(HubGrid):
    """A run with a hub of its own, which listens from construction until `close`.

    With a `key`, the run is offered to standing sites too.
    """

    def __init__(
        self,
        kit: Kit,
        listen: str,
        *,
        job_text: str,
        spool: Path,
        on_reject: OnReject | None = None,
        key: str = "",
    ) -> None:
        check_size(job_text)
        offer = Offer(key=key, job=job_text)
        super().__init__(Hub(kit, listen, spool), offer, on_reject=on_reject)
        self.hub.board.post([offer] if key else [])
        self.hub.start()

    def _leave_hub(self, goodbye: pb.Goodbye) -> None:
        self.hub.stop(goodbye)


def check_size(job_text: str) -> None:
    if len(job_text.encode()) > 3 * WHOLE:
        raise InputError("The job is too large to send to the sites; keep its settings under 3 MB.")
