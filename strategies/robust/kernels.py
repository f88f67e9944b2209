"""The passes over the data that robust rules are made of: distances, and order within each coordinate.

Each has a plain path (double precision, any device) and a fast one (single precision, CPU), and falls
back to the plain one when rows are too large or too small for single precision.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from unskew.base.lazy import np, torch
from unskew.strategies.robust import sorting
from unskew.strategies.robust.stack import NARROW, Stack, finite

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from unskew.strategies.robust.stack import Floats

_OFF_CENTRE = 32  # the squared distance to the centre, in squared radii of the majority, that is too far
_UNDERFLOW = 1e-25  # a sum of squares below this may have lost its terms in single precision
_PROBE = 256  # columns that are enough to guess a good centre
_FEW_ROWS = 32  # up to here, many small matrix products beat a few large ones
_PIECE = 1024  # columns in a small product
_NARROW_BAND, _WIDE_BAND = 8, 36  # rows that are multiplied at once, among few and among many
_LONG_BLOCK = 1 << 21  # values
_NETWORK_ROWS = 256  # beyond this, sorting each column is as quick
_NETWORK_COLUMNS = 32768


def gram(stack: Stack) -> Floats:
    """Inner products [m, m] of the rows, taken about a centre that lies among the majority.

    A product about a distant centre cancels away the distances between the rows. Their mean will not do,
    since one huge row drags it anywhere; the origin, or else the most central row, is checked to be near.
    """
    centre = None
    if stack.width >= 8 * NARROW:
        probe = stack.rows[:, :: stack.width // _PROBE]
        centre, _ = _settle(replace(stack, rows=probe), None)
    return _settle(stack, centre)[1]


def _settle(stack: Stack, centre: int | None) -> tuple[int | None, Floats]:
    tried = {centre}
    while True:
        products = _products(stack, centre)
        radii = majority_radii(distances_from(products))
        best = int(radii.argmin())
        if best in tried or products[best, best] <= _OFF_CENTRE * radii[best]:
            return centre, products
        tried.add(centre := best)


def _products(stack: Stack, centre: int | None) -> Floats:
    distinct, index = stack.distinct()
    total = np.zeros((len(distinct), len(distinct)))
    fast = stack.fast
    for _, block in _long_blocks(distinct):
        centred = block if centre is None else block - block[index[centre]]
        with np.errstate(over="ignore", invalid="ignore"):
            if not fast:
                total += (centred @ centred.T).cpu().numpy()
            else:
                total += (
                    _few_products(centred.numpy()) if len(block) <= _FEW_ROWS else _many_products(centred)
                )
    if fast and not (np.isfinite(total).all() and _in_range(total.diagonal())):
        return _products(stack.plain(), centre)
    products: Floats = np.where(np.tri(len(total), dtype=bool), total, total.T)[index][:, index]
    return products


def _long_blocks(stack: Stack) -> Iterator[tuple[slice, Tensor]]:
    """Products read a block only a few times, so fewer calls gain more than a block in the nearest cache."""
    return stack.blocks(_LONG_BLOCK // len(stack) if stack.fast else None)


def _few_products(block: NDArray[np.float32]) -> Floats:
    """At least the lower triangle of `block @ block.T`, without the repacking that large products need.

    Each call is a batch of small products, for which numpy's BLAS starts no threads beside torch's. The first
    row is a band of its own, since numpy hands a matrix times its own transpose to a routine that repacks.
    """
    n, width = block.shape
    whole = width - width % _PIECE
    products = np.zeros((n, n))
    for pieces in (block[:, :whole].reshape(n, -1, _PIECE).swapaxes(0, 1), block[None, :, whole:]):
        for top, end in pairwise([0, *range(1, n, _NARROW_BAND), n]) if pieces.size else ():
            parts = np.matmul(pieces[:, top:end], pieces[:, :end].swapaxes(1, 2))
            products[top:end, :end] += parts.sum(0, dtype=np.float64)
    return products


def _many_products(block: Tensor) -> Floats:
    """At least the lower triangle of `block @ block.T`, on all of torch's threads."""
    products = np.zeros((len(block), len(block)))
    for top in range(0, len(block), _WIDE_BAND):
        end = top + _WIDE_BAND
        products[top:end, :end] = (block[top:end] @ block[:end].T).numpy()
    return products


def _in_range(squares: Floats) -> bool:
    return bool(((squares == 0) | ((squares > _UNDERFLOW) & (squares < np.inf))).all())


def distances_from(products: Floats) -> Floats:
    """Squared distances [m, m] from inner products."""
    squares = products.diagonal()
    distances: Floats = np.maximum(squares[:, None] + squares - 2 * products, 0)
    return distances


def squared_distances(stack: Stack) -> Floats:
    return distances_from(gram(stack))


def majority_radii(distances: Floats) -> Floats:
    """For each row, the least distance within which more than half of the rows lie."""
    return np.sort(distances, axis=1)[:, len(distances) // 2]


def distances_to(stack: Stack, point: Tensor | None = None) -> Floats:
    """Each row's Euclidean distance [m] from `point` [d], or from the origin."""
    squares, fast = np.zeros(len(stack)), stack.fast
    for span, block in _long_blocks(stack):
        offsets = block if point is None else block - point[span].to(block)
        if fast:
            values = offsets.numpy()
            with np.errstate(over="ignore", invalid="ignore"):
                squares += np.matmul(values[:, None, :], values[:, :, None]).ravel()
        else:
            squares += offsets.square().sum(1).cpu().numpy()
    if fast and not _in_range(squares):
        return distances_to(stack.plain(), point)
    return np.sqrt(squares)


def trimmed_mean(stack: Stack, trim: int) -> Tensor:
    """In each coordinate, the mean [d] of what is left without the `trim` least and `trim` greatest."""
    n = len(stack)
    if trim == 0:
        return stack.mean()
    distinct, copies = _counted(stack)
    if copies[0] >= n - trim:  # wherever the other rows fall, they are trimmed
        return distinct.row(0)
    result = stack.rows.new_empty(stack.width)
    if stack.fast and n <= _NETWORK_ROWS:
        out = result.numpy()
        with np.errstate(over="ignore", invalid="ignore"):
            for span, (total,) in sorting.trimmed_sum(copies, trim).run(distinct.blocks(_NETWORK_COLUMNS)):
                np.divide(total, n - 2 * trim, out=out[span])
    else:
        for span, ordered in sorted_blocks(stack):
            result[span] = ordered[trim : n - trim].mean(0)
    return result if not stack.fast or finite(result) else trimmed_mean(stack.plain(), trim)


def _counted(stack: Stack) -> tuple[Stack, tuple[int, ...]]:
    distinct, index = stack.distinct()
    return distinct, tuple(np.bincount(index).tolist())


def sorted_blocks(stack: Stack) -> Iterator[tuple[slice, Tensor]]:
    """Like `Stack.blocks`, with each column in ascending order."""
    if stack.fast and len(stack) <= _NETWORK_ROWS:
        distinct, copies = _counted(stack)
        for span, ordered in sorting.sorter(copies).run(distinct.blocks(_NETWORK_COLUMNS)):
            yield span, torch.from_numpy(np.stack(ordered))
        return
    for span, block in stack.blocks():
        # numpy's sort is vectorised, and several times quicker than torch's on a CPU.
        yield span, torch.from_numpy(np.sort(block.numpy(), 0)) if block.is_cpu else block.sort(0).values


def mean_around_median(stack: Stack, keep: int) -> Tensor:
    """In each coordinate, the mean [d] of the `keep` values nearest the median; of two as near, the lower."""
    n = len(stack)
    result = stack.rows.new_empty(stack.width)
    window = torch.arange(keep, device=result.device)[:, None]
    for span, ordered in sorted_blocks(stack):
        median = ordered[(n - 1) // 2] / 2 + ordered[n // 2] / 2
        # The nearest values are neighbours in sorted order. Count how far their window slides up.
        start = (median - ordered[: n - keep] > ordered[keep:] - median).sum(0)
        result[span] = ordered.gather(0, start + window).mean(0)
    return result if not stack.fast or finite(result) else mean_around_median(stack.plain(), keep)
