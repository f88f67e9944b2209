"""Runs each order, a line of JSON, in a fork of itself, so that torch is imported only once."""

import json
import os
import runpy
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

PRELOAD = (
    *("unskew.simulation.deal", "unskew.server.app", "unskew.client.runtime", "unskew.cli"),
    *("tenseal", "polars", "jinja2", "matplotlib.figure", "matplotlib.backends.backend_svg", "rich.table"),
)


def obey(order):
    os.chdir(order["cwd"])
    with Path(order["log"]).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = order["argv"]
    try:
        if sys.argv[0] == "unskew":
            runpy.run_module("unskew", run_name="__main__")
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    for name in PRELOAD:
        import_module(name)
    for line in sys.stdin:
        order = json.loads(line)
        if pid := os.fork():
            print(pid, flush=True)
            continue
        code = obey(order)
        sys.stdout.flush()
        sys.stderr.flush()
        Path(order["exit"]).write_text(str(code))
        os._exit(0)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)  # unloading torch takes a second
