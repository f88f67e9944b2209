"""A Grid whose sites are ClientApps in this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from unskew.protos.messages import RUN_ID, LocalContext, answer, node_id
from unskew.server.transport.grid import Content, Outcome, SiteGrid, as_records, detached


class LocalGrid(SiteGrid):
    """A site runs when its reply is pulled, so pulling one id at a time holds one reply at a time."""

    def __init__(self, apps: Mapping[str, ClientApp], run_config: Mapping[str, Any] | None = None) -> None:
        """As in Flower's simulation, a node's config has its `partition-id`, and `num-partitions`."""
        super().__init__()
        self._names = {node_id(name): name for name in apps}
        self._sites: dict[int, tuple[ClientApp, Context]] = {}
        for index, (node, name) in enumerate(self._names.items()):
            config: dict[str, Any] = {
                "name": name,
                "partition-id": index,
                "num-partitions": len(apps),
            }
            self._sites[node] = (
                apps[name],
                LocalContext(RUN_ID, node, config, RecordDict(), dict(run_config or {})),
            )
        self._requests: dict[str, Message] = {}

    def names(self) -> dict[int, str]:
        return dict(self._names)

    def _enqueue(self, envelope: Message, content: Content) -> None:
        if (node := envelope.metadata.dst_node_id) not in self._sites:
            raise ValueError(f"This grid has no node {node}.")
        envelope.content = as_records(content)
        self._requests[envelope.metadata.message_id] = envelope

    def _dequeue(self, message_id: str) -> Message | None:
        if (request := self._requests.pop(message_id, None)) is None:
            return None
        app, context = self._sites[request.metadata.dst_node_id]
        return answer(app, request, context)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """Some stock strategies empty the records that they are given, which the site may have kept."""
        replies = []
        for reply in filter(None, map(self._dequeue, list(message_ids))):
            if reply.has_content():
                reply.content = detached(reply.content)
            replies.append(reply)
        return replies

    def wait(self, timeout: float | None) -> None:
        """Every reply is ready as soon as it is asked for, and no site comes or goes."""

    def withdraw(self, message_ids: Iterable[str]) -> None:
        for id_ in list(message_ids):
            self._requests.pop(id_, None)

    def close(self, outcome: Outcome, reason: str = "") -> None:
        self._requests.clear()
