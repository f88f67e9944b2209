"""A model as two flat vectors: all that trains, and the buffers that training moves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from unskew.data.samples import Batch, Samples, as_tensor
from unskew.errors import BadMessage, InputError
from unskew.models.build import placement
from unskew.models.checks.size import room_for
from unskew.models.device import pick_device
from unskew.models.hub.network import HubModel, encoded
from unskew.models.trees import Trees

if TYPE_CHECKING:
    from unskew.data.raw import RawData
    from unskew.data.schema import Schema

__all__ = ["BatchLoss", "FlatModel", "FlatTrees", "pick_device"]

FAR_OUT = 3.0  # times the length of the usual row's inputs


class BatchLoss(Protocol):
    def outputs(self, model: nn.Module, x: Batch, y: Tensor) -> Tensor: ...

    def lengths(self, outputs: Tensor, slope: Tensor) -> Tensor: ...

    def value(self, logits: Tensor, y: Tensor, divisor: int) -> Tensor: ...

    def slope(self, logits: Tensor, y: Tensor, divisor: int) -> Tensor: ...


class FlatModel:
    """Both vectors are float32, whatever the model's own types, which writing restores.

    Tied weights count once. Frozen weights, their layers' buffers and masks are in neither vector.
    """

    def __init__(
        self, module: nn.Module, device: torch.device | None = None, mixed_precision: bool = False
    ) -> None:
        self.device = device or torch.device("cpu")
        self.module = module.to(self.device).train()
        self.whole = self.module  # the model to save, of which `module` may be only the part that trains
        self.train_only({name: param for name, param in module.named_parameters() if param.requires_grad})
        if not self.trainable:
            raise InputError("The model has no weights that train; check model.name and model.freeze.")
        self.norms = [layer for layer in module.modules() if isinstance(layer, _BatchNorm) and layer.training]
        self._places = _moving_buffers(module)
        self.channels_last = False  # for images; faster on a CPU, but it rounds otherwise and breaks `view`
        self.before_writing: Callable[[], None] | None = None  # called once, for a step that is paused
        self._input_dtype = placement(module)[1]
        self._autocast = mixed_precision and self.device.type == "cuda"
        self.is_dense = not self._autocast and _is_dense(module)

    def train_only(self, tensors: Mapping[str, Tensor]) -> None:
        """These make up the vector."""
        self.trainable, self.names, self.is_dense = list(tensors.values()), list(tensors), False
        self._sizes = [tensor.numel() for tensor in self.trainable]
        self.shapes = [tuple(tensor.shape) for tensor in self.trainable]

    @property
    def buffers(self) -> list[Tensor]:
        return [getattr(layer, name) for layer, name in self._places]  # a layer may rebind its buffer

    @property
    def generator(self) -> torch.Generator:
        """The one that the model's dropout draws from."""
        if self.device.type != "cuda":
            return torch.default_generator
        index = self.device.index
        return torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]

    def encode(self, schema: Schema, raw: RawData, kept: MutableMapping[str, bytes] | None = None) -> Samples:
        """The rows as `module` takes them. What is dear to work out again may be left in `kept`."""
        return encoded(self.whole, schema, raw)

    def on_columns(self, schema: Schema, raw: RawData, samples: Samples) -> tuple[nn.Module, Samples]:
        """`module` and the `samples` of `raw`, or their like whose inputs are the schema's columns."""
        if self.whole is self.module or not schema.columns:
            return self.module, samples
        return self.whole, schema.encode(raw)

    def read(self) -> tuple[Tensor, Tensor]:
        return _joined(self.trainable, self.device), self.read_buffers()

    def read_buffers(self) -> Tensor:
        return _joined(self.buffers, self.device)

    def write(self, params: Tensor, buffers: Tensor | None = None) -> nn.Module:
        for param, view in zip(self.trainable, self.views(params.to(self.device)), strict=True):
            param.data.copy_(view)
        if buffers is not None:
            self.write_buffers(buffers)
        return self.module

    def write_buffers(self, buffers: Tensor) -> None:
        self.make_way()
        own = self.buffers
        pieces = buffers.to(self.device).split([buffer.numel() for buffer in own]) if own else ()
        for (_, name), buffer, piece in zip(self._places, own, pieces, strict=True):
            view = piece.view(buffer.shape)
            view = view.clamp(min=0) if name == "running_var" else view
            buffer.data.copy_(view if buffer.is_floating_point() else view.round())

    def unaveraged(self, moved: Tensor) -> str | None:
        """The name of a buffer that has moved, and is neither a norm's mean nor a spectral norm's vector."""
        pieces = moved.split([buffer.numel() for buffer in self.buffers]) if self._places else ()
        for (layer, name), piece in zip(self._places, pieces, strict=True):
            if not (isinstance(layer, _NormBase) or name.endswith(("_u", "_v"))) and piece.any():
                return name
        return None

    def copy_buffers(self) -> list[Tensor]:
        """Exactly, and in one operation."""
        return list(torch._foreach_mul(own, 1)) if (own := [buffer.data for buffer in self.buffers]) else []

    def restore_buffers(self, copies: list[Tensor]) -> None:
        self.make_way()
        if copies:
            torch._foreach_copy_([buffer.data for buffer in self.buffers], copies)

    def make_way(self) -> None:
        if paused := self.before_writing:
            self.before_writing = None
            paused()

    def fixed(self) -> dict[str, Tensor]:
        """What is in neither vector, by its name in the state_dict. Of a hub model, only its seal."""
        if isinstance(self.whole, HubModel):
            return self.whole.seal()
        moving = {id(tensor) for tensor in (*self.trainable, *self.buffers)}
        state = self.whole.state_dict(keep_vars=True)
        return {
            name: t.detach() for name, t in state.items() if isinstance(t, Tensor) and id(t) not in moving
        }

    def write_fixed(self, tensors: Mapping[str, Tensor]) -> None:
        if isinstance(self.whole, HubModel):
            return self.whole.check_seal(tensors)
        own = self.fixed()
        if {name: t.shape for name, t in own.items()} != {name: t.shape for name, t in tensors.items()}:
            raise BadMessage("the server's model has other frozen weights than this site's")
        for name, tensor in own.items():
            tensor.copy_(tensors[name])

    def views(self, vector: Tensor) -> list[Tensor]:
        # Twice for every gradient that a site sends, so worth the care: `split` and a torch.Size cost more.
        pieces = zip(vector.split_with_sizes(self._sizes), self.shapes, strict=True)
        return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in pieces]

    def gradient(
        self, params: Tensor, x: Batch, y: Tensor, loss: BatchLoss, divisor: int, out: Tensor
    ) -> None:
        """Fill `out` with the gradient at `params` of the batch's summed loss over `divisor`."""
        self.bound(params, out)(x, y, loss, divisor)

    def bound(
        self, params: Tensor, out: Tensor, lengths: list[Tensor] | None = None
    ) -> Callable[[Batch, Tensor, BatchLoss, int], None]:
        """`gradient` for a loop that moves `params` in place. Cutting views anew costs a tenth of a step.

        Under the guard, `lengths` gets those of each batch's rows' gradients: by the weights if the model is
        dense, and else by its outputs.
        """
        if self.is_dense:
            return partial(_dense_gradient, self.views(params), self.views(out), lengths)
        return partial(self._autograd, params, out, lengths)

    def _autograd(
        self,
        params: Tensor,
        out: Tensor,
        lengths: list[Tensor] | None,
        x: Batch,
        y: Tensor,
        loss: BatchLoss,
        divisor: int,
    ) -> None:
        self.write(params)
        x = as_tensor(x).contiguous(memory_format=torch.channels_last) if self.channels_last else x
        with room_for(x):
            with (
                torch.enable_grad(),
                torch.autocast("cuda", torch.bfloat16) if self._autocast else nullcontext(),
            ):
                outputs = loss.outputs(self.module, x.to(self.device, self._input_dtype), y)
                value = loss.value(outputs.float(), y, divisor)
            wanted = self.trainable if lengths is None else [*self.trainable, outputs]
            grads = list(torch.autograd.grad(value, wanted, allow_unused=True, materialize_grads=True))
        if lengths is not None:
            lengths.append(loss.lengths(outputs.detach().float(), grads.pop().float()))
        for view, grad in zip(self.views(out), grads, strict=True):
            view.copy_(grad.to_dense())  # an embedding's may be sparse

    @contextmanager
    def batch_of(self, size: int) -> Iterator[None]:
        """A batch of one has no variance, so BatchNorm uses its running statistics for it."""
        resting = self.norms if size == 1 else []
        for layer in resting:
            layer.training = False
        try:
            yield
        finally:
            for layer in resting:
                layer.training = True


class FlatTrees(FlatModel):
    """The vector grows with the trees."""

    module: Trees

    def read(self) -> tuple[Tensor, Tensor]:
        return self.module.forest.detach(), self.read_buffers()

    def write(self, params: Tensor, buffers: Tensor | None = None) -> nn.Module:
        self.module.take(params)
        return self.module

    def fixed(self) -> dict[str, Tensor]:
        return {}


def flattened(module: nn.Module, device: torch.device, mixed_precision: bool = False) -> FlatModel:
    return FlatTrees(module) if isinstance(module, Trees) else FlatModel(module, device, mixed_precision)


def _joined(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return (
        torch.cat([t.detach().reshape(-1).float() for t in tensors])
        if tensors
        else torch.zeros(0, device=device)
    )


def _moving_buffers(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Saved buffers, less those of frozen layers and masks (booleans, or values that are not finite)."""
    saved, places = module.state_dict().keys(), []
    for path, buffer in module.named_buffers():
        owner, _, name = path.rpartition(".")
        layer = module.get_submodule(owner)
        if path in saved and layer.training and buffer.dtype != torch.bool and bool(buffer.isfinite().all()):
            places.append((layer, name))
    return places


def _is_dense(module: nn.Module) -> bool:
    """Whether it is just Flatten, Linear, ReLU, ..., Linear in float32; nothing frozen, tied or hooked."""
    layers = list(module) if type(module) is nn.Sequential else []
    expected = [nn.Flatten, *[nn.Linear, nn.ReLU] * (len(layers) // 2)][: len(layers)]
    params = list(module.parameters())
    return (
        [type(layer) for layer in layers] == expected
        and len(params) == len(layers) > 0
        and isinstance(flatten := layers[0], nn.Flatten)
        and (flatten.start_dim, flatten.end_dim) == (1, -1)
        and all(param.requires_grad and param.dtype == torch.float32 for param in params)
        and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())
    )


def _dense_gradient(
    params: list[Tensor],
    out: list[Tensor],
    lengths: list[Tensor] | None,
    x: Batch,
    y: Tensor,
    loss: BatchLoss,
    divisor: int,
) -> None:
    """Backpropagation written out: at these sizes autograd's bookkeeping costs as much as the sums."""
    inputs = [as_tensor(x).flatten(1).float()]
    for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
        inputs.append(linear(inputs[-1], weight, bias).relu_())
    slope = loss.slope(linear(inputs[-1], *params[-2:]), y, divisor)
    if lengths is not None:
        squares = [a.norm(dim=1).square_().add_(1) for a in inputs]
        # A row far out counts for less, by its inputs alone, which biases no prediction.
        slope *= (FAR_OUT**2 * squares[0].median().clamp(min=2) / squares[0]).clamp_(max=1).sqrt_()[:, None]
    for layer in reversed(range(len(inputs))):
        torch.mm(slope.T, inputs[layer], out=out[2 * layer])
        torch.sum(slope, 0, out=out[2 * layer + 1])
        if lengths is not None:
            squares[layer] *= slope.norm(dim=1).square_()
        if layer:
            slope = torch.mm(slope, params[2 * layer]).mul_(inputs[layer].sign())
    if lengths is not None:
        lengths.append(torch.stack(squares).sum(0).sqrt_())
