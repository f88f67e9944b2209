"""Hand-written ClientApps that are real sites until a script has them do otherwise.

A script is called as script(kind, request, answer), where answer() gives the honest Payload. It returns a
Payload, a RecordDict or an Error. It runs in the puppet's own process, in the rig's folder.
"""

import logging
import math
import os
import resource
import signal
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from flwr.app import Error, Message
from flwr.clientapp import ClientApp
from rig import until

from unskew.base.folders import claimed
from unskew.client.app import KINDS, each_part
from unskew.client.join import MARK, JoinedSite
from unskew.client.policy import Policy
from unskew.client.transport.connection import run_site
from unskew.errors import RunError, Unbriefed
from unskew.kits.kit import load_kit
from unskew.protos import bundle
from unskew.protos.payload import Payload
from unskew.protos.requests import UNBRIEFED
from unskew.server.run import folder

SITES = ["site-0", "site-1", "site-2"]


def puppet(rig, site, script):
    return rig.start(site, _play, rig.kits / site, rig.address, str(rig.file_of(site)), script)


def _play(kit_folder, server, data, script):
    logging.basicConfig(level=logging.INFO)
    kit = load_kit(kit_folder, "site")
    with claimed(Path(kit.name), MARK, {"site": kit.name}):  # so that a real `join` can take over
        pass
    site = JoinedSite(kit, data, Path(kit.name), Policy(device="cpu", unguarded=True), lambda line: None)

    handle = site.handle
    site.handle = lambda kind, request: script(kind, request, partial(handle, kind, request))

    def serve(kind, message, context):
        request = Payload.from_records(message.content)
        try:
            reply = each_part(site, request) if kind == bundle.KIND else site.handle(kind, request)
        except Unbriefed:
            reply = Error(UNBRIEFED)
        return Message(reply.to_records() if isinstance(reply, Payload) else reply, reply_to=message)

    app = ClientApp()
    for kind in KINDS:
        category, action = kind.split(".")
        getattr(app, category)(action)(partial(serve, kind))
    with suppress(RunError):
        run_site(app, kit, server, proxy="", on_job=site.on_job)


@dataclass
class When:
    """Runs `script` on the requests that match, and is honest with the rest."""

    script: object
    round: int | None = None  # the first request from this round on
    kind: str | None = None
    step: str | None = None  # of a private sum
    after: str | None = None  # only once such a request has been seen
    always: bool = False
    spent: bool = False
    latest: int = 0  # the round of the request in hand

    def __call__(self, kind, request, answer):
        if kind != "train.norm":  # which goes on with the request before it
            self.latest = request.values.get("round", 0)
        self.after = None if kind == self.after else self.after
        matches = (
            not (self.spent or self.after)
            and self.kind in (None, kind)
            and self.step in (None, request.values.get("step"))
            and self.latest >= (self.round or 0)
        )
        if not matches:
            return answer()
        self.spent = not self.always
        return self.script(kind, request, answer)


def die(kind, request, answer):
    os.kill(os.getpid(), signal.SIGKILL)


def hold(kind, request, answer):
    """Keeps the answer back until `release`."""
    print("holding", flush=True)
    until(Path(f"release-{os.getpid()}").exists)
    return answer()


def release(rig, party):
    (rig.folder / f"release-{party.pid}").touch()


def held_at(rig, settings, round=3, site="site-2", others=SITES):
    """A run that stands still in this round. Returns the server, the honest sites by name, and the holder."""
    server, holder = rig.serve(*settings), puppet(rig, site, When(hold, round))
    sites = {name: rig.join(name) for name in others if name != site}
    holder.says("holding")
    return server, sites, holder


def die_past(n_bytes):
    """Have the kernel kill this process in the first write that makes a file longer."""
    folder.LEAST_PAUSE, folder.SAVING_SHARE = 0, math.inf  # or a quick run ends before a save is due
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, n_bytes))
