"""A text model's weight matrices, each turned to the axes along which ordinary rows' gradients crowd."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from unskew.audit.observations import Observation
from unskew.audit.recording import Trace
from unskew.tasks.loss import RowLoss

_MOST_WEIGHTS = 1_500_000  # before the last layer's. The first are nearest to the tokens
_REFERENCE, _CHEAP_REFERENCE = 150, 2000  # rows that no site trained on, which show the crowded directions


class Matrices:
    """Each is [narrow, wide]. Of the table of words, only the rows of the `texts`' tokens are taken."""

    def __init__(self, trace: Trace, model: Tensor, loss: RowLoss, texts: Sequence[Tensor]) -> None:
        self._flat = flat = trace.flat
        self._layers = [flat.module.get_submodule(name.rpartition(".")[0]) for name in flat.names]
        self._rows = dict(self._chosen(torch.cat([x.flatten() for x in texts])))
        flat.write(model)
        self.variances, self._axes = zip(*self._crowding(trace, loss), strict=True)
        shapes = [own.shape for own in self.of(model)]
        self.stacked = max(1, min(wide // (2 * narrow) for narrow, wide in shapes))  # rounds that fit in one

    def _chosen(self, tokens: Tensor) -> Iterator[tuple[int, Tensor | slice]]:
        *earlier, last = (at for at, name in enumerate(self._flat.names) if self._is_matrix(at, name))
        tables, taken = [at for at in earlier if isinstance(self._layers[at], nn.Embedding)], 0
        if tables:
            yield max(tables, key=lambda at: self._flat.shapes[at][0]), tokens.long().unique()
        for at in earlier:
            if at not in tables and taken < _MOST_WEIGHTS:
                taken += self._flat.trainable[at].numel()
                yield at, slice(None)
        yield last, slice(None)

    def _is_matrix(self, at: int, name: str) -> bool:
        return len(self._flat.shapes[at]) == 2 and name.rpartition(".")[2] == "weight"

    def of(self, vector: Tensor) -> list[Tensor]:
        views = self._flat.views(vector)
        return self._turned([views[at] for at in self._rows])

    def _turned(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        parts = (matrix.cpu()[rows] for matrix, rows in zip(matrices, self._rows.values(), strict=True))
        pairs = zip(parts, self._axes, strict=True)
        return [(own if own.shape[1] == len(axes) else own.T) @ axes for own, axes in pairs]

    def gradients(self, seen: Observation, rows: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """For each matrix, [rows, narrow, wide]: what each would have added at that round's model."""
        self._flat.write(seen.model)
        weights = [self._flat.trainable[at] for at in self._rows]
        each = (self._turned(self._slopes(seen.terms[0].loss, x, y, weights)) for x, y in rows)
        return [torch.stack(own) for own in zip(*each, strict=True)]

    def _slopes(self, loss: RowLoss, x: Tensor, y: Tensor, by: Sequence[Tensor]) -> Sequence[Tensor]:
        """`by` may fill up as the model runs."""
        x, y = x.to(self._flat.device), y.to(self._flat.device)
        with torch.enable_grad():
            value = loss.value(loss.outputs(self._flat.module, x, y).float(), y, 1)
            return torch.autograd.grad(value, by, materialize_grads=True)

    def _crowding(self, trace: Trace, loss: RowLoss) -> Iterator[tuple[Tensor, Tensor]]:
        """For each matrix, the principal variances and axes of its wide side. Their mean variance is 1."""
        most, others = _CHEAP_REFERENCE if trace.is_dense else _REFERENCE, trace.others
        rows, totals = torch.arange(len(others))[:: -(-len(others) // most)], dict[nn.Module, Tensor]()
        for at in self._rows:  # nobody else adds to a rare word's row of a table, so that is left as it is
            layer, shape = self._layers[at], self._flat.shapes[at]
            is_table = isinstance(layer, nn.Embedding)
            totals[layer] = torch.eye(shape[1]) if is_table else torch.zeros(max(shape), max(shape))
        for some in rows.split(min(32, others.inputs.most_rows or 32)):
            for layer, used in self._wide_sides(loss, others.take(some), others.y[some]):
                used = used / used.norm(dim=1, keepdim=True).sqrt()  # or a few tokens would be all of it
                totals[layer].addmm_(used.T, used)
        for total in totals.values():
            variances, axes = torch.linalg.eigh(total / total.diag().mean().clamp(min=1e-30))
            yield variances.clamp(min=0), axes

    def _wide_sides(self, loss: RowLoss, x: Tensor, y: Tensor) -> Iterator[tuple[nn.Module, Tensor]]:
        """A matrix's gradient is the sum over the tokens of the products of its two sides."""
        calls, outputs = list[tuple[nn.Module, Tensor]](), list[Tensor]()

        def note(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
            calls.append((layer, given[0].detach()))
            outputs.append(output)

        with ExitStack() as hooks:
            for layer in (self._layers[at] for at in self._rows):
                if not isinstance(layer, nn.Embedding):
                    hooks.enter_context(layer.register_forward_hook(note))
            slopes = self._slopes(loss, x, y, outputs)
        for (layer, given), slope in zip(calls, slopes, strict=True):
            wide = given if slope.shape[-1] <= given.shape[-1] else slope
            yield layer, wide[slope.any(-1) & given.any(-1) & (wide.norm(dim=-1) > 0)].cpu()
