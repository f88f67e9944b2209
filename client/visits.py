"""How people with several rows weigh in the guard's noise, and in the trees' sums."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

LARGEST = 3.0  # times the size that the noise is made for
PER_VISIT = 0.7  # deviations


def unevenness(people: NDArray[np.intp] | None) -> float:
    """A factor of up to 2 on the largest part of a gradient: many visits stand out in every round."""
    if people is None or not len(people):
        return 1.0
    rows = np.unique(people, return_counts=True)[1]
    return min(2.0, float(rows.max() / np.sqrt(np.mean(np.square(rows)))))


def person_size(people: NDArray[np.intp]) -> float:
    """For trees: the typical person's rows, or a part of the largest's; rounded, since noise shows it."""
    rows = np.bincount(people)
    size = max(math.sqrt(np.mean(np.square(rows))), rows.max() / LARGEST)
    return float(2 ** (round(2 * math.log2(size)) / 2))


def most_visits(people: NDArray[np.intp], sites: int) -> int:
    """How many of a person's rows a tree's histograms may hold: like visits make a peak in every column.

    The other sites may have one row a person, so each further one must hide in this site's own noise.
    """
    return 1 + int(PER_VISIT * person_size(people) / math.sqrt(max(sites - 1, 1)))
