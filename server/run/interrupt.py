"""Ctrl-C and SIGTERM, held back until the run is at a point where it can save."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from unskew.errors import Stopped


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yields a check that raises Stopped once a signal has come. A second signal does not wait."""
    caught: list[int] = []

    def note(number: int, frame: object) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(number)

    def check() -> None:
        if caught:
            raise Stopped("Stopped. The same command resumes the run.")

    handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in handled}
    try:
        yield check
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
