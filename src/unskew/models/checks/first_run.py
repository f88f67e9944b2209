"""The first batch through a user's model: it sizes lazy layers, and shows how the model must be called."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unskew.base.wording import counted
from unskew.errors import InputError
from unskew.models.factory import OtherWidth, described, refusal

HEAD = "_unskew_head"  # on a user's model: the name of the linear layer that ran last
INPUT = "_unskew_input"  # and the type that it takes, if that is not its weights'

RAW_HINT = "If it takes arrays as they are stored, such as signals or token ids, set data.raw = true"


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where, and in which type, the model takes its input."""
    first = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    return first.device, getattr(model, INPUT, first.dtype)


def made_up_batch(model: nn.Module, shape: tuple[int, ...]) -> Tensor:
    device, dtype = placement(model)
    return torch.ones((2, *shape), device=device, dtype=dtype)


def first_run(
    model: nn.Module, name: str, shape: tuple[int, ...], width: int | None, dtype: str | None
) -> None:
    """`dtype` is the samples' own under `data.raw`. With no `width`, outputs may have any shape."""
    hooks = [
        layer.register_forward_hook(lambda *_, path=path: setattr(model, HEAD, path))
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    with torch.no_grad():
        batch, outputs = _accepted(model.eval(), name, shape, dtype)
        if problem := misshapen(outputs, 2, width):
            raise refusal(name, problem, OtherWidth if isinstance(outputs, Tensor) else InputError)
        for hook in hooks:
            hook.remove()
        if batch.dtype != placement(model)[1]:
            setattr(model, INPUT, batch.dtype)
        buffers = [buffer.clone() for buffer in model.buffers()]
        _mend_single_rows(model, batch, outputs)
        for buffer, before in zip(model.buffers(), buffers, strict=False):
            with suppress(RuntimeError):  # a cache may have changed its size
                buffer.copy_(before)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise refusal(name, "has no parameter to train; leave requires_grad on for at least one")


def misshapen(outputs: object, rows: int, width: int | None) -> str | None:
    if not isinstance(outputs, Tensor):
        kind = "tuple" if isinstance(outputs, tuple) else type(outputs).__name__
        return f"gives {kind}; its forward must return one tensor of logits"
    if width is None:
        is_by_row = outputs.shape[:1] == (rows,)
        return (
            None if is_by_row else f"gives shape {list(outputs.shape)}, whose first axis must count the rows"
        )
    if outputs.shape != (rows, width):
        wanted = f"{[rows, width]}, a logit per class"
        return f"gives shape {list(outputs.shape)} for {counted(rows, 'row')}; it must give {wanted}"
    return None


def _accepted(
    model: nn.Module, name: str, shape: tuple[int, ...], dtype: str | None
) -> tuple[Tensor, Tensor]:
    """A batch that the model takes, and its outputs. As a token, 0 is often padding, so ones come first."""
    device, own = placement(model)
    stored = getattr(torch, dtype) if dtype else own
    choices = [(1, stored), (0, stored)] if dtype else [(0, own)]
    choices += [(1, own)] if stored != own and stored.is_floating_point else []  # NumPy's usual float64
    errors = []
    for value, kind in choices:
        try:
            batch = torch.full((2, *shape), value, device=device, dtype=kind)
            return batch, model(batch.clone())
        except (Exception, SystemExit) as error:
            errors.append(error)
    hint = _hint(errors[0], dtype)
    problem = f"failed on a batch of shape {[2, *shape]}: {described(errors[0])}. {hint}"
    raise refusal(name, problem) from errors[0]


def _hint(error: BaseException, dtype: str | None) -> str:
    if isinstance(error, TypeError) and "required positional" in str(error):
        return "Its forward must take one tensor; a mask can be worked out from that"
    if re.search("CUDA|NVIDIA|same device", str(error)):
        return "Leave devices to unskew: remove .cuda() and .to(...), and make new tensors on x.device"
    if not isinstance(error, RuntimeError | IndexError | ValueError | AssertionError):
        return "Mend that and run the command again"
    return f"Under data.raw it gets {dtype}, as stored" if dtype else RAW_HINT


@dataclass
class _SingleRows:
    """Stands in for a `forward` that loses a batch of one, as `squeeze()` does. An object, for deepcopy."""

    forward: Callable[[Tensor], Tensor]
    needs_company: bool  # whether it fails, and doesn't merely drop the axis

    def __call__(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or (self.needs_company and len(x) == 1):
            return self.forward(torch.cat([x, x[:1]]))[:-1]
        return self.forward(x).reshape(len(x), -1) if len(x) == 1 else self.forward(x)


def _mend_single_rows(model: nn.Module, batch: Tensor, outputs: Tensor) -> None:
    """Every run meets a batch of one sooner or later. A copy of the row will do if rows don't interact."""
    with suppress(Exception):
        alone = model(batch[:1].clone())
        if alone.shape == outputs[:1].shape:
            return
        if outputs.ndim == 2 and alone.numel() == outputs.shape[1]:
            model.forward = _SingleRows(model.forward, needs_company=False)
            return
    with suppress(Exception):
        other = torch.cat([batch[:1], torch.where(batch[:1] == 0, 1, 0).to(batch.dtype)])
        if torch.allclose(model(other)[0], outputs[0], atol=1e-5):
            model.forward = _SingleRows(model.forward, needs_company=True)
