"""A Grid whose sites are ClientApps in this process."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from flwr.app import Message
from flwr.clientapp import ClientApp

from unskew.protos.messages import answer, new_context, node_id
from unskew.protos.records import detached
from unskew.server.transport.grid import Outcome, SiteGrid


class LocalGrid(SiteGrid):
    """A site runs when its reply is pulled, so pulling one id at a time holds one reply at a time."""

    def __init__(self, apps: Mapping[str, ClientApp]) -> None:
        super().__init__()
        self._names = {node_id(name): name for name in apps}
        self._sites = {node: (apps[name], new_context(name)) for node, name in self._names.items()}
        self._requests: dict[str, Message] = {}

    def names(self) -> dict[int, str]:
        return dict(self._names)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            if (node := message.metadata.dst_node_id) not in self._sites:
                raise ValueError(f"This grid has no node {node}.")
            posted = self._posted(message)
            ids.append(posted.metadata.message_id)
            self._requests[ids[-1]] = posted
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._answer(self._requests.pop(id_)) for id_ in list(message_ids) if id_ in self._requests]

    def _answer(self, request: Message) -> Message:
        app, context = self._sites[request.metadata.dst_node_id]
        reply = answer(app, request, context)
        if reply.has_content():
            # Some stock strategies empty the records they are given, which the site may have kept.
            reply.content = detached(reply.content)
        return reply

    def wait(self, timeout: float | None) -> None:
        """Every reply is ready as soon as it is asked for, and no site comes or goes."""

    def withdraw(self, message_ids: Iterable[str]) -> None:
        for id_ in list(message_ids):
            self._requests.pop(id_, None)

    def close(self, outcome: Outcome, reason: str = "") -> None:
        self._requests.clear()
