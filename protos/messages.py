"""Flower Messages outside Flower's runtime: addressing them, and having a ClientApp answer one."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from unskew.base.text import printable
from unskew.errors import Stopped, UnskewError

log = logging.getLogger(__name__)

APP_RAISED = 2  # Flower's own error code for this
MALFORMED = 100  # the reply failed the codec's checks; clear of Flower's codes
RUN_ID = SERVER_NODE = 1

Respond = Callable[[Message, Context], Message]  # a ClientApp, or one of its functions


def node_id(name: str) -> int:
    """A site's Flower node id: the same in every process, and never one that Flower reserves."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8]) >> 2 | 1 << 62


def claim_identity() -> None:
    """Set the process-wide identity that Flower's Message reads, unless Flower's runtime has."""
    for field, value in (("run_id", RUN_ID), ("node_id", SERVER_NODE), ("task_id", 1)):
        try:
            getattr(TaskIdentity, field)
        except RuntimeError:
            setattr(TaskIdentity, field, value)


def request(content: RecordDict, node_id: int, message_type: str) -> Message:
    """A message for a site, fit for any Grid."""
    try:
        return Message(content=content, dst_node_id=node_id, message_type=message_type)
    except RuntimeError:
        claim_identity()
        return Message(content=content, dst_node_id=node_id, message_type=message_type)


class LocalContext(Context):
    """Of a node that runs in its server's process, and so has nothing to keep from it."""


def new_context(name: str) -> Context:
    return Context(RUN_ID, node_id(name), {"name": name}, RecordDict(), {})


def answer(app: Respond, message: Message, context: Context) -> Message:
    """The app's reply, or an Error in its place."""
    try:
        reply = app(message, context)
        if not isinstance(reply, Message):
            raise TypeError(f"The ClientApp returned {type(reply).__name__}, not a Message.")
        return reply
    except Stopped:
        raise
    except Exception as error:
        site = str(context.node_config.get("name", context.node_id))
        reason = excuse(error, site, message.metadata.message_type)
    return Message(Error(APP_RAISED, reason), reply_to=message)


def excuse(error: Exception, site: str, message_type: str) -> str:
    """What the server is told. An exception's text may quote the site's data, so only its log gets that."""
    vague = f"{type(error).__name__} (the site's log has the details)"
    if isinstance(error, UnskewError):
        log.error("%s: %s", printable(site), error)
        return error.public or vague
    log.error("%s could not answer %s", printable(site), message_type, exc_info=error)
    return vague
