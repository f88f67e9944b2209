"""The client mod: it makes a node of an app one of unskew's sites."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict

from unskew.client.app import site_app
from unskew.client.policy import Policy
from unskew.client.runtime import NodeRules, reply_of, run_folder, who
from unskew.errors import BadMessage, InputError, UnskewError
from unskew.flower import envelope
from unskew.flower.envelope import COVER, LAYOUT, METRICS, PARTITION, REFUSED, CoverSheet
from unskew.flower.handler import Handler, misuse
from unskew.flower.layout import MODEL
from unskew.flower.model import in_the_loop
from unskew.flower.sites import ARRAYS, AppSite, NodeSite, SimulatedSite
from unskew.job.flower_config import log_through_flower, read_config
from unskew.kits import proof
from unskew.kits.kit import Kit, load_kit
from unskew.models.factory import described
from unskew.models.flat import FlatModel
from unskew.protos.codec import encode
from unskew.protos.messages import APP_RAISED, LocalContext, Respond, answer
from unskew.protos.payload import Payload
from unskew.strategies.flower.weights import to_record, to_state_dict

OWN_CODE = (MODEL, f"{in_the_loop.__module__}:{in_the_loop.__name__}")  # every app's job may name these
_RULES = {"kit", "policy", "accept", "min-sites"}  # with any of these, a node takes no lent kit


def unskew_mod(message: Message, context: Context, call_next: Respond) -> Message:
    """For `ClientApp(mods=[unskew_mod])`, with `prepare` in the training loop.

    It answers MethodStrategy, and whatever leaves passes the site's guards. The app's own replies, which
    hold its exact weights and metrics, leave only a node that is simulated or has `unguarded=true`.
    """
    log_through_flower(logging.INFO if "kit" in context.node_config else logging.WARNING)
    if COVER in message.content:
        reply = answer(partial(_as_site, call_next), message, context)
    elif (reply := answer(_if_open, message, context)).has_content():
        return call_next(message, context)
    if reply.has_error() and reply.error.code == APP_RAISED:
        return Message(Error(REFUSED, reply.error.reason), reply_to=message)
    return reply


def _if_open(message: Message, context: Context) -> Message:
    if not _is_open(context):
        raise misuse(
            "it answers only under the guard, which takes MethodStrategy(..., kit=...) and `kit` and `out` in"
            " its node config; or else give it unguarded=true"
        )
    return Message(RecordDict(), reply_to=message)


def _is_open(context: Context) -> bool:
    """Whether what the app replies may leave as it is. The server has no say in that."""
    if _RULES & context.node_config.keys():
        policy = read_config(NodeRules, context.node_config, "node config").site_policy(Path.cwd())
        return policy.unguarded and not (policy.accept or policy.rules.masked or policy.rules.epsilon)
    return context.node_config.get("unguarded") is True or _is_simulated(context)


def _is_simulated(context: Context) -> bool:
    ray = sys.modules.get("ray")  # Flower simulates nodes in Ray's actors
    is_actor = ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id()
    return isinstance(context, LocalContext) or bool(is_actor)


def _as_site(call_next: Respond, message: Message, context: Context) -> Message:
    cover, request = envelope.opened(message)
    if cover.is_lent and _RULES & context.node_config.keys():
        raise misuse("it has a kit or rules of its own, so MethodStrategy needs the server's: kit=FOLDER")
    if cover.is_lent:
        _if_open(message, context)
    if cover.kind == PARTITION:
        known = {key: context.node_config.get(key) for key in ("partition-id", "num-partitions")}
        return _covered(Payload(known).to_records(), message)

    def train() -> Message:
        config = message.content.get(envelope.CONFIG, ConfigRecord())
        content = RecordDict({cover.arrays_key: _weights(site, request), cover.config_key: config})
        try:
            return call_next(Message(content=content, metadata=message.metadata), context)  # type: ignore[call-overload]
        except Exception as error:
            if isinstance(error, UnskewError) or not _is_simulated(context):  # its text may quote a row
                raise
            raise misuse(f"its train function failed with {described(error)}") from error

    handler = Handler(train, lambda: not site.job.is_guarded and _is_open(context))
    with (_simulated if cover.is_lent else _real)(cover, handler, request, context) as (site, kit):
        if cover.arrays:
            site.store[ARRAYS] = cover.arrays
        asides = {proof.WHO: partial(who, kit, site.policy), LAYOUT: partial(_layout, site)}
        reply = handler.serve(partial(_answered, site, asides, request, context))
        if reply.has_error():
            return Message(reply.error, reply_to=message)
        if metrics := _own_metrics(site, handler):
            reply.content[METRICS] = metrics
    return _covered(reply.content, message)


def _covered(content: RecordDict, message: Message) -> Message:
    content[COVER] = ConfigRecord()
    return Message(content, reply_to=message)


@contextmanager
def _simulated(
    cover: CoverSheet, handler: Handler, request: Message, context: Context
) -> Iterator[tuple[AppSite, Kit]]:
    if cover.kit:
        context.state[COVER] = ConfigRecord({"kit": cover.kit, "secret": cover.secret or b""})
    if (store := context.state.config_records.get(COVER)) is None:
        raise misuse("it has joined after the run began")
    kit = envelope.unpacked_kit(store["kit"])  # type: ignore[arg-type]
    own = (name.strip() for name in str(context.node_config.get("allow", "")).split(","))
    allow = (*OWN_CODE, *(cover.allow if _is_simulated(context) else own))
    policy = Policy(allow=allow, min_sites=1, share_counts=True, unguarded=True)
    yield SimulatedSite(kit, handler, store, policy), kit


@contextmanager
def _real(
    cover: CoverSheet, handler: Handler, request: Message, context: Context
) -> Iterator[tuple[AppSite, Kit]]:
    config = read_config(NodeRules, context.node_config, "node config")
    kit, policy = load_kit(config.kit, "site"), config.site_policy(Path.cwd())
    policy = replace(policy, allow=(*OWN_CODE, *policy.allow))
    with run_folder(config.out, kit, request) as folder:
        yield NodeSite(kit, handler, folder, policy, config.agreed(kit)), kit


def _answered(site: AppSite, asides: Mapping[str, Respond], request: Message, context: Context) -> Message:
    if isinstance(site, NodeSite):
        return reply_of(site, asides, request, context)
    return answer(asides.get(request.metadata.message_type) or site_app(lambda _: site), request, context)


def _layout(site: AppSite, request: Message, context: Context) -> Message:
    return Message(site.app.found.layout.payload().to_records(), reply_to=request)


def _weights(site: AppSite, request: Message) -> ArrayRecord:
    """For the train function to load: the round's, where the request has them whole, or else the first."""
    if ARRAYS not in site.store:
        raise InputError("This node has lost the run's initial arrays.", public="it has lost its state")
    arrays: ArrayRecord = envelope.unpacked(site.store[ARRAYS])
    if not {"params", "buffers"} <= (sent := Payload.from_records(request.content).tensors).keys():
        return arrays
    model = FlatModel(site.app.found.layout.skeleton(to_state_dict(arrays)))
    if [len(vector) for vector in model.read()] != [sent["params"].numel(), sent["buffers"].numel()]:
        raise BadMessage("the server's model is of another size")
    state = model.write(sent["params"], sent["buffers"]).state_dict()
    return to_record({name: state[name] for name in arrays})


def _own_metrics(site: AppSite, handler: Handler) -> MetricRecord | None:
    """The app's, which no guard can cover. They leave only where both the job and the node go without."""
    if not (handler.has_trained and handler.reply and handler.reply.has_content()) or not handler.is_heard():
        return None
    metrics: MetricRecord | None = next(iter(handler.reply.content.metric_records.values()), None)
    if metrics and isinstance(site, NodeSite):
        site.audit.record(METRICS, encode(RecordDict({METRICS: metrics})).pieces())
    return metrics
