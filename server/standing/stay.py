"""`unskew serve --stay`."""

from __future__ import annotations

import gc
import logging
from pathlib import Path
from typing import NoReturn

from unskew.base.folders import claimed
from unskew.errors import Stopped
from unskew.kits.kit import Kit
from unskew.models.flat import pick_device
from unskew.protos.channel import OPERATORS
from unskew.protos.transport_pb2 import Goodbye
from unskew.server.run.interrupt import deferred_signals
from unskew.server.run.run import Publish
from unskew.server.standing.audit import OperatorLog
from unskew.server.standing.operators import OperatorService
from unskew.server.standing.queue import Queue
from unskew.server.standing.runner import Runner
from unskew.server.standing.work import Permissions
from unskew.server.transport.hub import Hub

log = logging.getLogger(__name__)

MARK = "server.json"


def stay(kit: Kit, listen: str, out: Path, allowance: Permissions, device: str, publish: Publish) -> NoReturn:
    """Run submitted jobs into `out`/ID, until a signal comes. The same call carries on from any moment."""
    pick_device(device)
    if warning := kit.expiry_warning():
        log.warning("%s", warning)
    with claimed(out, MARK, {}, stub=lambda: (".spool",)), deferred_signals() as stop:
        hub, queue = Hub(kit, listen, out / ".spool"), Queue(out / "queue")
        runner = Runner(hub, queue, allowance, out, device, publish)
        audit = OperatorLog(out / "audit.jsonl")
        hub.add_service(OPERATORS, OperatorService(runner, audit).methods())
        runner.agenda.announce()  # before any site asks, or it would take the queue for empty
        hub.start()
        gc.freeze()  # so that collecting after each job does not go through all of torch
        log.info("Listening on %s, with %d in the queue.", hub.address, len(queue.unfinished()))

        def look() -> None:
            audit.catch_up()
            stop()

        try:
            runner.run(look)
        except Stopped:
            raise Stopped("Stopped. The same command carries on with the queue.") from None
        finally:
            hub.stop(Goodbye(cause=Goodbye.PAUSED))
