"""linear, mlp, cnn and unet. Each is a plain `nn.Sequential`, or MONAI's, so it loads without unskew."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from unskew.errors import InputError

HIDDEN = 200
_SMALLEST_SIDE = 8
_LAST_SIDE = 8  # cnn halves an image until its shorter side is at most this
_MOST_CHANNELS = 128

# Of unet
_FIRST_WIDTH, _MOST_WIDTH = 16, 256
_LEAST_SIDE = 5  # that a level may have
_MOST_LEVELS = 5
_BACKGROUND = 3.0  # its logit at the start, since most voxels are background


def linear(input_shape: tuple[int, ...], n_classes: int) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), n_classes))


def mlp(input_shape: tuple[int, ...], n_classes: int) -> nn.Sequential:
    """The "2NN" of McMahan et al. (2017)."""
    hidden = (nn.Linear(math.prod(input_shape), HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(HIDDEN, n_classes))


def cnn(input_shape: tuple[int, ...], n_classes: int, norm: str) -> nn.Sequential:
    """Blocks of 3x3 convolution and pooling (two at 32 pixels, one more per doubling), then 128 units."""
    if len(input_shape) == 4:
        return _cnn_of_volumes(input_shape, n_classes, norm)
    channels, height, width = image_shape("cnn", input_shape)
    if min(height, width) < _SMALLEST_SIDE:
        raise InputError(
            f"cnn needs images of at least {_SMALLEST_SIDE}x{_SMALLEST_SIDE} pixels, and these are "
            f'{height}x{width}; set model.name = "mlp".'
        )
    layers: list[nn.Module] = []
    blocks = 0
    while blocks < 2 or min(height, width) > _LAST_SIDE:
        filters = min(16 << blocks, _MOST_CHANNELS)
        layers += _block(channels, filters, norm)
        channels, height, width, blocks = filters, height // 2, width // 2, blocks + 1
    head = (nn.Flatten(), nn.Linear(channels * height * width, 128), nn.ReLU(), nn.Linear(128, n_classes))
    return nn.Sequential(*layers, *head)


def _cnn_of_volumes(input_shape: tuple[int, ...], n_classes: int, norm: str) -> nn.Sequential:
    """The same in three dimensions, where an axis is halved only until it is half as long as an image's."""
    (channels, *sides), blocks = input_shape, 0
    layers: list[nn.Module] = []
    while blocks < 2 or max(sides) > _LAST_SIDE // 2:
        filters, pool = (
            min(8 << blocks, _MOST_CHANNELS),
            tuple(1 + (side > _LAST_SIDE // 2) for side in sides),
        )
        layers.append(nn.Conv3d(channels, filters, 3, padding=1, bias=norm != "batch"))
        if norm != "none":
            layers.append(nn.BatchNorm3d(filters) if norm == "batch" else nn.GroupNorm(4, filters))
        layers += [nn.MaxPool3d(pool), nn.ReLU()]
        channels, sides, blocks = (
            filters,
            [side // by for side, by in zip(sides, pool, strict=True)],
            blocks + 1,
        )
    head = (nn.Flatten(), nn.Linear(channels * math.prod(sides), 128), nn.ReLU(), nn.Linear(128, n_classes))
    return nn.Sequential(*layers, *head)


def unet(input_shape: tuple[int, ...], n_classes: int) -> nn.Module:
    """Each level halves the sides that it can. Its weights load in `monai.networks.nets.UNet`."""
    from monai.networks.nets import UNet

    strides = _strides(input_shape[1:]) if len(input_shape) in (3, 4) else []
    if not strides:
        problem = f"unet needs images or volumes with an even side of {2 * _LEAST_SIDE} or more"
        raise InputError(f"{problem}, and these have the shape {list(input_shape)}.", public=problem)
    widths = [min(_FIRST_WIDTH << level, _MOST_WIDTH) for level in range(len(strides))]
    net: Any = UNet(len(input_shape) - 1, input_shape[0], n_classes, [*widths, widths[-1]], strides)
    last = [layer for layer in net.modules() if isinstance(layer, nn.ConvTranspose2d | nn.ConvTranspose3d)][
        -1
    ]
    with torch.no_grad():
        last.get_parameter("bias")[0] = _BACKGROUND
    module: nn.Module = net
    return module


def _strides(sides: tuple[int, ...]) -> list[tuple[int, ...]]:
    strides: list[tuple[int, ...]] = []
    while len(strides) < _MOST_LEVELS:
        step = tuple(2 if side % 2 == 0 and side >= 2 * _LEAST_SIDE else 1 for side in sides)
        if 2 not in step:
            break
        strides.append(step)
        sides = tuple(side // by for side, by in zip(sides, step, strict=True))
    return strides


def usual(input_shape: tuple[int, ...]) -> str:
    """What `auto` takes where it tries nothing."""
    return "cnn" if len(input_shape) in (3, 4) and min(input_shape[1:]) >= _SMALLEST_SIDE else "mlp"


def image_shape(model_name: str, input_shape: tuple[int, ...]) -> tuple[int, int, int]:
    """(channels, height, width), or a refusal when the data is not images."""
    if len(input_shape) != 3:
        message = f'{model_name} needs images [C, H, W], and this data is not; set model.name = "mlp".'
        raise InputError(message, public=message)
    return input_shape[0], input_shape[1], input_shape[2]


def _block(channels: int, filters: int, norm: str) -> list[nn.Module]:
    # A bias in front of BatchNorm has no effect, and a gradient that is pure rounding noise.
    layers: list[nn.Module] = [nn.Conv2d(channels, filters, 3, padding=1, bias=norm != "batch")]
    if norm == "batch":
        layers.append(nn.BatchNorm2d(filters))
    elif norm == "group":
        layers.append(nn.GroupNorm(4, filters))
    return [*layers, nn.MaxPool2d(2), nn.ReLU()]  # ReLU commutes with the pool, and costs less after it
