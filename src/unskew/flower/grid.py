"""The server's way to the nodes of an app: finding them, and carrying a run's messages to their mod."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from unskew.base.text import listed, printable
from unskew.errors import BadMessage, InputError, RunError
from unskew.flower.envelope import CONFIG, COVER, LAYOUT, METRICS, PARTITION, CoverSheet, packed_kit
from unskew.flower.layout import ArrayLayout
from unskew.kits import proof
from unskew.kits.kit import Kit
from unskew.protos.messages import APP_RAISED, node_id, request
from unskew.protos.payload import Payload
from unskew.protos.requests import Kind
from unskew.server.transport.runtime_grid import Delivery, RuntimeGrid

log = logging.getLogger(__name__)

LINES = """
    from unskew.flower import prepare, unskew_mod
    app = ClientApp(mods=[unskew_mod])

and in its training function, before the loop:

    trainloader, criterion, optimizer = prepare(net, trainloader, criterion, optimizer)"""


@dataclass
class Wrapping:
    """What goes with every request."""

    cover: CoverSheet  # of no kind yet
    config: ConfigRecord
    arrays: bytes
    lent: dict[int, tuple[Kit, bytes]] = field(default_factory=dict)  # by node: a kit, and a secret

    def __call__(self, content: RecordDict, node: int, kind: str) -> Message:
        more: dict[str, object] = {"arrays": self.arrays} if kind in (LAYOUT, Kind.HELLO) else {}
        if kind == proof.WHO and node in self.lent:
            more = {"kit": packed_kit(self.lent[node][0]), "secret": self.lent[node][1]}
        cover = self.cover.model_copy(update={"kind": str(kind), **more})
        return request(
            RecordDict({**content, COVER: cover.record(), CONFIG: self.config}), node, MessageType.TRAIN
        )


def _lacks_mod(reply: Message | Error) -> bool:
    return reply.code == APP_RAISED if isinstance(reply, Error) else COVER not in reply.content


def _no_mod(nodes: list[str]) -> InputError:
    return InputError(f"The ClientApp of {listed(sorted(nodes))} lacks unskew's mod. Add:\n{LINES}")


def simulated_names(grid: Grid, wrapping: Wrapping, least: int, timeout: float) -> dict[int, str]:
    """Wait for all nodes, and name each by its partition, as `unskew simulate` names its sites."""
    told: dict[int, dict[str, object]] = {}
    while len(told) < (wanted := max([least, *(_count(own["num-partitions"]) for own in told.values())])):
        if new := sorted(set(grid.get_node_ids()) - told.keys()):
            told |= _partitions(grid, wrapping, new, timeout)
        else:
            log.info("Waiting: %d of the %d nodes needed are here.", len(told), wanted)
            time.sleep(1)
    ids = {node: own["partition-id"] for node, own in told.items()}
    if not all(type(id_) is int and id_ >= 0 for id_ in ids.values()) or len(set(ids.values())) < len(ids):
        ids = {node: index for index, node in enumerate(sorted(ids))}
    return {node: f"site-{id_}" for node, id_ in ids.items()}


def _count(value: object) -> int:
    return value if isinstance(value, int) else 0


def _partitions(
    grid: Grid, wrapping: Wrapping, nodes: list[int], timeout: float
) -> dict[int, dict[str, object]]:
    asked = [wrapping(RecordDict(), node, PARTITION) for node in nodes]
    replies = {
        r.metadata.src_node_id: r.error if r.has_error() else r
        for r in grid.send_and_receive(asked, timeout=timeout)
    }
    known: Mapping[int, str] = getattr(grid, "names", dict)()  # our own Grids know their nodes by name
    names, told = {node: known.get(node, f"node {node}") for node in nodes}, {}
    if lacking := [names[node] for node in nodes if node in replies and _lacks_mod(replies[node])]:
        raise _no_mod(lacking)
    for node in nodes:
        if isinstance(reply := replies.get(node, Error(0, "it did not answer in time")), Error):
            raise RunError(f"{names[node]} cannot take part: {printable(reply.reason or 'it failed', 400)}.")
        del reply.content[COVER]
        told[node] = (
            dict.fromkeys(("partition-id", "num-partitions")) | Payload.from_records(reply.content).values
        )
    return told


class AppGrid(RuntimeGrid):
    def __init__(self, grid: Grid, kit: Kit, run_id: str, wrapping: Wrapping) -> None:
        super().__init__(grid, kit, run_id, self._refuse)
        self._wrapping = wrapping
        self.metrics: dict[int, Message] = {}  # by node, a reply with its app's own, where those may leave

    def _refuse(self, node: int, reason: str) -> None:
        """Nobody mends a simulated node, so waiting for it would never end."""
        if node in self._wrapping.lent:
            raise RunError(f"{self._wrapping.lent[node][0].name} cannot take part: {reason.rstrip('.')}.")
        log.warning("Refused node %d: %s.", node, reason.rstrip("."))

    def _send(self, message: Message, node: int, count: int = 1) -> Delivery:
        return super()._send(
            self._wrapping(message.content, node, message.metadata.message_type), node, count
        )

    def _poll(self, sent: Delivery) -> Message | Error | None:
        if (reply := super()._poll(sent)) is None:
            return None
        if sent.node not in self._proven and _lacks_mod(reply):
            raise _no_mod([f"node {sent.node}"])
        if isinstance(reply, Message):
            reply.content.pop(COVER, None)
            if (own := reply.content.pop(METRICS, None)) is not None:
                self.metrics[sent.node] = Message(content=RecordDict({METRICS: own}), metadata=reply.metadata)  # type: ignore[call-overload]
        return reply

    def layout(self, sites: list[str], tolerate: int, timeout: float) -> ArrayLayout:
        """Of the net that these sites have, but for as many as may lie."""
        asked = [request(RecordDict(), node_id(site), LAYOUT) for site in sites]
        replies = {
            reply.metadata.src_node_id: reply for reply in self.send_and_receive(asked, timeout=timeout)
        }
        texts, faults = {}, {}
        for site in sites:
            try:
                texts[site] = _layout_in(replies.get(node_id(site))).model_dump_json()
            except BadMessage as error:
                faults[site] = printable(str(error), 400)
        usual = next((text for text, _ in Counter(texts.values()).most_common(1)), "")
        faults |= {
            site: "its net or criterion differs from most sites'" for site in texts if texts[site] != usual
        }
        if len(faults) > tolerate or not usual:
            reason = next(iter(faults.values()))
            alike = [self._called(site) for site in faults if faults[site] == reason]
            raise RunError(f"{listed(alike)} cannot take part: {reason}.")
        return ArrayLayout.model_validate_json(usual)

    def _called(self, site: str) -> str:
        """With what the app's own log calls it."""
        node = next(node for node, name in self._proven.items() if name == site)
        known: Mapping[int, str] = getattr(self._grid, "names", dict)()
        return f"{site} ({known.get(node, f'node {node}')})"


def _layout_in(reply: Message | None) -> ArrayLayout:
    if reply is None or reply.has_error():
        raise BadMessage(reply.error.reason or "it failed" if reply else "it did not answer in time")
    return ArrayLayout.from_payload(Payload.from_records(reply.content))
