"""An app's net as a site's model: every pass through it is a turn of the app's own loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from unskew.data.datasets.source import Source, borrowed
from unskew.data.samples import Batch, as_tensor
from unskew.flower.handler import Handler, Turn, misuse
from unskew.models.checks.first_run import INPUT, placement
from unskew.models.flat import BatchLoss, FlatModel
from unskew.tasks.loss import Noted

NO_SEED = -1  # for a row that is scored, and so read the same each time


def in_the_loop(outputs: Tensor, targets: Tensor) -> Tensor:
    """The `model.loss` of an app without classes. Only the app's loop has its targets, and takes the loss."""
    raise NotImplementedError("Only the app's own loop can take this loss.")


@dataclass(kw_only=True)
class Look(Turn):
    """A batch that is only scored."""

    model: LoopModel
    outputs: Tensor = field(init=False)
    targets: Any = None
    inputs: list[Any] = field(default_factory=list)  # what the net got

    def __post_init__(self) -> None:
        self._modes = [(layer, layer.training) for layer in self.model.whole.modules()]

    @property
    def classes(self) -> int:
        """0 unless the targets are whole numbers, one for each row of outputs."""
        y, shape = self.targets, self.outputs.shape
        are_labels = isinstance(y, Tensor) and y.shape == shape[:1] and not y.is_floating_point()
        return shape[1] if are_labels and len(shape) == 2 and shape[1] > 1 else 0

    def on_inputs(self, inputs: list[Any]) -> None:
        for layer, training in self._modes:  # a loop may call train() for each batch
            layer.training = training
        self.inputs = inputs

    def on_outputs(self, outputs: Tensor, targets: Any) -> Tensor:
        self.outputs, self.targets = outputs.detach(), targets
        if (classes := self.classes) and not 0 <= targets.min() <= targets.max() < classes:
            raise misuse(f"its labels must count from 0 to {classes - 1}, as the net's outputs do")
        return self.model.criterion(self.outputs, targets).requires_grad_()


@dataclass(kw_only=True)
class _Step(Look):
    """The gradient is the site's own, of the batch's sum over `divisor`. The loop sees that of its mean.

    So a term that the loop adds, or its clipping, means what it did; and without them no bit is lost.
    """

    params: Tensor
    y: Tensor
    loss: BatchLoss
    divisor: int
    out: Tensor
    lengths: list[Tensor] | None

    def on_outputs(self, outputs: Tensor, targets: Any) -> Tensor:
        model, self._scale = self.model, self.divisor / len(outputs)
        if model.has_classes and not torch.equal(targets.to(self.y), self.y):
            raise misuse(
                "its rows have other labels than when the run began; the loader's Dataset must be the same in"
                " every round (seed any random split), and each row must keep its label"
            )
        if model.has_own_loss:
            value = model.criterion(outputs, targets) / self._scale
            if isinstance(self.loss, Noted):  # the criterion gives only their mean
                self.loss.losses.append((value.detach() * self._scale).cpu().expand(len(outputs)))
        else:
            value = self.loss.value(outputs.float(), self.y, self.divisor)
        wanted = [*model.trainable, outputs]
        *grads, slope = torch.autograd.grad(value, wanted, retain_graph=True, materialize_grads=True)
        if self.lengths is not None:
            self.lengths.append(self.loss.lengths(outputs.detach().float(), slope.float()))
        for view, grad in zip(model.views(self.out), grads, strict=True):
            view.copy_(grad.to_dense())
        self._shown = [grad.to_dense() * self._scale for grad in grads]
        mean: Tensor = _WithGradient.apply(value.detach() * self._scale, self._shown, *model.trainable)
        return mean

    def on_step(self) -> None:
        for param, shown, view in zip(
            self.model.trainable, self._shown, self.model.views(self.out), strict=True
        ):
            if param.grad is None:
                raise misuse("its loop must call backward() before optimizer.step()")
            if not (change := (param.grad - shown).nan_to_num_(0.0)).any():
                continue
            if self.lengths is not None:
                raise misuse(
                    "its loop changes the gradient of the criterion, by another term, a factor or clipping,"
                    " so the guard cannot tell what one person adds; put that in the criterion, or use"
                    " MethodStrategy's weight_decay and clip"
                )
            view.add_(change, alpha=1 / self._scale)

    def on_end(self) -> None:
        pairs = zip(self.model.trainable, self.model.views(self.params), strict=True)
        if any((param.detach() - view.to(param)).nan_to_num_(0.0).any() for param, view in pairs):
            raise misuse(
                "its loop changes the weights itself, and the method's step would undo that; put the"
                " constraint in the net, with torch.nn.utils.parametrize"
            )


class _WithGradient(torch.autograd.Function):
    """A value whose gradient by the parameters is already known."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor], *params: Tensor) -> Tensor:
        ctx.grads = grads
        return value.clone()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad * slope for grad in ctx.grads)


class _ByPosition(nn.Module):
    """Takes rows [n, 2], each a position in the app's Dataset and a seed."""

    def __init__(self, net: nn.Module, look: Callable[[Tensor], Look]) -> None:
        super().__init__()
        self.net, self._look = net, look
        self._resting = [layer for layer in net.modules() if not layer.training]
        setattr(self, INPUT, torch.int64)

    def train(self, mode: bool = True) -> Self:
        """Layers that the app keeps in eval mode stay so."""
        super().train(mode)
        for layer in self._resting:
            layer.training = False
        return self

    def forward(self, rows: Tensor) -> Tensor:
        return self._look(rows).outputs


class LoopModel(FlatModel):
    """What trains is what the app's optimizer was given."""

    has_classes = has_own_loss = False  # as its first look at the rows finds

    def __init__(self, handler: Handler) -> None:
        net, self.loader, self.criterion, optimizer = handler.kept
        stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
        if stepped - {id(param) for param in net.parameters()}:
            raise misuse("its optimizer has parameters that are not the net's, which no round would carry")
        for param in net.parameters():
            param.requires_grad_(param.requires_grad and id(param) in stepped)
            param.grad = None
        super().__init__(_ByPosition(net, self.look), placement(net)[0])
        self.whole, self._handler = net, handler
        self.names = [name.removeprefix("net.") for name in self.names]

    @cached_property
    def source(self) -> Source:
        return Source("The loader's Dataset", self.loader.dataset, self.loader.dataset, is_raw=True)

    def look(self, rows: Tensor) -> Look:
        self._handler.take(turn := Look(partial(self._items, rows), len(rows), model=self))
        return turn

    def bound(
        self, params: Tensor, out: Tensor, lengths: list[Tensor] | None = None
    ) -> Callable[[Batch, Tensor, BatchLoss, int], None]:
        def fill(x: Batch, y: Tensor, loss: BatchLoss, divisor: int) -> None:
            self.write(params)
            read, self._handler.has_trained = partial(self._items, as_tensor(x)), True
            self._handler.take(
                _Step(
                    read,
                    len(y),
                    model=self,
                    loss=loss,
                    divisor=divisor,
                    lengths=lengths,
                    params=params,
                    y=y,
                    out=out,
                )
            )

        return fill

    def _items(self, rows: Tensor) -> list[Any]:
        with borrowed():
            return [self.source.item(at, None if seed == NO_SEED else seed) for at, seed in rows.tolist()]
