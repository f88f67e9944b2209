"""The one ClientApp, for every Grid."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from unskew.client.site import KNOWN, Site, refusal
from unskew.errors import BadMessage, Unbriefed
from unskew.protos.payload import Payload
from unskew.protos.requests import UNBRIEFED


def site_app(site_for: Callable[[Context], Site]) -> ClientApp:
    def serve(kind: str, message: Message, context: Context) -> Message:
        try:
            reply = site_for(context).handle(kind, Payload.from_records(message.content))
        except Unbriefed:
            return Message(Error(UNBRIEFED, "it needs briefing again"), reply_to=message)
        except BadMessage as error:
            raise refusal(error) from None
        return Message(reply.to_records(), reply_to=message)

    app = ClientApp()
    for kind in KNOWN:
        category, action = kind.split(".")
        getattr(app, category)(action)(partial(serve, kind))
    return app
