"""The sum of a Poisson sample's clipped gradients (DP-SGD, Abadi et al. 2016).

Each row's gradient is cut to the length `clip`; with groups, so is the sum of each group's. One that is not
finite counts as zero, as does one on which the job's own loss fails, since an error would tell a server that
crafted the model about a single row.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.linalg import vector_norm
from torch.nn.functional import linear

from unskew.data.samples import Samples, as_tensor
from unskew.dp.units import some_of_each
from unskew.models.build import placement
from unskew.models.flat import BatchLoss, FlatModel
from unskew.secagg.secret import Secret
from unskew.tasks.own import Failed

log = logging.getLogger(__name__)

MOST_OF_A_GROUP = 64  # rows in one step, drawn at random
_SLACK = 0.999  # room for float32's rounding in the lengths and the sum
_UNDERFLOW = 1e-17  # more than a length can lose when its squares are too small for float32
_MOST_VALUES = 2**24  # of single rows' gradients at once


def poisson_sample(
    rows: int, owners: NDArray[np.intp] | None, rate: float, secret: Secret
) -> tuple[Tensor, Tensor | None]:
    """The rows of the units that an independent coin each has drawn, and their groups in rising order."""
    coins = secret.coins("sample", rows, rate)
    if owners is None:
        return torch.from_numpy(np.flatnonzero(coins)), None
    drawn = np.flatnonzero(coins[owners])
    drawn = drawn[some_of_each(owners[drawn], MOST_OF_A_GROUP, secret)]
    return torch.from_numpy(drawn), torch.from_numpy(owners[drawn])


@dataclass
class Clipper:
    """`by_row` says that the loss is known to treat each row of a batch by itself."""

    model: FlatModel
    samples: Samples
    loss: BatchLoss
    clip: float
    batch: int = 256
    by_row: bool = True

    def total(self, params: Tensor, rows: Tensor, owners: Tensor | None, secret: Secret) -> Tensor:
        """In units of `clip`, so that a unit adds at most 1."""
        params = params.to(self.model.device)
        out, rng = torch.zeros_like(params), np.random.default_rng(secret.seed("augment"))
        self.model.generator.manual_seed(secret.seed("dropout"))
        add = self._add_dense if self.model.is_dense and self.by_row else self._add_any
        for piece, groups in _pieces(rows, owners, self.batch):
            x, y = self.samples.pair(piece, rng)
            add(
                params,
                as_tensor(x),
                y.to(params.device),
                None if groups is None else groups.to(params.device),
                out,
            )
        return out.mul_(_SLACK / self.clip).cpu()

    def _factors(self, lengths: Tensor) -> Tensor:
        return (self.clip / lengths).clamp_(max=1)

    def _add_dense(self, params: Tensor, x: Tensor, y: Tensor, groups: Tensor | None, out: Tensor) -> None:
        """A row's gradient of a linear layer is an outer product, whose length needs no gradient at all."""
        weights, inputs = self.model.views(params), [x.flatten(1).float()]
        for weight, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            inputs.append(linear(inputs[-1], weight, bias).relu_())
        slopes = [self.loss.slope(linear(inputs[-1], *weights[-2:]), y, 1)]
        for layer in range(len(inputs) - 1, 0, -1):
            slopes.insert(0, torch.mm(slopes[0], weights[2 * layer]).mul_(inputs[layer].sign()))
        lengths = (
            sum(
                (vector_norm(slope, dim=1) + _UNDERFLOW).square() * (vector_norm(a, dim=1).square() + 1)
                for slope, a in zip(slopes, inputs, strict=True)
            )
            ** 0.5
        )
        assert isinstance(lengths, Tensor)
        if not bool((sound := lengths.isfinite()).all()):
            lengths, groups = lengths[sound], None if groups is None else groups[sound]
            inputs, slopes = [a[sound] for a in inputs], [slope[sound] for slope in slopes]
        factors = self._factors(lengths)
        if groups is not None:
            factors *= self._factors(_group_lengths(inputs, slopes, factors, groups))
        sums = self.model.views(out)
        for slope, a, weight, bias in zip(slopes, inputs, sums[::2], sums[1::2], strict=True):
            weight.addmm_(slope.mul_(factors[:, None]).T, a)
            bias.add_(slope.sum(0))

    def _add_any(self, params: Tensor, x: Tensor, y: Tensor, groups: Tensor | None, out: Tensor) -> None:
        """The model is run on one row at a time, so even one that mixes a batch's rows cannot here."""
        size, carried = max(1, _MOST_VALUES // len(params)), torch.zeros_like(out)
        for start in range(0, len(x), size):
            piece = params, x[start : start + size], y[start : start + size]
            try:
                gradients = self._clipped(self._gradients(*piece))
            except Failed:
                gradients = self._clipped(self._one_by_one(*piece))
            if groups is None:
                out += gradients.sum(0)
                continue
            own = groups[start : start + size]
            sums = gradients.new_zeros(int(own[-1] - own[0]) + 1, len(out)).index_add_(
                0, own - own[0], gradients
            )
            sums[0] += carried
            goes_on = start + size < len(x) and bool(groups[start + size] == own[-1])
            carried = sums[-1].clone() if goes_on else torch.zeros_like(out)
            out += self._clipped(sums[: len(sums) - goes_on]).sum(0)

    def _clipped(self, vectors: Tensor) -> Tensor:
        lengths = vector_norm(vectors, dim=1) + _UNDERFLOW
        vectors[~lengths.isfinite()] = 0
        return vectors.mul_(self._factors(lengths).nan_to_num_(0.0)[:, None])

    def _row_loss(self, weights: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        module = self.model.module
        names = [name for name, param in module.named_parameters() if param.requires_grad]
        state = {name: w.to(p.dtype) for name, w, p in zip(names, weights, self.model.trainable, strict=True)}
        # Copies, or a layer could carry one row into the next through its buffers.
        state |= {name: buffer.clone() for name, buffer in module.named_buffers()}
        x = x.to(placement(module)[1]) if x.is_floating_point() else x
        return self.loss.value(functional_call(module, state, (x[None],)).float(), y[None], 1)

    def _vectorised(self, params: Tensor, x: Tensor, y: Tensor) -> Tensor:
        each = vmap(grad(self._row_loss), (None, 0, 0), randomness="different")(
            self.model.views(params), x, y
        )
        return torch.cat([part.reshape(len(x), -1) for part in each], 1)

    def _one_by_one(self, params: Tensor, x: Tensor, y: Tensor) -> Tensor:
        flat, gradients = params.detach().requires_grad_(), params.new_zeros(len(x), len(params))
        for out, row, target in zip(gradients, x, y, strict=True):
            try:
                with torch.enable_grad():
                    out += torch.autograd.grad(self._row_loss(self.model.views(flat), row, target), flat)[0]
            except Failed as error:
                log.warning("A row counts as zero. %s", error)
        return gradients

    @cached_property
    def _gradients(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """vmap cannot run recurrent layers, or code that branches on a value."""
        first, y = self.samples.pair(torch.zeros(2, dtype=torch.long))
        x, y = torch.zeros_like(as_tensor(first)), y.to(self.model.device)
        try:
            with torch.random.fork_rng(devices=[x.device] if x.is_cuda else []):
                self._vectorised(self.model.read()[0], x, y)
        except RuntimeError:
            return self._one_by_one
        return self._vectorised


def _pieces(rows: Tensor, owners: Tensor | None, size: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """About `size` rows at a time, with no group cut in two, and its groups numbered from 0."""
    start = 0
    while start < len(rows):
        end = min(start + size, len(rows))
        if owners is None:
            yield rows[start:end], None
        else:
            end = int(torch.searchsorted(owners, owners[end - 1], right=True))
            yield rows[start:end], owners[start:end].unique_consecutive(return_inverse=True)[1]
        start = end


def _group_lengths(inputs: list[Tensor], slopes: list[Tensor], factors: Tensor, groups: Tensor) -> Tensor:
    """For each row, the length of its group's sum, from the products of each two rows' gradients."""
    products = torch.zeros(len(groups), len(groups), dtype=torch.float64, device=groups.device)
    for a, slope in zip(inputs, slopes, strict=True):
        a, slope = a.double(), slope.double() * factors[:, None]
        products.addcmul_(slope @ slope.T, (a @ a.T).add_(1))
    together = (groups[:, None] == groups).double()
    return (together @ products.mul_(together).sum(1)).clamp_(min=0).sqrt_().float()
