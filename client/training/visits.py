"""How people with several rows weigh in the trees' sums, under the guard."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

LARGEST = 3.0  # times the size that the noise is made for
PER_VISIT = 0.7  # deviations


def person_size(people: NDArray[np.intp]) -> float:
    """The rows of the typical person, or a part of the largest's; rounded, since noise shows its size."""
    rows = np.bincount(people)
    size = max(math.sqrt(np.mean(np.square(rows))), rows.max() / LARGEST)
    return float(2 ** (round(2 * math.log2(size)) / 2))


def most_visits(people: NDArray[np.intp], sites: int) -> int:
    """How many of a person's rows a tree's histograms may hold: like visits make a peak in every column.

    The other sites may have one row a person, so each further one must hide in this site's own noise.
    """
    return 1 + int(PER_VISIT * person_size(people) / math.sqrt(max(sites - 1, 1)))
