"""A linear layer on fixed wavelet features (scattering, Bruna and Mallat 2013).

Few weights train, so it bears the noise of differential privacy better than a network that learns its
features (Tramèr and Boneh 2021). Here one bank of filters serves both scales, on a halved image.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d

from unskew.errors import InputError
from unskew.models.builtin import image_shape

_ANGLES, _REACH = 8, 3
_MAPS = (1 + _ANGLES) ** 2  # for each colour: the image, two scales of edges, and the edges of edges
_LARGEST_SIDE = 32  # a larger image is shrunk to at most this


def _morlets() -> Tensor:
    """[2 * angles, 1, 7, 7]: the real parts and then the imaginary ones, each with a mean of zero."""
    y, x = torch.meshgrid(*[torch.arange(-_REACH, _REACH + 1.0, dtype=torch.float64)] * 2, indexing="ij")
    angles = torch.arange(_ANGLES, dtype=torch.float64).view(-1, 1, 1) * math.pi / _ANGLES
    along, across = x * angles.cos() + y * angles.sin(), y * angles.cos() - x * angles.sin()
    envelope = (-(along**2 + (across / 2) ** 2) / (2 * 0.8**2)).exp()
    envelope /= envelope.sum((1, 2), keepdim=True)
    waves = torch.cat([envelope * wave(0.75 * math.pi * along) for wave in (torch.cos, torch.sin)])
    return (waves - envelope.repeat(2, 1, 1) * waves.sum((1, 2), keepdim=True))[:, None].float()


class Scattering(nn.Module):
    """[n, C, H, W] to [n, 81 C, H / 4, W / 4], after shrinking by `shrink`."""

    bank: Tensor

    def __init__(self, shrink: int) -> None:
        super().__init__()
        self.shrink = shrink
        self.register_buffer("bank", _morlets(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        colours = avg_pool2d(images, self.shrink).flatten(0, 1)[:, None]
        half = avg_pool2d(torch.cat([colours, self._edges(colours)], 1), 2)
        coarse = self._edges(half.flatten(0, 1)[:, None]).reshape(-1, _MAPS - 1 - _ANGLES, *half.shape[2:])
        maps = avg_pool2d(torch.cat([half, coarse], 1), 4, 2, 1, count_include_pad=False)
        return maps.reshape(-1, images.shape[1] * _MAPS, *maps.shape[2:])

    def _edges(self, maps: Tensor) -> Tensor:
        padded = nn.functional.pad(maps, [_REACH] * 4, mode="replicate")
        real, imaginary = conv2d(padded, self.bank).square().chunk(2, 1)
        return (real + imaginary).sqrt()


def scattering(input_shape: tuple[int, ...], n_classes: int) -> nn.Sequential:
    channels, height, width = image_shape("scattering", input_shape)
    shrink = math.ceil(max(height, width) / _LARGEST_SIDE)
    if min(height, width) < 8 * shrink:
        raise InputError(f'scattering cannot take images of {height}x{width} pixels; set model.name = "mlp".')
    features = channels * _MAPS * (height // shrink // 4) * (width // shrink // 4)
    norm = nn.GroupNorm(channels * _MAPS // 3, channels * _MAPS, affine=False)
    return nn.Sequential(Scattering(shrink), norm, nn.Flatten(), nn.Linear(features, n_classes))
