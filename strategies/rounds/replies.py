"""The format of an update on the wire, and the checks it passes before any rule sees it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from unskew.errors import BadMessage
from unskew.protos.payload import Payload

BLOCK = 4096  # values that share one int8 scale
LARGEST = 1e30  # leaves float32 room for differences and running means of what sites send


def pack(
    rows: torch.Tensor, compression: str, rng: np.random.Generator | None = None
) -> dict[str, torch.Tensor]:
    """int8 rounds at random, so that it is right on average."""
    if compression != "int8":
        return {"delta": rows.bfloat16() if compression == "bfloat16" else rows}
    assert rng is not None
    blocks = _blocks(rows)
    scale = blocks.abs().amax(1, keepdim=True).div_(127).clamp_(min=1e-30)
    dither = torch.from_numpy(rng.random(tuple(blocks.shape), dtype=np.float32))
    levels = dither.addcdiv_(blocks, scale).floor_().clamp_(-127, 127).to(torch.int8)
    return {"delta": levels.view(-1)[: rows.numel()].view(rows.shape), "scale": scale.view(-1)}


def unpack(reply: Payload, shape: Sequence[int], compression: str) -> torch.Tensor:
    if compression != "int8":
        dtype = torch.bfloat16 if compression == "bfloat16" else torch.float32
        return tensor(reply, "delta", shape, dtype)
    levels = tensor(reply, "delta", shape, torch.int8)
    scale = tensor(reply, "scale", [math.ceil(levels.numel() / BLOCK)])
    values = _blocks(levels.float()).mul_(scale[:, None]).view(-1)[: levels.numel()].view(levels.shape)
    return bounded(values, "delta")


def _blocks(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(values.reshape(-1), (0, -values.numel() % BLOCK)).view(-1, BLOCK)


def tensor(
    reply: Payload, key: str, shape: Sequence[int], dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """A tensor of this shape and type. Floats come back bounded, and bfloat16 as float32."""
    found = reply.tensors.get(key)
    if found is None:
        raise BadMessage(f"it has no {key}")
    if found.dtype != dtype or found.shape != tuple(shape):
        got = f"{found.dtype} {list(found.shape)[:4]}"
        raise BadMessage(f"its {key} is {got}, not {dtype} {list(shape)}".replace("torch.", ""))
    if not dtype.is_floating_point:
        return found
    return bounded(found.float() if dtype == torch.bfloat16 else found, key)


def bounded(values: torch.Tensor, key: str) -> torch.Tensor:
    """Refuse NaN and infinity, and cut finite values down to LARGEST. The usual case costs one pass."""
    flat = values if values.ndim == 1 else values.reshape(-1)
    if not flat.numel() or flat.dot(flat).item() <= LARGEST**2:
        return values
    if not values.isfinite().all():
        raise BadMessage(f"its {key} is not finite")
    return values.clamp(-LARGEST, LARGEST)


def is_finite(values: torch.Tensor) -> bool:
    """Ten times quicker than isfinite; values so large that their sum overflows count as infinite."""
    return math.isfinite(values.sum().item())


def whole(value: object, key: str, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise BadMessage(f"its {key} is not a whole number from {low} to {high}")
    return value


def wholes(values: object, key: str, highs: Sequence[int], low: int = 0) -> list[int]:
    if not isinstance(values, list) or len(values) != len(highs):
        raise BadMessage(f"its {key} is not a list of {len(highs)} numbers")
    return [whole(value, key, low, high) for value, high in zip(values, highs, strict=True)]


def real(value: object, key: str, low: float, high: float) -> float:
    if not isinstance(value, int | float) or not low <= value <= high:
        raise BadMessage(f"its {key} is not a number from {low:g} to {high:g}")
    return float(value)
