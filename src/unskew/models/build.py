"""From a job's [model] section to a network with fresh weights."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from unskew.base.rng import seed_for
from unskew.errors import InputError
from unskew.models import builtin
from unskew.models.factory import call_factory, described, refusal
from unskew.models.spec import ModelSpec

_HEAD = "_unskew_head"  # on a user's model: the name of the linear layer that ran last


def build_model(
    spec: ModelSpec,
    input_shape: Sequence[int],
    n_classes: int,
    seed: int,
    *,
    allow: Sequence[str] = (),
    folder: Path | None = None,
) -> nn.Module:
    """A model from [n, *input_shape] to logits [n, n_classes], in training mode.

    Its weights depend on `seed` alone, and torch's global generator is left as it was. `spec.weights` is
    not read. A module:factory is built only if `allow` names it, and is looked for in `folder` first.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_for(seed, "model"))
        model = _construct(spec, tuple(input_shape), n_classes, allow, folder)
    if spec.freeze == "backbone":
        _freeze_backbone(model, spec.name)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and _is_frozen(layer, spec):
            layer.train = _StayInEval(layer)  # type: ignore[method-assign,assignment]
    return model.train()


def last_linear(model: nn.Module) -> nn.Linear | None:
    """The layer that gives the logits, or None for a model without a linear layer."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    return layers.get(getattr(model, _HEAD, next(reversed(layers), "")))


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where, and in which float type, the model takes its input."""
    first = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    return first.device, first.dtype


def _construct(
    spec: ModelSpec, shape: tuple[int, ...], n_classes: int, allow: Sequence[str], folder: Path | None
) -> nn.Module:
    if spec.is_factory:
        model = call_factory(spec.name, shape, n_classes, allow, folder)
        _try_out(model, spec.name, shape, n_classes)
        return model
    if spec.is_torchvision:
        from unskew.models.zoo import classifier  # torchvision takes seconds to import

        return classifier(spec.name, shape, n_classes, spec.norm)
    if spec.name == "cnn":
        return builtin.cnn(shape, n_classes, spec.norm)
    return builtin.mlp(shape, n_classes) if spec.name == "mlp" else builtin.linear(shape, n_classes)


def _try_out(model: nn.Module, name: str, shape: tuple[int, ...], n_classes: int) -> None:
    """Run a user's model once: that checks it, sizes its lazy layers and shows which linear layer is last."""
    hooks = [
        layer.register_forward_hook(lambda *_, path=path: setattr(model, _HEAD, path))
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    device, dtype = placement(model)
    try:
        with torch.no_grad():
            logits = model.eval()(torch.zeros(2, *shape, device=device, dtype=dtype))
    except Exception as error:
        raise refusal(name, f"failed on a batch of shape {[2, *shape]}: {described(error)}") from error
    for hook in hooks:
        hook.remove()
    if not isinstance(logits, Tensor):
        raise refusal(name, f"gives {type(logits).__name__}; its forward must return one tensor of logits")
    if logits.shape != (2, n_classes):
        raise refusal(
            name,
            f"gives shape {list(logits.shape)} for 2 rows; it must give {[2, n_classes]}, a logit per class",
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise refusal(name, "has no parameter to train; leave requires_grad on for at least one")


def _freeze_backbone(model: nn.Module, name: str) -> None:
    head = last_linear(model)
    if head is None:
        raise InputError(f"model.freeze trains only the last linear layer, and {name} has none; remove it.")
    model.requires_grad_(False)
    head.requires_grad_(True)


def _is_frozen(layer: _BatchNorm, spec: ModelSpec) -> bool:
    if layer.affine:
        return not any(parameter.requires_grad for parameter in layer.parameters())
    return spec.freeze == "backbone"


class _StayInEval:
    """Stands in for a frozen BatchNorm's `train`. An object, not a closure, so that deepcopy rebinds it."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __call__(self, mode: bool = True) -> nn.Module:
        self.layer.training = False
        return self.layer
