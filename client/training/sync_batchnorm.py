"""BatchNorm over a batch that lies across sites.

A gradient runs on a thread of its own, and pauses wherever it needs a sum over all the sites: once per layer
on the way forward, once on the way back. Only one of the two threads ever runs.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from unskew.errors import BadMessage, InputError
from unskew.models.flat import FlatModel

Event = Tensor | BaseException | None  # a site's part of a sum, or how the work ended
Inbox = SimpleQueue[tuple[Callable[[], Event], SimpleQueue[Event]]]

_current = threading.local()


class OtherParts(Protocol):
    """The site's other processes, which hold more of the batch."""

    def gather(self) -> Tensor: ...

    def scatter(self, total: Tensor) -> None: ...


def running_step() -> SyncBatchNorm:
    step: SyncBatchNorm = _current.step
    return step


class _Abandoned(Exception):
    pass


_idle: list[Inbox] = []  # each is a waiting thread's inbox
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: Inbox) -> None:
    """Threads are used again, because cuDNN keeps a cache for each and never frees it."""
    while True:
        work, events = inbox.get()
        ending = work()
        del work  # which holds a model and a batch
        _idle.append(inbox)
        events.put(ending)
        del ending, events


class SyncBatchNorm(TorchFunctionMode):
    """One paused gradient. When it is done, the model holds the running statistics of the whole batch.

    `own_mean` says that each site divides its loss by its own number of rows, and not all by the same.
    """

    def __init__(
        self, model: FlatModel, work: Callable[[], None], *, own_mean: bool = False, guarded: bool = False
    ) -> None:
        super().__init__()
        self.also: OtherParts | None = None
        self.own_mean, self.guarded = own_mean, guarded
        self.worth: Tensor | None = None  # if `guarded`: what one row adds to each sum that it has paused for
        for layer in model.norms:
            if "forward" not in vars(layer):
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
        self._model = model
        self._totals: SimpleQueue[Tensor | None] = SimpleQueue()
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._work, self._is_paused = work, False
        self._first: list[Tensor] = []  # the totals of the first slice
        self._again: Iterator[Tensor] | None = None
        self._aside: tuple[Tensor, list[Tensor]] | None = None  # its generator's state, and its buffers

    def start(self) -> Tensor | None:
        """Run to the first pause. Returns this site's part of the sum, or None when the work is done."""
        self._model.make_way()
        try:
            inbox = _idle.pop()
        except IndexError:
            threading.Thread(target=_serve, args=(inbox := Inbox(),), daemon=True).start()
        inbox.put((self._run, self._events))
        return self._next()

    def resume(self, total: Tensor) -> Tensor | None:
        self._totals.put(total)
        return self._next()

    def abandon(self) -> None:
        if self._is_paused:
            self._totals.put(None)
            with suppress(Exception):
                self._next()

    def _next(self) -> Tensor | None:
        event = self._events.get()
        self._is_paused = isinstance(event, Tensor)
        if isinstance(event, BaseException):
            raise event
        return event

    def _run(self) -> Event:
        _current.step = self
        try:
            with torch.autograd.set_multithreading_enabled(False):
                self._work()
        except BaseException as error:
            return error
        finally:
            del _current.step
        return None

    def next_slice(self) -> None:
        """Under the guard the first slice's sums serve the others, since its rows are a fair sample."""
        self._again = iter(self._first) if self.guarded else None

    def summed(self, own: Tensor) -> Tensor:
        if self._again is None:
            self._first.append(total := self._exchanged(own))
        elif (total := next(self._again, own[:0])).shape != own.shape:
            problem = "the model uses other BatchNorm layers from one batch to the next"
            raise InputError(
                f"Sites cannot share statistics, since {problem}. Use GroupNorm.", public=problem
            )
        return total

    def _exchanged(self, own: Tensor) -> Tensor:
        """Pause until the sum over all sites is in, on the CPU. Other simulated sites may use the model."""
        model = self._model
        model.before_writing = self._set_aside
        self._events.put(own.cpu() + self.also.gather() if self.also else own.cpu())
        total = self._totals.get()
        aside, self._aside = self._aside, None
        if aside is None:
            model.before_writing = None
        if total is None:
            raise _Abandoned
        if total.shape != own.shape:
            raise BadMessage("the summed BatchNorm statistics are for another layer")
        if self.also:
            self.also.scatter(total)
        if aside:
            model.restore_buffers(aside[1])
            model.generator.set_state(aside[0])
        return total

    def _set_aside(self) -> None:
        self._aside = self._model.generator.get_state(), self._model.copy_buffers()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return func(*args, **kwargs)

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        axes, shape = [0, *range(2, x.dim())], [1, -1, *[1] * (x.dim() - 2)]
        var, mean = (stat.double() for stat in torch.var_mean(x.detach().float(), axes, correction=0))
        if self.guarded:
            rows = x.detach().float().reshape(*x.shape[:2], -1)
            self.worth = torch.cat([rows.new_zeros(1), _stray(rows), _stray(rows.square())]).cpu()
        own_count, own_mean, own_var = x.numel() // x.shape[1], mean, var
        total = self.summed(torch.cat([mean.new_ones(1), mean, var + mean**2]) * own_count)
        count, (mean, square) = float(total[0]), (total[1:] / total[0]).to(x.device).chunk(2)
        var = (square - mean**2).clamp(min=0)
        if self.guarded:  # noise may have taken it below what this site's rows alone give it
            var = var.maximum((own_var + (own_mean - mean) ** 2) * min(1.0, own_count / count))
        if running_mean is not None and running_var is not None:
            running_mean.copy_(running_mean.double().lerp(mean, momentum))
            running_var.copy_(running_var.double().lerp(var * count / max(count - 1, 1), momentum))
        spread = (var + eps).sqrt().float().view(shape)
        out: Tensor = _Normalise.apply(x.float(), mean.float().view(shape), spread, count, self)
        out = out if weight is None else out * weight.view(shape)
        return (out if bias is None else out + bias.view(shape)).to(x.dtype)


def _stray(values: Tensor) -> Tensor:
    """For each channel of [rows, channels, places], how far a row's sum lies from the others'."""
    sums = values.sum(2)
    return sums.std(0) if len(sums) > 1 else sums.abs().sum(0)


def _forward(layer: _BatchNorm, *args: Any, **kwargs: Any) -> Any:
    """The layer's own forward, with only `batch_norm` replaced: a subclass may do more, such as activate."""
    with getattr(_current, "step", nullcontext()):
        return type(layer).forward(layer, *args, **kwargs)


class _Normalise(torch.autograd.Function):
    """(x - mean) / spread, where both depend on every site's x; treating them as constants is wrong."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mean: Tensor, spread: Tensor, count: float, step: SyncBatchNorm
    ) -> Tensor:
        normal = (x - mean) / spread
        ctx.save_for_backward(normal, spread)
        ctx.count, ctx.step = count, step
        return normal.clone()  # the next layer may work in place

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        normal, spread = ctx.saved_tensors
        axes = [0, *range(2, slope.dim())]
        rows = len(slope) if ctx.step.own_mean else 1
        own = torch.cat([slope.sum(axes), (slope * normal).sum(axes)]).double()
        if ctx.step.guarded:
            each = [part.reshape(*slope.shape[:2], -1) for part in (slope, slope * normal)]
            ctx.step.worth = torch.cat([_stray(part) for part in each]).cpu() * rows
        total = ctx.step.summed(own * rows).to(own.device) / rows
        plain, along = (half.float().view(spread.shape) for half in (total / ctx.count).chunk(2))
        return (slope - plain - normal * along) / spread, None, None, None, None
