"""The passes over the data that robust rules are made of: distances, and order within each coordinate.

Each has a plain path (double precision, any device) and a fast one (single precision, CPU), and falls
back to the plain one when rows are too large or too small for single precision.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from unskew.lazy import np, torch
from unskew.strategies.networks import selection
from unskew.strategies.stack import NARROW, Stack, finite

if TYPE_CHECKING:
    from torch import Tensor

    from unskew.strategies.stack import Floats

_OFF_CENTRE = 32  # the squared distance to the centre, in squared radii of the majority, that is too far
_UNDERFLOW = 1e-25  # a sum of squares below this may have lost its terms in single precision
_PROBE = 256  # columns that are enough to guess a good centre
_NETWORK_COLUMNS = 8192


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
    total = stack.rows.new_zeros(len(stack), len(stack), dtype=torch.float64)
    for _, block in stack.blocks():
        centred = block if centre is None else block - block[centre]
        total += centred @ centred.T
    products: Floats = total.cpu().numpy()
    if stack.fast and not (np.isfinite(products).all() and _in_range(products.diagonal())):
        return _products(stack.plain(), centre)
    return (products + products.T) / 2


def _in_range(squares: Floats) -> bool:
    return bool(_UNDERFLOW < np.sort(squares)[len(squares) // 2] and squares.max() < np.inf)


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
    total = stack.rows.new_zeros(len(stack), dtype=torch.float64)
    for span, block in stack.blocks():
        offsets = block if point is None else block - point[span].to(block)
        total += torch.linalg.vector_norm(offsets, dim=1).double().square_()
    squares: Floats = total.cpu().numpy()
    if stack.fast and not _in_range(squares):
        return distances_to(stack.plain(), point)
    return np.sqrt(squares)


def trimmed_mean(stack: Stack, trim: int) -> Tensor:
    """In each coordinate, the mean [d] of what is left without the `trim` least and `trim` greatest."""
    n = len(stack)
    if trim == 0:
        return stack.mean()
    distinct, copies = stack.distinct()
    if copies[0] >= n - trim:  # wherever the other rows fall, they are trimmed
        return distinct.mean(0)
    result = stack.rows.new_empty(stack.width)
    if not stack.fast:
        for span, ordered in sorted_blocks(stack):
            result[span] = ordered[trim : n - trim].mean(0)
        return result
    blocks = distinct.blocks(_NETWORK_COLUMNS)
    out = result.numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        for span, (total,) in selection(copies, trim, summed=True).run(blocks):
            np.divide(total, n - 2 * trim, out=out[span])
    return result if finite(result) else trimmed_mean(stack.plain(), trim)


def sorted_blocks(stack: Stack) -> Iterator[tuple[slice, Tensor]]:
    """Like `Stack.blocks`, with each column in ascending order."""
    if not stack.fast:
        for span, block in stack.blocks():
            yield span, block.sort(dim=0).values
        return
    distinct, copies = stack.distinct()
    for span, ordered in selection(copies, 0, summed=False).run(distinct.blocks(_NETWORK_COLUMNS)):
        yield span, torch.from_numpy(np.stack(ordered))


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
