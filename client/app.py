"""The one ClientApp, for every Grid."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from unskew.client.site import KNOWN, Site, refusal
from unskew.errors import BadMessage, Stopped, Unbriefed
from unskew.protos import bundle
from unskew.protos.messages import APP_RAISED, excuse
from unskew.protos.payload import Payload
from unskew.protos.requests import UNBRIEFED

KINDS = (*KNOWN, bundle.KIND)  # of message
_FORGOTTEN = UNBRIEFED, "it needs briefing again"


def site_app(site_for: Callable[[Context], Site]) -> ClientApp:
    def serve(kind: str, message: Message, context: Context) -> Message:
        try:
            site, request = site_for(context), Payload.from_records(message.content)
            reply = each_part(site, request) if kind == bundle.KIND else site.handle(kind, request)
        except Unbriefed:
            return Message(Error(*_FORGOTTEN), reply_to=message)
        except BadMessage as error:
            raise refusal(error) from None
        return Message(reply.to_records(), reply_to=message)

    app = ClientApp()
    for kind in KINDS:
        category, action = kind.split(".")
        getattr(app, category)(action)(partial(serve, kind))
    return app


def each_part(site: Site, request: Payload) -> Payload:
    """The parts of a bundle pass the door one by one, and fail one by one."""
    parts = bundle.unpacked(request)
    if any(kind not in KNOWN for kind, _ in parts):
        raise BadMessage("the bundle holds a request that this site does not know")
    return bundle.packed([_reply_to(site, *part) for part in parts])


def _reply_to(site: Site, kind: str, request: Payload) -> bundle.Part:
    try:
        return kind, site.handle(kind, request)
    except Stopped:
        raise
    except Unbriefed:
        failed = bundle.failure(*_FORGOTTEN)
    except Exception as error:
        cause = refusal(error) if isinstance(error, BadMessage) else error
        failed = bundle.failure(APP_RAISED, excuse(cause, site.name, kind))
    for guard in site.guards:
        guard.excuse(failed[1])
    return failed
