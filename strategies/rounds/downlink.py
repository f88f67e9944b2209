"""The downlink of large steps: the server sends each step in four bits a weight, and not the model.

The server trains on the model exactly as the sites rebuild it. What rounding leaves out of one step is added
to the next (error feedback). A site that lacks the model that the steps start from is sent the whole.
"""

from __future__ import annotations

import hashlib
import math
from collections import deque
from collections.abc import Iterable, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unskew.errors import BadMessage, Unbriefed
from unskew.strategies.state import State
from unskew.sums.query import RoundQuery

BLOCK = 256  # weights that share one scale
KEPT = 7  # steps; more would be larger than the model
_DIGEST = 32


def digest_of(params: Tensor) -> bytes:
    return hashlib.sha256(params.numpy().astype("<f4", copy=False).data).digest()


def step_bytes(n_params: int) -> int:
    return _DIGEST + math.ceil(n_params / BLOCK) * (4 + BLOCK // 2)


def _packed(change: Tensor) -> bytes:
    """Each block's scale, and then fifteen even levels a weight, two to a byte."""
    blocks = torch.nn.functional.pad(change, (0, -len(change) % BLOCK)).view(-1, BLOCK)
    scale = blocks.abs().amax(1, keepdim=True).div_(7)
    levels = blocks.div_(scale.clamp(min=1e-30)).nan_to_num_().round_().add_(8).to(torch.uint8).view(-1, 2)
    return scale.numpy().astype("<f4").tobytes() + (levels[:, 0] | levels[:, 1] << 4).numpy().tobytes()


def _moved(params: Tensor, packed: bytes) -> Tensor:
    """One multiplication and one addition a weight, which every processor rounds alike."""
    blocks = math.ceil(len(params) / BLOCK)
    scale, pairs = np.frombuffer(packed, "<f4", blocks), np.frombuffer(packed, np.uint8, offset=4 * blocks)
    levels = np.stack([pairs & 15, pairs >> 4], 1).reshape(blocks, BLOCK).astype(np.float32) - 8
    return torch.from_numpy(params.numpy() + (levels * scale[:, None]).reshape(-1)[: len(params)])


class ModelQuery(RoundQuery):
    """A sum at the model with this `digest`, which is sent whole as `params`, or as the `steps` to it."""

    per_site = frozenset({"params", "steps"})

    digest: bytes = b""
    params: Tensor | None = None
    steps: bytes = b""


class Downlink:
    """The server's half. It lives in memory: after a restart every site is sent the whole model once."""

    def __init__(self) -> None:
        self._steps: deque[bytes] = deque(maxlen=KEPT)  # each starts with the digest that it applies to
        self._held: dict[str, bytes] = {}  # the digest of each site's model
        self._digest: bytes | None = None

    def fields(self, state: State, site: str) -> dict[str, Any]:
        """How this site gets the model. Until it has `confirmed`, it is taken to have none."""
        digest = self._digest = self._digest or digest_of(state.params)
        starts = [*(step[:_DIGEST] for step in self._steps), digest]
        if (held := self._held.pop(site, None)) not in starts:
            return {"digest": digest, "params": state.params}
        return {"digest": digest, "steps": b"".join(list(self._steps)[starts.index(held) :])}

    def confirmed(self, sites: Iterable[str]) -> None:
        self._held |= dict.fromkeys(sites, self._digest or b"")

    def round_off(self, state: State, before: Tensor) -> None:
        """Cut the move from `before` to `state.params` down to what the sites will be sent."""
        wanted = state.params.add_(state.vector("unsent"))
        packed = _packed(wanted - before)
        self._steps.append((self._digest or digest_of(before)) + packed)
        state.params, self._digest = _moved(before, packed), None
        state.tensors["unsent"] = wanted.sub_(state.params)

    def forget(self) -> None:
        """The model has moved in a way that no step describes."""
        self._steps.clear()
        self._digest = None


class ModelCopy:
    """The site's half. Losing what it keeps in `store` costs one more download."""

    def __init__(self, store: MutableMapping[str, bytes], n_params: int, key: str = "model") -> None:
        self._store, self._key, self.n_params = store, key, n_params
        self._params, self._digest = torch.zeros(0), b""

    def rebuilt(self, request: ModelQuery) -> Tensor:
        """The parameters, checked against the request's digest. Unbriefed if its steps lead elsewhere."""
        if request.digest == self._digest:
            return self._params
        params = self._advanced(request.steps) if request.params is None else request.params.clone()
        if params is None or params.dtype != torch.float32 or params.shape != (self.n_params,):
            raise Unbriefed
        if digest_of(params) != request.digest:
            raise Unbriefed
        self._store[self._key] = params.numpy().astype("<f4", copy=False).tobytes()
        self._params, self._digest = params, request.digest
        return params

    def _advanced(self, steps: bytes) -> Tensor | None:
        if len(steps) % (size := step_bytes(self.n_params)):
            raise BadMessage("the steps are not of this model")
        if not self._digest and len(stored := self._store.get(self._key, b"")) == 4 * self.n_params:
            self._params = torch.from_numpy(np.frombuffer(stored, "<f4").astype(np.float32))
            self._digest = digest_of(self._params)
        params, begun = self._params, False
        for start in range(0, len(steps), size):
            if begun := begun or steps[start : start + _DIGEST] == self._digest:
                params = _moved(params, steps[start + _DIGEST : start + size])
        return params if len(params) else None
