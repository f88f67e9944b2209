"""BatchNorm over a batch that lies across sites.

A gradient runs on a thread of its own, and pauses wherever it needs a sum over all the sites: once per layer
on the way forward, once on the way back. Only one of the two threads ever runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from unskew.errors import BadMessage
from unskew.flat import FlatModel

_current = threading.local()


class _Abandoned(Exception):
    pass


class Lockstep:
    """`buffers` starts as the global model's, and ends with the running statistics of the whole batch."""

    def __init__(self, model: FlatModel, buffers: Tensor, work: Callable[[], None]) -> None:
        for layer in model.norms:
            if "forward" not in vars(layer):
                layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
        self.buffers = buffers.to(model.device, copy=True)
        self.views = model.buffer_views(self.buffers)
        self.turn = 0
        self._totals: SimpleQueue[Tensor | None] = SimpleQueue()
        self._events: SimpleQueue[Tensor | BaseException | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)

    def start(self) -> Tensor | None:
        """Run to the first pause. Returns this site's part of the sum, or None when the work is done."""
        self._thread.start()
        return self._next()

    def resume(self, total: Tensor) -> Tensor | None:
        self.turn += 1
        self._totals.put(total)
        return self._next()

    def abandon(self) -> None:
        self._totals.put(None)
        self._thread.join()

    def _next(self) -> Tensor | None:
        if isinstance(event := self._events.get(), BaseException):
            raise event
        return event

    def _run(self, work: Callable[[], None]) -> None:
        _current.step = self
        try:
            with torch.autograd.set_multithreading_enabled(False):
                work()
        except BaseException as error:
            self._events.put(error)
        else:
            self._events.put(None)

    def summed(self, own: Tensor) -> Tensor:
        rng = torch.get_rng_state()  # simulated sites share the generator that dropout draws from
        self._events.put(own.cpu())
        if (total := self._totals.get()) is None:
            raise _Abandoned
        if total.shape != own.shape:
            raise BadMessage("the summed BatchNorm statistics are for another layer")
        torch.set_rng_state(rng)
        return total.to(own.device)


def _forward(layer: _BatchNorm, x: Tensor) -> Tensor:
    step: Lockstep | None = getattr(_current, "step", None)
    if step is None:
        return type(layer).forward(layer, x)
    axes, shape = [0, *range(2, x.dim())], [1, -1, *[1] * (x.dim() - 2)]
    var, mean = (stat.double() for stat in torch.var_mean(x.detach().float(), axes, correction=0))
    total = step.summed(torch.cat([mean.new_ones(1), mean, var + mean**2]) * (x.numel() // x.shape[1]))
    count, (mean, square) = float(total[0]), (total[1:] / total[0]).chunk(2)
    var = (square - mean**2).clamp(min=0)
    if layer.track_running_stats:
        seen = step.views[layer, "num_batches_tracked"].add_(1)
        weight = 1 / float(seen) if layer.momentum is None else layer.momentum
        step.views[layer, "running_mean"].lerp_(mean.float(), weight)
        step.views[layer, "running_var"].lerp_((var * count / max(count - 1, 1)).float(), weight)
    spread = (var + layer.eps).sqrt().float().view(shape)
    out: Tensor = _Normalise.apply(x.float(), mean.float().view(shape), spread, count, step)
    return (out * layer.weight.view(shape) + layer.bias.view(shape) if layer.affine else out).to(x.dtype)


class _Normalise(torch.autograd.Function):
    """(x - mean) / spread, where both depend on every site's x; treating them as constants is wrong."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, spread: Tensor, count: float, step: Lockstep) -> Tensor:
        normal = (x - mean) / spread
        ctx.save_for_backward(normal, spread)
        ctx.count, ctx.step = count, step
        return normal.clone()  # the next layer may work in place

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        normal, spread = ctx.saved_tensors
        axes = [0, *range(2, slope.dim())]
        total = ctx.step.summed(torch.cat([slope.sum(axes), (slope * normal).sum(axes)]).double())
        plain, along = (half.float().view(spread.shape) for half in (total / ctx.count).chunk(2))
        return (slope - plain - normal * along) / spread, None, None, None, None
