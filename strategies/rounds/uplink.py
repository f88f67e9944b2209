"""The uplink: how a site's vectors reach the server. Each member has the site's half and the server's."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from unskew.base.rng import stream
from unskew.errors import BadMessage, RunError
from unskew.protos.census_pb2 import Contribution
from unskew.protos.requests import Trained, within
from unskew.secagg.encoding import OutOfRange
from unskew.secagg.fixed_point import Format
from unskew.secagg.step_masks import StepMasks
from unskew.strategies.plan import Plan
from unskew.strategies.rounds.exchange import Exchange
from unskew.strategies.state import State, Update

BLOCK = 4096  # values that share one int8 scale
LARGEST = 1e30  # leaves float32 room for differences and running means of what sites send

Hold = Callable[[str, np.ndarray], None]  # keeps a site's vector ready for the private sum of this purpose


@dataclass(frozen=True)
class Upload:
    """What a site has to send. The server needs `delta` times each of the `factors`."""

    site: str
    round: int
    delta: Tensor
    buffers: Tensor
    factors: Sequence[float] = (1.0,)


@dataclass(frozen=True)
class Uplink(ABC):
    plan: Plan
    hides: ClassVar[bool]  # whether the server gets only the updates' mean

    @abstractmethod
    def send(self, upload: Upload, hold: Hold) -> dict[str, Tensor]:
        """At a site: the tensors of its reply."""

    def receive(self, state: State, site: str, reply: Trained, rows: int | None = None) -> Update:
        """At the server: a checked reply. `rows` is how many deltas it holds, if not just one."""
        within(reply.round, "round", state.round + 1, state.round + 1)
        return Update(site, state.params[:0], state.buffers[:0])


class Plain(Uplink):
    """Each site's own update, whole or compressed. int8 rounds at random, so that it is right on average."""

    hides = False

    def send(self, upload: Upload, hold: Hold) -> dict[str, Tensor]:
        delta, compression = upload.delta, self.plan.train.compression
        if compression != "int8":
            return {"delta": delta if compression == "none" else delta.bfloat16(), "buffers": upload.buffers}
        blocks, rng = _blocks(delta), stream(self.plan.seed, "rounding", upload.round, upload.site)
        scale = blocks.abs().amax(1, keepdim=True).div_(127).clamp_(min=1e-30)
        dither = torch.from_numpy(rng.random(tuple(blocks.shape), dtype=np.float32))
        levels = dither.addcdiv_(blocks, scale).floor_().clamp_(-127, 127).to(torch.int8)
        levels = levels.view(-1)[: delta.numel()].view(delta.shape)
        return {"delta": levels, "scale": scale.view(-1), "buffers": upload.buffers}

    def receive(self, state: State, site: str, reply: Trained, rows: int | None = None) -> Update:
        update, dtype = super().receive(state, site, reply), _DTYPES[self.plan.train.compression]
        shape = state.params.shape if rows is None else (rows, len(state.params))
        update.delta = delta = checked(reply.delta, "delta", shape, dtype)
        if dtype is torch.int8:
            scale = checked(reply.scale, "scale", [math.ceil(delta.numel() / BLOCK)])
            values = _blocks(delta.float()).mul_(scale[:, None]).view(-1)[: delta.numel()]
            update.delta = bounded(values.view(shape), "delta")
        update.buffers = checked(reply.buffers, "buffers", state.buffers.shape)
        return update


class Masked(Uplink):
    """A site keeps its vectors, and adds them to a private sum that follows the replies."""

    hides = True

    def send(self, upload: Upload, hold: Hold) -> dict[str, Tensor]:
        vector = torch.cat([*(upload.delta * factor for factor in upload.factors), upload.buffers])
        if not is_finite(vector):
            raise RunError("Training diverged at this site.", public="its update is not finite")
        hold(f"update/{upload.round}", vector.numpy())
        return {}

    @staticmethod
    def mean(
        state: State, exchange: Exchange, weights: Mapping[str, float], vectors: int = 1
    ) -> tuple[list[str], list[Tensor]]:
        """Who is in the mean, and its parameter-sized vectors, then its buffers."""
        sizes = [*[len(state.params)] * vectors, len(state.buffers)]
        mean, roster = exchange.private_mean(f"update/{state.round + 1}", weights, sum(sizes))
        return list(roster), list(torch.from_numpy(mean).float().split(sizes))


def masked_contribution(upload: Upload, form: Format, masks: StepMasks, seed: int) -> bytes:
    """A summed step needs no sum to follow it: the masked, compressed vector is the reply."""
    rng = stream(seed, "rounding", upload.round, upload.site)
    try:
        words = form.encode(torch.cat([upload.delta, upload.buffers]).numpy(), rng)
    except OutOfRange:
        raise RunError("Training diverged at this site.", public="its update is not finite") from None
    masks.mask_gradient(words)
    return Contribution(masked=form.pack(words)).SerializeToString()


def uplink_for(plan: Plan) -> Uplink:
    return Masked(plan) if plan.secure else Plain(plan)


_DTYPES = {"none": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


def _blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values.reshape(-1), (0, -values.numel() % BLOCK)).view(-1, BLOCK)


def checked(
    found: Tensor | None, key: str, shape: Sequence[int], dtype: torch.dtype = torch.float32
) -> Tensor:
    """A tensor of this shape and type. Floats come back bounded, and bfloat16 as float32."""
    if found is None:
        raise BadMessage(f"it has no {key}")
    if found.dtype != dtype or found.shape != tuple(shape):
        got = f"{found.dtype} {list(found.shape)[:4]}"
        raise BadMessage(f"its {key} is {got}, not {dtype} {list(shape)}".replace("torch.", ""))
    if not dtype.is_floating_point:
        return found
    return bounded(found.float() if dtype == torch.bfloat16 else found, key)


def bounded(values: Tensor, key: str) -> Tensor:
    """Refuse NaN and infinity, and cut finite values down to LARGEST. The usual case costs one pass."""
    flat = values if values.ndim == 1 else values.reshape(-1)
    if not flat.numel() or flat.dot(flat).item() <= LARGEST**2:
        return values
    if not values.isfinite().all():
        raise BadMessage(f"its {key} is not finite")
    return values.clamp(-LARGEST, LARGEST)


def is_finite(values: Tensor) -> bool:
    """Ten times quicker than isfinite; values so large that their sum overflows count as infinite."""
    return math.isfinite(values.sum().item())
