"""A process of sites that send back what they get: echo_sites.py KITS SERVER NAME..."""

import signal
import sys
from pathlib import Path

from support.federation import app_of, in_thread

from unskew.client.transport.connection import run_site
from unskew.errors import Stopped
from unskew.kits.kit import load_kit


def serve(name):
    kit = load_kit(Path(sys.argv[1]) / name, "site")
    run_site(app_of(lambda payload: payload), kit, sys.argv[2], proxy="", on_job=lambda text: "hash")


def stop(*_):
    raise Stopped("SIGTERM")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, stop)
    others = [in_thread(serve, name) for name in sys.argv[4:]]
    try:
        serve(sys.argv[3])
    except Stopped:
        sys.exit(130)
    for other in others:
        other.result()
