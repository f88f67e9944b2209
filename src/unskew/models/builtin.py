"""linear, mlp and cnn. Each is a plain `nn.Sequential`, so its weights load without unskew."""

from __future__ import annotations

import math

from torch import nn

from unskew.errors import InputError

HIDDEN = 200
_SMALLEST_SIDE = 8
_LAST_SIDE = 8  # cnn halves an image until its shorter side is at most this
_MOST_CHANNELS = 128


def linear(input_shape: tuple[int, ...], n_classes: int) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), n_classes))


def mlp(input_shape: tuple[int, ...], n_classes: int) -> nn.Sequential:
    """The "2NN" of McMahan et al. (2017)."""
    hidden = (nn.Linear(math.prod(input_shape), HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(HIDDEN, n_classes))


def cnn(input_shape: tuple[int, ...], n_classes: int, norm: str) -> nn.Sequential:
    """Blocks of 3x3 convolution and pooling (two at 32 pixels, one more per doubling), then 128 units."""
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


def usual(input_shape: tuple[int, ...]) -> str:
    """What `auto` takes where it tries nothing."""
    return "cnn" if len(input_shape) == 3 and min(input_shape[1:]) >= _SMALLEST_SIDE else "mlp"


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
