"""Everything that a site releases about its rows under `privacy.epsilon`. There is nothing else.

Each release is a sum to which one unit (a row, or a group) adds a vector no longer than 1, plus Gaussian
noise. Only the guard `DifferentialPrivacy` makes one.
"""

from __future__ import annotations

from typing import NamedTuple


class Charge(NamedTuple):
    what: str
    share: float = 0.0  # of the budget, as a part of 1 / σ² of one Gaussian release that would spend it all
    names: bool = False  # whether the sum is a site's own, and only the names above a threshold leave


CENSUS = {
    "classes": Charge("the names of classes that many of a site's rows have", 0.03, True),
    "categories": Charge("the categories that many of a site's rows have", 0.06, True),
    "ranges": Charge("how many values of each column have each order of magnitude", 0.08),
    "counts": Charge("the number of rows of each class", 0.01),
    "moments": Charge("each column's mean, variance and number of gaps", 0.05),
    "pixels": Charge("each colour's mean and variance, for 8-bit images", 0.005),
}
CHARGES = CENSUS | {
    # As many as the plan has steps, on a Poisson sample. They get what the census leaves.
    "step": Charge("the sum of the clipped gradients of a random sample of the training rows, in each step"),
    # Once. Only held-back rows are in it, and they are in no other release, so it has the whole budget again.
    "scores": Charge("the final model's hits, errors and loss on the held-back rows"),
}
OWN_BUDGET = ("step", "scores")  # all others are counted with the census
STATISTIC = Charge("a query that states a bound, once", 0.02)
NAMES_DELTA = 0.1  # the part of δ that is the chance of releasing a name that one unit alone has
