"""The one ClientApp, for every Grid."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from unskew.client.site import Site
from unskew.client.training.worker import Unbriefed
from unskew.errors import BadMessage, RunError, Stopped
from unskew.protos.messages import excuse
from unskew.protos.payload import Payload
from unskew.strategies.rounds.exchange import UNBRIEFED, Kind


def site_app(site_for: Callable[[Context], Site]) -> ClientApp:
    def serve(kind: Kind, message: Message, context: Context) -> Message:
        try:
            reply = site_for(context).handle(kind, Payload.from_records(message.content))
        except Unbriefed:
            return Message(Error(UNBRIEFED, "it needs briefing again"), reply_to=message)
        except BadMessage as error:
            raise _refusal(error) from None
        return Message(reply.to_records(), reply_to=message)

    app = ClientApp()
    for kind in Kind:
        category, action = kind.split(".")
        getattr(app, category)(action)(partial(serve, kind))
    return app


def answer_directly(site: Site, kind: Kind, request: Payload) -> Payload:
    """The app's answer without Flower's Message around it. What would be an Error is a BadMessage."""
    try:
        return site.handle(kind, request)
    except Stopped:
        raise
    except Exception as error:
        cause = _refusal(error) if isinstance(error, BadMessage) else error
        raise BadMessage(excuse(cause, site.name, kind)) from None


def _refusal(error: BadMessage) -> RunError:
    return RunError(f"Refused a request: {error}.", public=str(error))
