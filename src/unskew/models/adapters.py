"""Low-rank adapters (LoRA, Hu et al. 2022), through peft. Stored models hold them merged."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unskew.errors import InputError

_ADAPTED = "_unskew_adapted"  # on a model: the names of the layers that `add_adapters` wrapped
_QUERY_OR_VALUE = re.compile(r"(q|v|query|value)(_proj|_lin)?|W?qkv(_proj)?|c_attn|query_key_value")


def add_adapters(
    model: nn.Module, head: nn.Module, rank: int, batch: Tensor, *, first_block: bool = True
) -> None:
    """To attention's queries and values; failing those, to every linear or convolutional layer but `head`.

    `batch` shows which layers are really called.
    """
    from peft import LoraConfig, inject_adapter_in_model

    called = _called(model, head, batch)
    names = [name for name in called if _QUERY_OR_VALUE.fullmatch(name.rpartition(".")[2])] or called
    if not names:
        raise InputError("model.lora adapts the layers before the last, and this model has none; remove it.")
    if not first_block and (block := re.match(r".*?\.\d+\.", names[0])):
        names = [name for name in names if not name.startswith(block[0])] or names
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, names)))
    with warnings.catch_warnings(action="ignore"):  # that it has noticed GPT-2's transposed weights
        inject_adapter_in_model(config, model)
    setattr(model, _ADAPTED, names)


def _called(model: nn.Module, head: nn.Module, batch: Tensor) -> list[str]:
    layers = {name: layer for name, layer in model.named_modules() if layer is not head and _adaptable(layer)}
    seen: set[nn.Module] = set()
    hooks = [layer.register_forward_pre_hook(lambda own, _: seen.add(own)) for layer in layers.values()]
    model.eval()(batch)
    for hook in hooks:
        hook.remove()
    return [name for name, layer in layers.items() if layer in seen]


def _adaptable(layer: nn.Module) -> bool:
    """Not a subclass, whose forward may treat the weight in a way that merging would not keep."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and type(layer).__module__.startswith("torch."):
        return layer.groups == 1 and set(layer.dilation) == {1}
    return type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"  # GPT-2's linear layer


@contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model has its plain layers and names, with the adapters' effect in their weights."""
    adapters: dict[str, Any] = {name: model.get_submodule(name) for name in getattr(model, _ADAPTED, ())}
    before = {}
    with torch.no_grad():
        for name, adapter in adapters.items():
            layer, change = adapter.get_base_layer(), adapter.get_delta_weight("default")
            if change.any():  # or weights that are loaded meanwhile would be lost
                before[layer], layer.weight.data = layer.weight.data, layer.weight + change.to(layer.weight)
            model.set_submodule(name, layer)
    try:
        yield
    finally:
        for layer, weight in before.items():
            layer.weight.data = weight
        for name, adapter in adapters.items():
            model.set_submodule(name, adapter)
