"""The uplink: how a site's vectors reach the server. Each member has the site's half and the server's."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unskew.base.rng import stream
from unskew.errors import BadMessage, RunError
from unskew.protos.requests import PartReply, Trained, within
from unskew.secagg.encoding import OutOfRange
from unskew.secagg.fixed_point import Format, Words
from unskew.secagg.sum_masks import SumMasks
from unskew.strategies.plan import Plan
from unskew.strategies.state import State, Update
from unskew.sums.layouts import Layout, Maskable, Overflow
from unskew.sums.share import Draft, Influence, Share

BLOCK = 4096  # values that share one int8 scale
LARGEST = 1e30  # leaves float32 room for differences and running means of what sites send

Hold = Callable[[str, Share], None]  # keeps a site's vector ready for the sum of this purpose


@dataclass(frozen=True)
class Upload:
    """What a site has to send. The server needs `delta` times each of the `factors`."""

    site: str
    round: int
    delta: Tensor
    buffers: Tensor
    factors: Sequence[float] = (1.0,)
    influences: Sequence[Influence] = ()  # under the guard: on the delta, or on each of its rows
    buffers_worth: Tensor | None = None  # and on each buffer, unless those have their noise already

    def share(self, factors: Sequence[float] = (1.0,)) -> Share:
        """The delta times each of these, and then the buffers."""
        flat = self.delta.numpy().reshape(-1)
        parts = [flat if factor == 1 else flat * np.float32(factor) for factor in factors]
        parts += [self.buffers.numpy()] * bool(len(self.buffers))
        return Share(
            np.concatenate(parts) if len(parts) > 1 else parts[0], influence=self._influence(factors)
        )

    def _influence(self, factors: Sequence[float]) -> Influence | None:
        if not (each := self.influences):
            return None
        # Noise on two copies of one vector could be averaged.
        lengths = [own.typical * factor * math.sqrt(len(factors)) for factor in factors for own in each]
        whole = max(each, key=lambda own: own.largest)._replace(people=min(own.people for own in each))
        if len(lengths) == 1 and not len(self.buffers):
            return whole._replace(typical=np.asarray(lengths[0]))
        worth = torch.zeros_like(self.buffers) if self.buffers_worth is None else self.buffers_worth
        typical = np.repeat(np.array(lengths, np.float32), self.delta.numel() // len(each))
        return whole._replace(typical=np.concatenate([typical, worth.numpy()]))


@dataclass(frozen=True)
class Uplink(ABC):
    plan: Plan

    @abstractmethod
    def send(self, upload: Upload, hold: Hold, **counts: Any) -> Trained | Draft:
        """At a site: its reply, with these `counts` of what it did."""

    def receive(self, state: State, site: str, reply: Trained, rows: int | None = None) -> Update:
        """At the server: a checked reply. `rows` is how many deltas it holds, if not just one."""
        within(reply.round, "round", state.round + 1, state.round + 1)
        return Update(site, state.params[:0], state.buffers[:0])


class Plain(Uplink):
    """Each site's own update, whole or compressed."""

    def send(self, upload: Upload, hold: Hold, **counts: Any) -> Draft:
        layout = Compressed(self.plan, upload.round, upload.delta.shape)

        def seal(values: NDArray[np.float32]) -> Trained:
            return Trained(round=upload.round, **counts, **layout.tensors(values, upload.site))

        return Draft(upload.share(), seal)

    def receive(self, state: State, site: str, reply: Trained, rows: int | None = None) -> Update:
        update = super().receive(state, site, reply)
        shape = state.params.shape if rows is None else (rows, len(state.params))
        update.delta, update.buffers = Compressed(self.plan, state.round + 1, shape).vectors(reply)
        return update


class Held(Uplink):
    """A site keeps its vectors for the masked mean that follows the replies."""

    def send(self, upload: Upload, hold: Hold, **counts: Any) -> Trained:
        if not is_finite(torch.from_numpy((share := upload.share(upload.factors)).values)):
            raise diverged()
        hold(f"update/{upload.round}", share)
        return Trained(round=upload.round, **counts)


def uplink_for(plan: Plan) -> Uplink:
    return Held(plan) if plan.secure else Plain(plan)


@dataclass(frozen=True)
class Compressed(Layout):
    """A delta of this shape and then the buffers, in clear. int8 rounds at random, which has no bias."""

    plan: Plan
    round: int
    shape: Sequence[int]
    figures: int = 0  # further values, which travel with the buffers

    def tensors(self, values: NDArray[np.float32], site: str) -> dict[str, Any]:
        size, compression = math.prod(self.shape), self.plan.train.compression
        delta, buffers = torch.from_numpy(values[:size].reshape(self.shape)), torch.from_numpy(values[size:])
        if compression != "int8":
            return {"delta": delta if compression == "none" else delta.bfloat16(), "buffers": buffers}
        blocks, rng = _blocks(delta), stream(self.plan.seed, "rounding", self.round, site)
        scale = blocks.abs().amax(1, keepdim=True).div_(127).clamp_(min=1e-30)
        dither = torch.from_numpy(rng.random(tuple(blocks.shape), dtype=np.float32))
        levels = dither.addcdiv_(blocks, scale).floor_().clamp_(-127, 127).to(torch.int8)
        return {
            "delta": levels.view(-1)[:size].view(delta.shape),
            "scale": scale.view(-1),
            "buffers": buffers,
        }

    def vectors(self, part: PartReply) -> tuple[Tensor, Tensor]:
        delta = checked(part.delta, "delta", self.shape, _DTYPES[self.plan.train.compression])
        if delta.dtype is torch.int8:
            scale = checked(part.scale, "scale", [math.ceil(delta.numel() / BLOCK)])
            values = _blocks(delta.float()).mul_(scale[:, None]).view(-1)[: delta.numel()]
            delta = bounded(values.view(delta.shape), "delta")
        return delta, checked(part.buffers, "buffers", [self.plan.facts.n_buffers + self.figures])

    def part(self, values: NDArray[np.float32], site: str, masks: SumMasks | None) -> PartReply:
        return PartReply(**self.tensors(values, site))

    def zeros(self) -> Tensor:
        return torch.zeros(math.prod(self.shape) + self.plan.facts.n_buffers + self.figures)

    def add(self, total: Tensor, part: PartReply) -> None:
        total += torch.cat(self.vectors(part))

    def values(self, total: Tensor) -> NDArray[np.float32]:
        return total.numpy()


@dataclass(frozen=True)
class Rounded(Maskable):
    """A step's gradient in few bits, rounded at random, that can be masked."""

    bits: Format
    seed: int
    round: int

    @property
    def form(self) -> Format:
        return self.bits

    def words(self, values: NDArray[np.float32], site: str, sites: int) -> Words:
        try:
            return self.form.encode(values, stream(self.seed, "rounding", self.round, site))
        except OutOfRange:
            raise diverged() from None

    def values(self, total: Words) -> NDArray[np.float32]:
        if (vector := self.form.decode(total)) is None:
            raise Overflow
        return vector


def diverged() -> RunError:
    return RunError("Training diverged at this site.", public="its update is not finite")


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
