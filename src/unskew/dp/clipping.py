"""The sum of a Poisson sample's clipped gradients (DP-SGD, Abadi et al. 2016).

Each row's gradient is cut to the length `clip`; with groups, so is the sum of each group's. One that is not
finite counts as zero, as does one on which the job's own loss fails, since an error would tell a server that
crafted the model about a single row.

Cutting long gradients mutes the rows that the model gets wrong, which are the rare outcomes and the large
values. With a `SlopeBound`, each is instead scaled as if its slope were the longest that it could be. That
weights rows by their inputs alone, and so leaves the risk or the mean for given inputs as it is.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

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
_LEAST_SLOPE = 1e-12
_UNDERFLOW = 1e-17  # more than a length can lose when its squares are too small for float32
_EXACT = 2**16  # values whose length float32 gets right; it makes a longer vector's too short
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


class SlopeBound(NamedTuple):
    """Of the derivative of a row's loss by the model's outputs.

    Rows whose inputs are no longer than `usual` count alike, so that a line through a curve keeps its mean.
    """

    longest: float
    width: int
    usual: float = 0.0


@dataclass
class Clipper:
    """`by_row` says that the loss is known to treat each row of a batch by itself."""

    model: FlatModel
    samples: Samples
    loss: BatchLoss
    clip: float
    batch: int = 256
    by_row: bool = True
    bound: SlopeBound | None = None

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

    def _stretches(self, slopes: Tensor, company: Tensor) -> Tensor | float:
        """How much longer each row's gradient could be, were all `company` rows of its group as long."""
        if self.bound is None:
            return 1.0
        return (self.bound.longest / (_lengths(slopes) + _LEAST_SLOPE)).nan_to_num_(1.0).clamp_(
            min=1
        ) * company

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
                (_lengths(slope) + _UNDERFLOW).square() * (_lengths(a).square() + 1)
                for slope, a in zip(slopes, inputs, strict=True)
            )
            ** 0.5
        )
        assert isinstance(lengths, Tensor)
        if self.bound:
            lengths *= self._stretches(slopes[-1], _company(groups, x))
            lengths *= ((1 + self.bound.usual**2) / (1 + _lengths(inputs[0]).square())).sqrt_().clamp_(min=1)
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
        widened, company = self._widened(params), _company(groups, x)
        for start in range(0, len(x), size):
            piece = widened, x[start : start + size], y[start : start + size]
            try:
                both = self._gradients(*piece)
            except Failed:
                both = self._one_by_one(*piece)
            stretches = self._stretches(both[:, len(params) :], company[start : start + size])
            gradients = self._clipped(both[:, : len(params)], stretches)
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

    def _clipped(self, vectors: Tensor, stretches: Tensor | float = 1.0) -> Tensor:
        lengths = (_lengths(vectors) + _UNDERFLOW) * stretches
        vectors[~lengths.isfinite()] = 0
        return vectors.mul_(self._factors(lengths).nan_to_num_(0.0)[:, None])

    def _widened(self, params: Tensor) -> Tensor:
        """With zeros that are added to the outputs, so that their gradient is the row's slope."""
        return torch.cat([params, params.new_zeros(self.bound.width)]) if self.bound else params

    def _views(self, widened: Tensor) -> list[Tensor]:
        size = len(widened) - (self.bound.width if self.bound else 0)
        return [*self.model.views(widened[:size]), widened[size:]]

    def _row_loss(self, weights: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        module, (*weights, offsets) = self.model.module, weights
        names = [name for name, param in module.named_parameters() if param.requires_grad]
        state = {name: w.to(p.dtype) for name, w, p in zip(names, weights, self.model.trainable, strict=True)}
        # Copies, or a layer could carry one row into the next through its buffers.
        state |= {name: buffer.clone() for name, buffer in module.named_buffers()}
        x = x.to(placement(module)[1]) if x.is_floating_point() else x
        outputs = functional_call(module, state, (x[None],)).float()
        return self.loss.value(outputs + offsets if self.bound else outputs, y[None], 1)

    def _vectorised(self, params: Tensor, x: Tensor, y: Tensor) -> Tensor:
        each = vmap(grad(self._row_loss), (None, 0, 0), randomness="different")(self._views(params), x, y)
        return torch.cat([part.reshape(len(x), -1) for part in each if part.numel()], 1)

    def _one_by_one(self, params: Tensor, x: Tensor, y: Tensor) -> Tensor:
        flat, gradients = params.detach().requires_grad_(), params.new_zeros(len(x), len(params))
        for out, row, target in zip(gradients, x, y, strict=True):
            try:
                with torch.enable_grad():
                    out += torch.autograd.grad(self._row_loss(self._views(flat), row, target), flat)[0]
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
                self._vectorised(self._widened(self.model.read()[0]), x, y)
        except RuntimeError:
            return self._one_by_one
        return self._vectorised


def _lengths(vectors: Tensor) -> Tensor:
    if vectors.shape[1] > _EXACT:
        vectors = torch.stack([vector_norm(part, dim=1) for part in vectors.split(_EXACT, 1)], 1)
    lengths: Tensor = vector_norm(vectors, dim=1)
    return lengths


def _company(groups: Tensor | None, x: Tensor) -> Tensor:
    """For each row, how many its group has in the step."""
    return torch.ones(len(x), device=x.device) if groups is None else groups.bincount()[groups]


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
