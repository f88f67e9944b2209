"""From a job's [model] section to a network with fresh weights."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from unskew.base.rng import seed_for
from unskew.errors import InputError
from unskew.models import builtin
from unskew.models.adapters import add_adapters
from unskew.models.checks.first_run import HEAD, first_run, made_up_batch, placement
from unskew.models.checks.size import TO_PREDICT, MemoryBudget
from unskew.models.extras import require_extras
from unskew.models.factory import call_factory, refuse_uncalled
from unskew.models.hub.files import locate
from unskew.models.hub.loading import open_model
from unskew.models.scattering import scattering
from unskew.models.spec import ModelSpec
from unskew.models.trees import Trees

if TYPE_CHECKING:
    from unskew.models.hub.causal import CausalModel

__all__ = ["build_model", "last_linear", "placement"]


def build_model(
    spec: ModelSpec,
    input_shape: Sequence[int],
    n_classes: int,
    seed: int,
    *,
    allow: Sequence[str] = (),
    folder: Path | None = None,
    dtype: str | None = None,
    copies: int = TO_PREDICT,
) -> nn.Module:
    """A model from [n, *input_shape] to logits [n, n_classes], in training mode.

    Its weights depend on `seed` alone, and torch's global generator is left as it was. `spec.weights` is
    not read. A module:factory or a hub model is built only if `allow` names it, and is looked for in
    `folder` first.
    `dtype` is the schema's. A model is refused unless it fits in memory with `copies` of what it trains.
    """
    shape = tuple(input_shape)
    require_extras(spec)
    allowance = MemoryBudget(spec, shape, copies)
    with torch.random.fork_rng(devices=[]), allowance.building():
        torch.default_generator.manual_seed(seed_for(seed, "model"))
        model = _construct(spec, shape, n_classes, allow, folder)
        if spec.is_factory and copies:
            refuse_uncalled(model, spec)
        if spec.is_factory and not spec.step:
            first_run(model, spec.name, shape, None if spec.any_outputs else n_classes, dtype)
        _choose_what_trains(model, spec, shape)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and _is_frozen(layer, spec):
            layer.train = _StayInEval(layer)  # type: ignore[method-assign,assignment]
    allowance.check(model)
    return model.train()


def last_linear(model: nn.Module) -> nn.Linear | None:
    """The layer that gives the logits, or None for a model without a linear layer."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    return layers.get(getattr(model, HEAD, next(reversed(layers), "")))


def _construct(
    spec: ModelSpec, shape: tuple[int, ...], n_classes: int, allow: Sequence[str], folder: Path | None
) -> nn.Module:
    if spec.hub:
        return open_model(spec, locate(spec, allow, folder), shape, n_classes)
    if spec.is_factory:
        return call_factory(spec.name, shape, n_classes, allow, folder)
    if spec.is_torchvision:
        from unskew.models.zoo import classifier  # torchvision takes seconds to import

        return classifier(spec.name, shape, n_classes, spec.norm)
    if spec.name == "scattering":
        return scattering(shape, n_classes)
    if spec.name == "unet":
        return builtin.unet(shape, n_classes)
    if spec.name == "trees":
        return Trees(shape, n_classes)
    if (name := builtin.usual(shape) if spec.name == "auto" else spec.name) == "cnn":
        return builtin.cnn(shape, n_classes, spec.norm)
    return builtin.mlp(shape, n_classes) if name == "mlp" else builtin.linear(shape, n_classes)


def _choose_what_trains(model: nn.Module, spec: ModelSpec, shape: tuple[int, ...]) -> None:
    if spec.generates:
        return cast("CausalModel", model).adapt(spec.lora or 0)
    if spec.hub and len(shape) == 1 and not spec.train_embeddings:
        for layer in model.modules():
            if isinstance(layer, nn.Embedding):
                layer.requires_grad_(False)
    if spec.freeze == "none" and not spec.lora:
        return
    if (head := last_linear(model)) is None:
        what = "lora trains adapters and" if spec.lora else "freeze trains only"
        raise InputError(f"model.{what} the last linear layer, and {spec.name} has none; remove it.")
    model.requires_grad_(False)
    if spec.lora:
        add_adapters(model, head, spec.lora, made_up_batch(model, shape))
    head.requires_grad_(True)


def _is_frozen(layer: _BatchNorm, spec: ModelSpec) -> bool:
    if spec.norm == "frozen":
        return True
    if layer.affine:
        return not any(parameter.requires_grad for parameter in layer.parameters())
    return spec.freeze == "backbone" or bool(spec.lora)


class _StayInEval:
    """Stands in for a frozen BatchNorm's `train`. An object, not a closure, so that deepcopy rebinds it."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer

    def __call__(self, mode: bool = True) -> nn.Module:
        self.layer.training = False
        return self.layer
