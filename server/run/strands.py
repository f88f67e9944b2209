"""Pieces of work that do not depend on each other, and so can share their exchanges.

Each is written as if it were alone. They take turns on one thread, in a fixed order: one runs until it has
calls to make, and once all have, the calls travel together.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from greenlet import GreenletExit, greenlet

from unskew.errors import Stopped

Call = TypeVar("Call")
Answer = TypeVar("Answer")
Carry = Callable[[Sequence[Call]], Iterator[tuple[Call, Answer]]]  # makes the calls, in one exchange


class _Strand:
    def __init__(self, work: Callable[[], object]) -> None:
        def run() -> None:
            _running.set(self)
            work()

        self.calls: Sequence[Any] | None = None  # whose answers it waits for
        self.runner = greenlet(run)
        self.runner.gr_context = copy_context()


_running: ContextVar[_Strand | None] = ContextVar("strand", default=None)


def shared(calls: Sequence[Call], carry: Carry[Call, Answer]) -> Generator[tuple[Call, Answer], None, None]:
    """The answers, as they come. With no calls, it sits one exchange of the others out."""
    if (strand := _running.get()) is None:
        yield from carry(calls) if calls else ()
        return
    strand.calls = calls
    try:
        yield from iter(strand.runner.parent.switch, None)
    finally:
        if strand.calls is calls:
            strand.calls = None


def together(works: Sequence[Callable[[], object]], carry: Carry[Any, Any]) -> None:
    """If one raises, the others end where they wait, and it is raised here."""
    strands = [_Strand(work) for work in works]
    try:
        for strand in strands:
            strand.runner.switch()
        while waiting := [(strand, strand.calls) for strand in strands if strand.calls is not None]:
            _exchange(waiting, carry)
    except BaseException as error:
        for strand in strands:
            while strand.runner:  # which has begun, and not ended
                with suppress(Exception):
                    strand.runner.throw(error if isinstance(error, Stopped) else GreenletExit())
        raise


def _exchange(waiting: Sequence[tuple[_Strand, Sequence[Any]]], carry: Carry[Any, Any]) -> None:
    """Each answer goes to its strand at once, so that no more are held than if that were alone."""
    failure: Exception | None = None
    with closing(shared([call for _, calls in waiting for call in calls], carry)) as answers:
        while True:
            try:
                answer = next(answers)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            for strand, calls in waiting:
                if strand.calls is calls and answer[0] in calls:
                    strand.runner.switch(answer)
            del answer
    for strand, calls in waiting:
        if strand.calls is calls:
            strand.runner.throw(failure) if failure else strand.runner.switch(None)
