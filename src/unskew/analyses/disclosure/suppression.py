"""Which counts of a table to withhold, so that no margin gives back a count of one to four.

A column's table has a row for everybody and then one for each group, and a cell for each level. Every row's
total is published. The pattern follows from the gates alone, so each site works it out for itself.
"""

from __future__ import annotations

import numpy as np

from unskew.analyses.study import Mask


def withheld(few: Mask, many: Mask, small: Mask) -> Mask:
    """`few` and `many` [1 + groups, levels] mark one to four people, and five or more; the rest is empty.

    `small` [levels] marks the levels that are the least loss. Everybody's row depends on no group, so tables
    by different groups withhold the same of it. The groups' rows withhold all that they would if the levels
    were the groups, or the two tables together would give a cell back.
    """
    hidden = few.copy()
    _cover(hidden[0], many[0], np.lexsort((-np.arange(len(small)), ~small)))
    if len(few) == 1:
        return hidden
    inner, enough = few[1:], many[1:]
    hidden[1:] = _closed(inner.copy(), enough) | _closed(inner.T.copy(), enough.T).T
    before = -1
    while before < (before := int(hidden.sum())):
        for level in np.flatnonzero(hidden[0] & ~hidden[1:].any(0)):  # or it would be the groups' sum
            groups = _preferred(hidden[1:].T)
            hidden[1 + groups[enough[groups, level]][:1], level] = True
        _closed(hidden[1:], enough, ~hidden[0])
    return np.ones_like(hidden) if (few & _determined(hidden)).any() else hidden


def _closed(hidden: Mask, many: Mask, has_total: Mask | bool = True) -> Mask:
    """With more cells withheld, until no row gives one back, and no column that `has_total`."""
    before, columns = -1, np.flatnonzero(np.ones(hidden.shape[1], bool) & has_total)
    while before < (before := int(hidden.sum())):
        for row, enough in zip(hidden, many, strict=True):
            _cover(row, enough, _preferred(hidden))
        for column in columns:
            _cover(hidden[:, column], many[:, column], _preferred(hidden.T))
    return hidden


def _preferred(hidden: Mask) -> np.ndarray:
    """The columns: first those that have lost a cell already, and the later before the earlier."""
    return np.lexsort((-np.arange(hidden.shape[1]), ~hidden.any(0)))


def _cover(hidden: Mask, many: Mask, order: np.ndarray) -> None:
    """Withhold one more of a line's cells, if those that are withheld are one cell, or may sum to a few."""
    if hidden.any() and (hidden.sum() < 2 or not (hidden & many).any()):
        hidden[order[(many & ~hidden)[order]][:1]] = True


def _determined(hidden: Mask) -> Mask:
    """The withheld cells that the margins fix: the bridges of the graph that joins their rows and levels."""
    rows, levels = hidden.shape
    links = np.block([[np.zeros((rows, rows)), hidden], [hidden.T, np.zeros((levels, levels))]])
    inverse = np.linalg.pinv(np.diag(links.sum(1)) - links, 1e-9, hermitian=True)
    own = np.diag(inverse)
    resistance = own[:rows, None] + own[None, rows:] - 2 * inverse[:rows, rows:]
    return np.asarray(hidden & (resistance > 1 - 1e-6))
