"""What a comparison's worker process does: one simulation after another."""

from __future__ import annotations

import logging
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Sequence
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from unskew.errors import InputError, Stopped, UnskewError
from unskew.job import Job

MOST_WARNINGS = 5
GRACE = 15.0  # seconds that a stopped run gets to save its checkpoint

_WARNINGS = BufferingHandler(10_000)


class WorkerReply(NamedTuple):
    error: str = ""
    bad_input: bool = False
    warnings: Sequence[str] = ()


def prepare(lifeline: Connection) -> None:
    """The process ends once `lifeline` closes, so it cannot outlive the comparison, however that ends."""

    def end_with_it() -> None:
        lifeline.poll(None)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE)
        os._exit(Stopped.exit_code)

    os.setpgrp()  # so that Ctrl-C reaches it once, by way of the lifeline
    threading.Thread(target=end_with_it, daemon=True).start()
    os.dup2(2, 1)  # what a user's model prints is no part of the command's output
    logging.getLogger("unskew").addHandler(_WARNINGS)
    logging.getLogger("unskew").propagate = False


def run(job: Callable[[], Job], out: Path, device: str, validate: bool) -> WorkerReply:
    from unskew.simulation.run import simulate

    error, bad_input = "", False
    try:
        simulate(job(), out, device=device, validate=validate, report=False)
        shutil.rmtree(out / "checkpoint", ignore_errors=True)
    except Stopped:
        os._exit(Stopped.exit_code)
    except UnskewError as cause:
        error, bad_input = str(cause), isinstance(cause, InputError)
    except (Exception, SystemExit) as cause:  # a user's model may raise anything
        error = f"{type(cause).__name__}: {cause}"
    texts = dict.fromkeys(r.getMessage() for r in _WARNINGS.buffer if r.name != "unskew.server.run.accounts")
    _WARNINGS.flush()
    return WorkerReply(error, bad_input, list(texts)[:MOST_WARNINGS])
