"""torchvision's classifiers, fitted to a job's images, and their published weights."""

from __future__ import annotations

import math
import re
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from unskew.base.settings import suggestion
from unskew.errors import InputError
from unskew.models.builtin import image_shape

_INCEPTIONS = ("googlenet", "inception_v3")
_FIXED_SIDE = 224
_MOST_GROUPS = 32
_SMALLEST_GROUP = 8  # channels; a late layer may see a single pixel, and still needs a variance


@dataclass(frozen=True)
class _FitImages:
    """Repeats a grey channel and resizes. A hook, not a wrapper, so the weights keep torchvision's names."""

    size: tuple[int, int]

    def __call__(self, _model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        images = inputs[0]
        if tuple(images.shape[2:]) != self.size:
            images = nn.functional.interpolate(images, self.size, mode="bilinear")
        return images.expand(-1, 3, -1, -1)


def classifier(name: str, input_shape: tuple[int, ...], n_classes: int, norm: str) -> nn.Module:
    """With random weights and no auxiliary heads."""
    least = _published(name).meta["min_size"]
    channels, height, width = image_shape(name, input_shape)
    if channels not in (1, 3):
        raise InputError(
            f'{name} takes grey or colour images, and these have {channels} channels; set model.name = "cnn".'
        )
    options = {"aux_logits": False, "init_weights": True} if name in _INCEPTIONS else {}
    model: nn.Module = torchvision.models.get_model(name, num_classes=n_classes, **options)
    if norm == "group":
        _use_group_norm(model, name)
    size = _working_size(name, height, width, max(least))
    if (channels, height, width) != (3, *size):
        model.register_forward_pre_hook(_FitImages(size))
    return model


def expected_scaling(name: str) -> tuple[list[float], list[float]]:
    """The mean and deviation per channel, of pixels in [0, 1], that the published weights were trained on."""
    if name in _INCEPTIONS:  # torchvision undoes ImageNet's scaling inside these two, to arrive at this
        return [0.5] * 3, [0.5] * 3
    transform = _published(name).transforms()
    return transform.mean, transform.std


def pretrained_state(name: str) -> dict[str, Tensor]:
    """From torch's cache, or else downloaded into it. Read as tensors only, so the file can run no code."""
    weights = _published(name)
    cached = Path(torch.hub.get_dir()) / "checkpoints" / weights.url.rpartition("/")[2]
    try:
        with redirect_stdout(sys.stderr):  # torch prints the address that it downloads
            state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    except Exception as error:  # torch's reader fails in many ways on a file that is not its own
        problem = f"{cached} is damaged" if cached.exists() else f"the download failed ({error})"
        raise InputError(
            f"No pretrained weights for {name}: {problem}. Fetch {weights.url} on another machine and put it "
            f"at {cached}, or set model.weights to a safetensors file of this model."
        ) from error
    # DenseNet's files date from when a layer's name could hold a dot.
    return {re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", k): v for k, v in state.items()}


def _use_group_norm(model: nn.Module, name: str) -> None:
    """GroupNorm (Wu and He 2018) looks at one row at a time, so skewed sites have no statistics to mix."""
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.BatchNorm2d)}
    if not layers:
        raise InputError(f"{name} has no BatchNorm for GroupNorm to replace; remove model.norm.")
    for path, old in layers.items():
        channels = old.num_features
        most = max(1, min(_MOST_GROUPS, channels // _SMALLEST_GROUP))
        new = nn.GroupNorm(next(n for n in range(most, 0, -1) if channels % n == 0), channels, old.eps)
        new.weight, new.bias = old.weight, old.bias
        model.set_submodule(path, new)


def _published(name: str) -> Any:
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise InputError(f"model.name: torchvision has no classifier {name!r}; {suggestion(name, known)}")
    weights = torchvision.models.get_model_weights(name)
    if name == "vit_h_14":  # its default weights are for 518 pixels
        return weights.IMAGENET1K_SWAG_LINEAR_V1
    return weights.DEFAULT


def _working_size(name: str, height: int, width: int, least: int) -> tuple[int, int]:
    """The images' own size, unless the network cannot take it."""
    if name.startswith(("vit", "maxvit")):
        return _FIXED_SIDE, _FIXED_SIDE
    # Swin lists the size it was trained at, but pads its windows to take less.
    least = 32 if name.startswith("swin") else least
    shorter = min(height, width)
    if shorter >= least:
        return height, width
    return math.ceil(height * least / shorter), math.ceil(width * least / shorter)
