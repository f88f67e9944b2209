"""The ClientApp for a SuperNode: `unskew join`, in a process that lasts for one message.

Nothing is kept in memory or in Flower's context. A site has a folder for each run, so a SuperNode can
restart at any moment and can serve one run after another.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from pydantic import Field

from unskew import __version__
from unskew.base.folders import claimed
from unskew.base.settings import Settings
from unskew.base.text import printable
from unskew.client.app import KINDS, site_app
from unskew.client.guards.exposure import Agreed, read_consent
from unskew.client.join import MARK, JoinedSite, OneJobSite
from unskew.client.policy import Policy
from unskew.errors import InputError, RunError
from unskew.job.flower_config import log_through_flower, read_config
from unskew.job.job import job_hash
from unskew.kits import proof
from unskew.kits.kit import Kit, load_kit
from unskew.models.flat import pick_device
from unskew.protos.channel import PROTOCOL
from unskew.protos.codec import encode
from unskew.protos.messages import Respond, answer
from unskew.protos.payload import Payload
from unskew.protos.requests import Hello, Kind
from unskew.reports.page import leave_report

log = logging.getLogger(__name__)


class NodeRules(Settings):
    """Flower's node config: the flags of `unskew join`. The server has no say in any of it."""

    kit: Path = Field(description="It is the folder of this site's kit.")
    out: Path = Field(description="It is the folder that gets one folder for each run.")
    device: str = Field("auto", description="Where to train.")
    accept: str | None = Field(None, description="Run only the job with this hash.")
    allow: str = Field("", description="Code and pretrained models that a job may use, with commas between.")
    min_sites: int | None = Field(None, ge=1, description="The fewest sites in a private sum. Default: 3.")
    policy: Path | None = Field(None, description="The file of this site's standing rules.")
    share_counts: bool = Field(False, description="Agree to a job that sends class counts in clear.")
    unguarded: bool = Field(False, description="Also take jobs that set privacy.guard = false.")
    score: bool = Field(True, description="Tell the server the model's accuracy at this site.")
    consent: str = Field("", description="Files from `unskew consent`, with commas between.")
    revoked: str = Field("", description="Revoked sites that a job may expose, with commas between.")

    def agreed(self, kit: Kit) -> Agreed:
        return Agreed([read_consent(kit, Path(file)) for file in _items(self.consent)], _items(self.revoked))

    def site_policy(self, folder: Path) -> Policy:
        flags = Policy(
            self.accept,
            _items(self.allow),
            folder,
            3,
            self.share_counts,
            self.score,
            self.device,
            unguarded=self.unguarded,
        )
        return flags.under(self.policy, self.min_sites)


class NodeConfig(NodeRules):
    data: str = Field(description="It is this site's table, .npz file, image folder or module:factory.")


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def node_app(
    config_of: Callable[[Context], Mapping[str, Any]],
    code_folder: Callable[[NodeConfig], Path],
    log_level: int = logging.INFO,
    *,
    simulated: bool = False,
) -> ClientApp:
    """`code_folder` is where a model's module is looked for first. A `simulated` site keeps no rosters."""

    def serve(message: Message, context: Context) -> Message:
        log_through_flower(log_level)
        config = read_config(NodeConfig, config_of(context), "node config")
        kit, policy = load_kit(config.kit, "site"), config.site_policy(code_folder(config))
        role = JoinedSite if simulated else partial(OneJobSite, agreed=config.agreed(kit))
        with run_folder(config.out, kit, message) as folder:
            site = role(kit, config.data, folder, policy, lambda line: None)
            reply = reply_of(site, {proof.WHO: partial(who, kit, policy)}, message, context)
        if message.metadata.message_type in (Kind.FINISH, Kind.CONCLUDE) and not reply.has_error():
            leave_report(folder)
            log.info("The model is in %s.", folder)
        return reply

    # Flower sends the server the text of whatever an app raises, and that text may quote the site's data.
    client_app = ClientApp()
    for kind in (proof.WHO, *KINDS):
        category, action = kind.split(".")
        getattr(client_app, category)(action)(partial(answer, serve))
    return client_app


@contextmanager
def run_folder(out: Path, kit: Kit, message: Message) -> Iterator[Path]:
    """Hold the site's folder for the run that the message names."""
    if not re.fullmatch("[0-9a-f]{32}", run_id := message.metadata.group_id):
        raise RunError("Refused a request that names no run.", public="the request names no run")
    with claimed(folder := out / run_id[:8], MARK, {"site": kit.name}, ["site"]) as mark:
        if mark["site"] != kit.name:
            raise InputError(f"{out} is the folder of the site {mark['site']}. Give each its own `out`.")
        yield folder


def reply_of(site: JoinedSite, asides: Mapping[str, Respond], message: Message, context: Context) -> Message:
    """`asides` answer, by kind, what is asked before a run and holds nothing of the rows."""
    kind = message.metadata.message_type
    site.audit.job = job_hash(site.greeting["job"]) if "hello" in site.store else None
    reply = answer(asides.get(kind) or partial(_as_site, site), message, context)
    if reply.has_error():  # what has not passed the site's door
        site.audit.record("error", encode(reply.error).pieces())
    elif kind in asides:
        site.audit.record(kind, encode(reply.content).pieces())
    return reply


def _as_site(site: JoinedSite, message: Message, context: Context) -> Message:
    if message.metadata.message_type == Kind.HELLO:
        site.audit.job = site.on_job(Hello.from_payload(Payload.from_records(message.content)).job)
    return site_app(lambda _: site)(message, context)


def who(kit: Kit, policy: Policy, message: Message, context: Context) -> Message:
    pick_device(policy.device)
    if warning := kit.expiry_warning():
        log.warning("%s", warning)
    asked = Payload.from_records(message.content)
    if (theirs := str(asked.values.get("version", "an earlier version"))) != __version__:
        log.warning("This node runs unskew %s, and the server %s.", __version__, printable(theirs, 40))
    signature = proof.prove(kit, asked.blobs["challenge"], context.node_id)
    blobs = {"certificate": kit.cert_pem, "signature": signature}
    reply = Payload({"protocol": PROTOCOL, "version": __version__}, blobs=blobs)
    return Message(reply.to_records(), reply_to=message)


app = node_app(lambda context: context.node_config, lambda config: Path.cwd())
