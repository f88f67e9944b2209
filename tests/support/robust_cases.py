"""Rows and defences that the tests of robust aggregation share."""

import torch

from unskew.strategies.robust.defence import Defence
from unskew.strategies.robust.preaggregators import PREAGGREGATORS
from unskew.strategies.robust.rules import RULES
from unskew.strategies.robust.stack import NARROW

SEVEN = torch.tensor([(2, 1), (6, 3), (8, 0), (6, 6), (2, 0), (2, 3), (20, -15)], dtype=torch.float32)
WIDTHS = [5, NARROW + 3]  # the plain path, and the fast one
ROBUST = [name for name in RULES.members if name != "mean"]
CHAINS = [
    *ROBUST,
    *(f"{pre}+trimmed-mean" for pre in PREAGGREGATORS.members),
    "foundation+median",
    "nnm+krum",
    "nnm+geometric-median",
    "arc+nnm+caf",
    "arc+bucketing+nnm+median",
]


def defence(chain, f, **settings):
    """From "pre+pre+rule"; the settings are the rule's."""
    *pre, rule = chain.split("+")
    return Defence(tuple(map(PREAGGREGATORS.parse, pre)), RULES.parse({"name": rule, **settings}), f)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_near(actual, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
