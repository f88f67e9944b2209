"""An app's train function, run in turns with the site that it serves.

A site asks a model for gradients, while an app's loop asks a loader for batches. So the site works on a
thread of its own, and waits whenever the app has a batch of its in hand. Only one of the two ever runs.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple, TypeVar

from flwr.app import Message
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from unskew.errors import InputError

log = logging.getLogger(__name__)

T = TypeVar("T")
Criterion = Callable[..., Tensor]

CURRENT: ContextVar[Handler | None] = ContextVar("handler", default=None)
_SITES = ThreadPoolExecutor(256, "unskew-site")  # an idle thread is used again


def misuse(problem: str) -> InputError:
    """A fault in the app's code. The words hold nothing of its data, so the server may hear them."""
    return InputError(f"{problem[0].upper()}{problem[1:]}.", public=problem)


class Kept(NamedTuple):
    """What the app gave `prepare`."""

    net: nn.Module
    loader: DataLoader[Any]
    criterion: Criterion
    optimizer: Optimizer


@dataclass
class Turn:
    """One batch's way through the app's loop. These hooks run on the app's thread."""

    read: Callable[[], list[Any]]  # its items, from the Dataset
    rows: int
    is_scored: bool = False
    is_stepped: bool = False

    def on_inputs(self, inputs: list[Any]) -> None:
        """As the net is called."""

    def on_outputs(self, outputs: Tensor, targets: Any) -> Tensor:
        """In the criterion's place."""
        raise NotImplementedError

    def on_step(self) -> None:
        """In the optimizer's place."""

    def on_end(self) -> None:
        """As the loop asks for the next batch."""


class Enough(BaseException):
    """Ends a train function that has nothing more to give."""


class Handler:
    """For one message. `call` runs the train function, which happens only if the site needs it."""

    def __init__(self, call: Callable[[], Message], is_heard: Callable[[], bool]) -> None:
        """`is_heard` says, once the site has its answer, whether the function's metrics may leave."""
        self.is_heard, self.is_done = is_heard, False
        self.reply: Message | None = None  # the function's own
        self.turn: Turn | None = None
        self.has_trained = False
        self.undo = ExitStack()  # of what `prepare` has done to the app's objects
        self._call, self._kept, self._has_looped = call, list[Kept](), False
        self._orders: SimpleQueue[Turn | Literal["open", "done"]] = SimpleQueue()
        self._answers: SimpleQueue[None] = SimpleQueue()
        self._failure: Exception | None = None

    # The site's thread

    @property
    def kept(self) -> Kept:
        """The first use runs the function up to its first batch."""
        if not self._kept:
            self._order("open")
        return self._kept[0]

    def take(self, turn: Turn) -> None:
        self._order(turn)

    def _order(self, order: Turn | Literal["open"]) -> None:
        if self._failure is None:
            self._orders.put(order)
            self._answers.get()
        if self._failure is not None:
            raise self._failure

    def _worked(self, work: Callable[[], T]) -> T:
        try:
            return work()
        finally:
            self._orders.put("done")

    # The app's thread

    def serve(self, work: Callable[[], T]) -> T:
        """Have the site do its `work`, and return the result."""
        result, token = _SITES.submit(self._worked, work), CURRENT.set(self)
        try:
            if self._orders.get() != "done":
                with self.undo:
                    self._run()
        except Enough:
            pass
        except BaseException as error:
            if not self.is_done:
                self._failure = error if isinstance(error, Exception) else misuse("the app was interrupted")
                self._answers.put(None)
            if not isinstance(error, Exception):
                raise
            if self.is_done:
                log.warning(
                    "The train function failed after its last step, so it reports no metrics.", exc_info=True
                )
        finally:
            CURRENT.reset(token)
        return result.result()

    def _run(self) -> None:
        self.reply = self._call()
        if not self._kept:
            raise misuse(
                "its train function never calls unskew.flower.prepare; add `trainloader, criterion,"
                " optimizer = prepare(net, trainloader, criterion, optimizer)` before the loop"
            )
        if not self._has_looped:
            raise misuse(
                "its loop must use what `prepare` returns: `trainloader, criterion, optimizer = prepare(...)`"
            )
        if (self.turn and not self.turn.is_scored) or self.next_turn() is not None:
            raise misuse(
                "its loop must take every batch of the loader that `prepare` returns, with no `break`"
            )

    def keep(self, kept: Kept) -> None:
        if self._kept and not self.is_done:
            raise misuse("its train function must call `prepare` once, and then loop over the batches")
        self._kept.append(kept)

    def next_turn(self) -> Turn | None:
        """Hand back the batch in hand, and wait for the next. None when the site has its answer."""
        if self.is_done:
            return None
        if self.turn and not (self.turn.is_scored and self.turn.is_stepped):
            raise misuse(
                "for each batch, its loop must call the criterion that `prepare` returns, then backward(),"
                " and then optimizer.step()"
            )
        if self.turn:
            self.turn.on_end()
        self._has_looped = True
        self._answers.put(None)
        self.turn = order if isinstance(order := self._orders.get(), Turn) else None
        self.is_done = self.turn is None
        if self.is_done and not self.has_trained:
            raise Enough
        return self.turn
