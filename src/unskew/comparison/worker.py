"""A process that runs one simulation after another: a line of JSON in, a line of JSON out.

It ends when its input closes, so it cannot outlive the comparison, however that ends.
"""

from __future__ import annotations

import json
import logging
import os
import queue
import shutil
import signal
import sys
import threading
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from unskew.errors import InputError, Stopped, UnskewError
from unskew.job import Job

MOST_WARNINGS = 5


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a user's model prints must not pass for an answer
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    closed = threading.Event()
    threading.Thread(target=_listen, args=(orders, closed), daemon=True).start()
    warnings = BufferingHandler(10_000)
    logging.getLogger("unskew").addHandler(warnings)
    logging.getLogger("unskew").propagate = False
    while not closed.is_set():
        answer = _run(json.loads(orders.get()))
        texts = dict.fromkeys(
            r.getMessage() for r in warnings.buffer if r.name != "unskew.server.run.accounts"
        )
        warnings.flush()
        print(json.dumps(answer | {"warnings": list(texts)[:MOST_WARNINGS]}), file=answers, flush=True)


def _listen(orders: queue.SimpleQueue[bytes], closed: threading.Event) -> None:
    with os.fdopen(os.dup(0), "rb") as lines:
        for line in lines:
            orders.put(line)
    closed.set()
    os.kill(os.getpid(), signal.SIGTERM)  # a run saves its checkpoint first


def _run(order: dict[str, Any]) -> dict[str, Any]:
    from unskew.simulation.run import simulate

    out = Path(order["out"])
    try:
        job = Job.from_table(order["job"], Path(order["folder"])).with_defaults(order["defaults"])
        simulate(job, out, device=order["device"], validate=order["validate"], report=False)
    except Stopped:
        sys.exit(Stopped.exit_code)
    except UnskewError as error:
        return {"error": str(error), "bad_input": isinstance(error, InputError)}
    except Exception as error:  # a user's model may raise anything
        return {"error": f"{type(error).__name__}: {error}"}
    shutil.rmtree(out / "checkpoint", ignore_errors=True)
    return {}


if __name__ == "__main__":
    main()
