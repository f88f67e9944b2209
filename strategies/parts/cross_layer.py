"""InCo's arithmetic: which layers pair up, and how a deep one's update is bent towards a shallow one's."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]  # of the parameters that train, in the flat vector's order

EPS = 1e-7
MOST_PULL = 5.0
_LATER_CONVOLUTION = re.compile(r"(.+)\.[1-9]\d*\.conv\d\.weight")
_SECOND_NORM = re.compile(r"(.+\.(?:ln_|\d+\.norm))2\.weight")  # not DenseNet's denselayer1.norm2


def pairs(shapes: Shapes) -> Iterator[tuple[str, str]]:
    """Each layer that is rewritten, and its anchor. The names are those of torchvision and timm."""
    for name, shape in shapes.items():
        if (found := _LATER_CONVOLUTION.fullmatch(name)) and shape[2:] == (3, 3):
            anchor = f"{found[1]}.0.conv2.weight"
        elif (found := _SECOND_NORM.fullmatch(name)) and len(shape) == 1:
            anchor = f"{found[1]}1.weight"
        else:
            continue
        if shapes.get(anchor) == shape:
            yield name, anchor


def rewrite(delta: Tensor, shapes: Shapes, bound: float) -> None:
    """In place: each 3x3 kernel by itself, or a norm layer's whole vector of scales."""
    layers = dict(zip(shapes, delta.split([math.prod(shape) for shape in shapes.values()]), strict=True))
    for name, anchor in pairs(shapes):
        width = 9 if len(shapes[name]) == 4 else shapes[name][0]
        own = layers[name].view(-1, width)
        own.copy_(bent(own, layers[anchor].view(-1, width)).clamp_(-bound, bound))


def bent(own: Tensor, anchor: Tensor) -> Tensor:
    """Row by row. The anchor is added whether or not the two conflict, as in the authors' code."""
    length, reach = own.norm(dim=1, keepdim=True), anchor.norm(dim=1, keepdim=True)
    pull = (torch.linalg.vecdot(own, anchor)[:, None].abs() / (reach**2 + EPS)).clamp(max=MOST_PULL)
    turned = own / (length + EPS) + pull * anchor / (reach + EPS)
    return torch.mul(turned, (length + reach) / 2)
