"""The sites' updates as the robust rules see them: a matrix that is read a block of columns at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from unskew.base.lazy import np, torch

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    Floats = NDArray[np.float64]

NARROW = 2048  # columns; below this, double precision costs next to nothing
_CPU_BLOCK = 1 << 17  # values in a block: about the size of a core's own cache
_DEVICE_BLOCK = 1 << 24
_SMALLEST_WEIGHT = 1e-36  # single precision has few digits left for anything smaller


@dataclass(frozen=True)
class Stack:
    """The rows `mix @ rows`, never built as a whole.

    Every pre-aggregator is a small matrix applied to the rows, so a chain of them is one product that
    is folded into whichever pass the rule makes. `exact` asks for the plain path, in double precision.
    """

    rows: Tensor  # [n, d]
    mix: Floats | None = None  # [m, n]
    exact: bool = False

    def __len__(self) -> int:
        return len(self.rows if self.mix is None else self.mix)

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    @property
    def fast(self) -> bool:
        """Whether to work in single precision. Kernels redo their work exactly if that overflows."""
        if self.exact or self.width < NARROW or not self.rows.is_cpu or self.rows.dtype != torch.float32:
            return False
        return self.mix is None or not ((self.mix > 0) & (self.mix < _SMALLEST_WEIGHT)).any()

    def plain(self) -> Stack:
        return replace(self, exact=True)

    def mixed(self, matrix: Floats) -> Stack:
        """The stack whose rows are `matrix` [k, m] times ours."""
        return replace(self, mix=matrix if self.mix is None else matrix @ self.mix)

    def distinct(self) -> tuple[Stack, list[int]]:
        """Each different mixture once, commonest first, and where each of our rows is among them."""
        if self.mix is None:
            return self, list(range(len(self)))
        keys = [weights.tobytes() for weights in self.mix]
        places = {key: place for place, (key, _) in enumerate(Counter(keys).most_common())}
        mix = self.mix[[keys.index(key) for key in places]]
        return replace(self, mix=mix), [places[key] for key in keys]

    def blocks(self, columns: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yield (columns, values [m, b]). The values are read-only, and last until the next block."""
        dtype = torch.float32 if self.fast else torch.float64
        size = _CPU_BLOCK if self.rows.is_cpu else _DEVICE_BLOCK
        # Blocks start on whole cache lines: odd offsets slow vector loads down.
        columns = max(1, (columns or size // len(self.rows)) // NARROW) * NARROW
        apply = self._mixer(dtype)
        mixed = None
        for start in range(0, self.width, columns):
            span = slice(start, start + columns)
            block = self.rows[:, span].to(dtype)
            if apply is not None:
                reusable = mixed is not None and mixed.shape[1] == block.shape[1]
                block = mixed = apply(block, mixed if reusable else None)
            yield span, block

    def _mixer(self, dtype: torch.dtype) -> Callable[[Tensor, Tensor | None], Tensor] | None:
        """A function of a block and of where to put `mix @ block`."""
        if self.mix is None:
            return None
        if np.count_nonzero(self.mix) == len(self.mix) and (self.mix.max(1) == 1).all():
            chosen = torch.as_tensor(self.mix.argmax(1), device=self.rows.device)
            return lambda block, out: torch.index_select(block, 0, chosen, out=out)
        mix = torch.as_tensor(self.mix, dtype=dtype, device=self.rows.device)
        return lambda block, out: torch.mm(mix, block, out=out)

    def dense(self) -> Tensor:
        """All the rows [m, d], in fresh memory."""
        result = self.rows.new_empty(len(self), self.width)
        if self.fast and (apply := self._mixer(torch.float32)):
            apply(self.rows, result)
            return result if finite(result) else self.plain().dense()
        for span, block in self.blocks():
            result[:, span] = block
        return result

    def combine(self, weights: Floats) -> Tensor:
        """The sum [d] of the rows times `weights` [m], which are not negative and add up to at most 1."""
        return self.mixed(weights[None]).dense()[0]

    def row(self, index: int) -> Tensor:
        return self.mean([index])

    def mean(self, chosen: slice | list[int] | NDArray[Any] = slice(None)) -> Tensor:
        """The mean [d] of all rows, or of those that `chosen` indexes."""
        weights = np.zeros(len(self))
        weights[chosen] = 1
        return self.combine(weights / weights.sum())


def finite(values: Tensor) -> bool:
    """One pass and no mask, unlike `isfinite(values).all()`."""
    low, high = torch.aminmax(values)
    return -np.inf < low.item() and high.item() < np.inf
