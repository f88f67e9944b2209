"""The sites' updates as the robust rules see them: a matrix that is read a block of columns at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from unskew.lazy import np, torch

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

    def distinct(self) -> tuple[Stack, tuple[int, ...]]:
        """Each different mixture once, commonest first, and how often it occurs."""
        if self.mix is None:
            return self, (1,) * len(self)
        copies: dict[bytes, list[int]] = {}
        for index, row in enumerate(self.mix):
            copies.setdefault(row.tobytes(), []).append(index)
        groups = sorted(copies.values(), key=len, reverse=True)
        return replace(self, mix=self.mix[[group[0] for group in groups]]), tuple(map(len, groups))

    def blocks(self, columns: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yield (columns, values [m, b]). The values are read-only, and last until the next block."""
        dtype = torch.float32 if self.fast else torch.float64
        size = _CPU_BLOCK if self.rows.is_cpu else _DEVICE_BLOCK
        columns = columns or max(NARROW, size // len(self.rows) // 256 * 256)
        mix = None if self.mix is None else torch.as_tensor(self.mix, dtype=dtype, device=self.rows.device)
        mixed = None
        for start in range(0, self.width, columns):
            span = slice(start, start + columns)
            block = self.rows[:, span].to(dtype)
            if mix is not None:
                reusable = mixed is not None and mixed.shape[1] == block.shape[1]
                block = mixed = torch.mm(mix, block, out=mixed if reusable else None)
            yield span, block

    def dense(self) -> Tensor:
        """All the rows [m, d], in fresh memory."""
        result = self.rows.new_empty(len(self), self.width)
        if self.fast and self.mix is not None:
            torch.mm(torch.as_tensor(self.mix, dtype=torch.float32), self.rows, out=result)
            return result if finite(result) else self.plain().dense()
        for span, block in self.blocks():
            result[:, span] = block
        return result

    def combine(self, weights: Floats) -> Tensor:
        """The sum [d] of the rows times `weights` [m], which are not negative and add up to at most 1."""
        return self.mixed(weights[None]).dense()[0]

    def mean(self, chosen: Any = slice(None)) -> Tensor:
        """The mean [d] of all rows, or of those that `chosen` indexes."""
        weights = np.zeros(len(self))
        weights[chosen] = 1
        return self.combine(weights / weights.sum())


def finite(values: Tensor) -> bool:
    """One pass and no mask, unlike `isfinite(values).all()`."""
    low, high = torch.aminmax(values)
    return -np.inf < low.item() and high.item() < np.inf
