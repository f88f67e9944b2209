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
    by different groups withhold the same of it.
    """
    hidden, order = few.copy(), np.lexsort((-np.arange(len(small)), ~small))
    _cover(hidden[0], few[0], many[0], order)
    if len(few) == 1:
        return hidden
    before = -1
    while before < (before := int(hidden.sum())):
        for row in range(1, len(few)):
            _cover(
                hidden[row], few[row], many[row], order[np.argsort(~hidden[:, order].any(0), kind="stable")]
            )
        for level in range(len(small)):
            groups = np.argsort(~hidden[1:].any(1), kind="stable")
            column = hidden[1:, level], few[1:, level], many[1:, level]
            if not hidden[0, level]:
                _cover(*column, groups)
            elif not column[0].any():  # or everybody's would be the sum of those that are shown
                column[0][groups[column[2][groups]][:1]] = True
    return np.ones_like(hidden) if (few & _determined(hidden)).any() else hidden


def _cover(hidden: Mask, few: Mask, many: Mask, order: np.ndarray) -> None:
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
